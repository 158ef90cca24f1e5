"""Trains SmolLM2-135M-Instruct on the demo's preference set with ORPO, which needs no reference model.

It takes minutes on a laptop CPU.
"""

from ml_collections import ConfigDict

from meshlm.configs import smol_dpo


def get_config() -> ConfigDict:
    config = smol_dpo.get_config()
    config.run_dir = "runs/smol_orpo"
    config.objective.name = "orpo"
    config.objective.beta = 10.0  # in so few steps, the paper's 0.1 would do little more than SFT
    config.objective.train_prompt = False
    config.optimizer.learning_rate = 2e-4
    config.optimizer.schedule = "linear"
    return config
