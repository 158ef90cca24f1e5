"""Trains a LoRA adapter on Llama-3.1-405B-Instruct in bfloat16, with SFT. It fits a v5p-32 slice."""

from ml_collections import ConfigDict

from meshlm.configs import llama8b_sft


def get_config() -> ConfigDict:
    config = llama8b_sft.get_config()
    config.run_dir = "runs/llama405b_lora"
    config.model.source = "meta-llama/Llama-3.1-405B-Instruct"
    config.model.preset = "llama3.1-405b"
    config.model.dtype = "bfloat16"
    config.lora.rank = 8
    config.lora.alpha = 16.0
    config.data.max_length = 2048
    config.optimizer.learning_rate = 1e-4
    config.train.microbatch_tokens = 2048
    return config
