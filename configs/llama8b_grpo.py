"""Trains Llama-3.1-8B-Instruct on GSM8K, by GRPO with DAPO's loss and clipping. Check a slice with --plan=v5p-16."""

from ml_collections import ConfigDict

from meshlm.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.run_dir = "runs/llama8b_grpo"
    config.model.source = "meta-llama/Llama-3.1-8B-Instruct"
    config.model.preset = "llama3.1-8b"
    config.data.train = "openai/gsm8k:main"
    config.data.max_length = 1536
    config.objective.name = "grpo"
    config.objective.beta = 0.0
    config.objective.clip_high = 0.28
    config.objective.updates = 2
    config.objective.mask_truncated = True
    config.objective.rewards = ["exact_answer", {"function": "length", "arguments": {"free": 768, "limit": 1024}}]
    config.sampling.max_tokens = 1024
    config.optimizer.learning_rate = 1e-6
    config.optimizer.warmup_steps = 10
    config.train.batch_size = 64
    config.train.microbatch_tokens = 6144
    config.checkpoint.every = 50
    return config
