"""Trains Llama-3.1-8B-Instruct with SFT on UltraChat, using FSDP. It fits a v6e-8 slice."""

from ml_collections import ConfigDict

from meshlm.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.run_dir = "runs/llama8b_sft"
    config.model.source = "meta-llama/Llama-3.1-8B-Instruct"
    config.model.preset = "llama3.1-8b"
    config.model.remat = "full"
    config.data.train = "HuggingFaceH4/ultrachat_200k"
    config.data.train_split = "train_sft"
    config.data.eval_split = "test_sft"
    config.data.max_length = 4096
    config.optimizer.learning_rate = 1e-5
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 160
    config.train.batch_size = 128
    config.train.microbatch_tokens = 8192
    config.checkpoint.every = 200
    return config
