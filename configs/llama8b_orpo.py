"""Trains Llama-3.1-8B-Instruct with ORPO on UltraFeedback, using FSDP. Check a slice with --plan=v5p-16."""

from ml_collections import ConfigDict

from meshlm.configs import llama8b_dpo


def get_config() -> ConfigDict:
    config = llama8b_dpo.get_config()
    config.run_dir = "runs/llama8b_orpo"
    config.objective.name = "orpo"
    config.objective.beta = 0.1
    config.optimizer.learning_rate = 8e-6
    return config
