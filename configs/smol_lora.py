"""Runs the demo, smol_dpo, but trains a LoRA adapter instead of all the weights."""

from ml_collections import ConfigDict

from meshlm.configs import smol_dpo


def get_config() -> ConfigDict:
    config = smol_dpo.get_config()
    config.run_dir = "runs/smol_lora"
    config.lora.rank = 16
    config.lora.alpha = 32.0
    config.optimizer.learning_rate = 2e-4
    return config
