"""Pretrains Llama-3.1-405B from random weights, with FSDP and tensor parallelism. It fits a v5p-512 slice."""

from ml_collections import ConfigDict

from meshlm.configs import llama8b_pretrain


def get_config() -> ConfigDict:
    config = llama8b_pretrain.get_config()
    config.run_dir = "runs/llama405b_pretrain"
    config.model.preset = "llama3.1-405b"
    config.optimizer.learning_rate = 8e-5
    config.mesh.tensor = 4
    return config
