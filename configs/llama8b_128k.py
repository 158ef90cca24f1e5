"""Continues Llama-3.1-8B's pretraining on rows of 131,072 tokens. It fits a v5p-32 slice.

Ring attention splits each row over 16 chips.
"""

from ml_collections import ConfigDict

from meshlm.configs import llama8b_pretrain


def get_config() -> ConfigDict:
    config = llama8b_pretrain.get_config()
    config.run_dir = "runs/llama8b_128k"
    config.model.source = "meta-llama/Llama-3.1-8B"
    config.tokenizer.source = ""
    config.model.mlp_chunk = 4096
    config.data.train = "emozilla/pg19"  # whole books
    config.data.max_length = 131072
    config.optimizer.learning_rate = 2e-5
    config.optimizer.warmup_steps = 50
    config.train.steps = 500
    config.train.batch_size = 32
    config.mesh.context = 16
    return config
