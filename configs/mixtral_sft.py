"""Trains Mixtral-8x7B-Instruct with SFT on UltraChat, with one expert on each chip. It fits a v5p-32 slice."""

from ml_collections import ConfigDict

from meshlm.configs import llama8b_sft


def get_config() -> ConfigDict:
    config = llama8b_sft.get_config()
    config.run_dir = "runs/mixtral_sft"
    config.model.source = "mistralai/Mixtral-8x7B-Instruct-v0.1"
    config.model.preset = "mixtral-8x7b"
    config.train.microbatch_tokens = 4096
    config.mesh.expert = 8
    return config
