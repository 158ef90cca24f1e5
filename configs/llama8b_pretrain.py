"""Pretrains Llama-3.1-8B from random weights, with FSDP. It fits a v6e-8 slice.

Add --model=SOURCE to continue the pretraining of an existing model.
"""

from ml_collections import ConfigDict

from meshlm.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.run_dir = "runs/llama8b_pretrain"
    config.model.preset = "llama3.1-8b"
    config.model.remat = "full"
    config.tokenizer.source = "meta-llama/Llama-3.1-8B"
    config.data.train = "HuggingFaceFW/fineweb-edu:sample-10BT"
    config.data.max_length = 8192
    config.objective.name = "pretrain"
    config.optimizer.learning_rate = 3e-4
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 200
    config.optimizer.weight_decay = 0.1
    config.optimizer.b2 = 0.95
    config.train.steps = 2400  # ten billion tokens
    config.train.batch_size = 512
    config.train.microbatch_tokens = 0  # one row per chip
    config.checkpoint.every = 100
    return config
