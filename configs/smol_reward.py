"""Trains a reward model from SmolLM2-135M-Instruct on the demo's preference set. It takes minutes on a laptop CPU."""

from ml_collections import ConfigDict

from meshlm.configs import smol_dpo


def get_config() -> ConfigDict:
    config = smol_dpo.get_config()
    config.run_dir = "runs/smol_reward"
    config.objective.name = "reward"
    config.objective.centering = 0.01
    config.optimizer.learning_rate = 1e-4
    return config
