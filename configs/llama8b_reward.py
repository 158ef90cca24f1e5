"""Trains a reward model from Llama-3.1-8B-Instruct on UltraFeedback, using FSDP. Check a slice with --plan=v5p-16."""

from ml_collections import ConfigDict

from meshlm.configs import llama8b_dpo


def get_config() -> ConfigDict:
    config = llama8b_dpo.get_config()
    config.run_dir = "runs/llama8b_reward"
    config.objective.name = "reward"
    config.objective.centering = 0.01
    config.optimizer.learning_rate = 3e-6
    return config
