"""Trains SmolLM2-135M-Instruct with SFT on the chosen answers of the demo's preference set."""

from ml_collections import ConfigDict

from meshlm.configs import smol_dpo


def get_config() -> ConfigDict:
    config = smol_dpo.get_config()
    config.run_dir = "runs/smol_sft"
    config.objective.name = "sft"
    config.optimizer.learning_rate = 1e-4
    return config
