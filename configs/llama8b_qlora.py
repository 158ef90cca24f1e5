"""Trains a LoRA adapter on Llama-3.1-8B-Instruct in NF4 (QLoRA), with SFT. It fits one v5e chip: --plan=v5e-1."""

from ml_collections import ConfigDict

from meshlm.configs import llama8b_sft


def get_config() -> ConfigDict:
    config = llama8b_sft.get_config()
    config.run_dir = "runs/llama8b_qlora"
    config.lora.rank = 16
    config.lora.dropout = 0.05
    config.quant.weights = "nf4"
    config.quant.nested = True
    config.data.max_length = 2048
    config.optimizer.learning_rate = 2e-4
    config.train.batch_size = 16
    config.train.microbatch_tokens = 2048
    return config
