"""Trains Llama-3.1-70B-Instruct with DPO on UltraFeedback, using FSDP. It fits a v5p-64 slice."""

from ml_collections import ConfigDict

from meshlm.configs import llama8b_dpo


def get_config() -> ConfigDict:
    config = llama8b_dpo.get_config()
    config.run_dir = "runs/llama70b_dpo"
    config.model.source = "meta-llama/Llama-3.1-70B-Instruct"
    config.model.preset = "llama3.1-70b"
    return config
