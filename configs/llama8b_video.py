"""Trains Llama-3.1-8B on captioned videos, as the codes of Large World Model's VQGAN. It fits a v5p-32 slice.

Give the rows with --config.data.train; docs/video.md has their form.
"""

from ml_collections import ConfigDict

from meshlm.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.run_dir = "runs/llama8b_video"
    config.model.source = "meta-llama/Llama-3.1-8B"
    config.model.preset = "llama3.1-8b"
    config.model.remat = "full"
    config.data.max_length = 8192
    config.objective.name = "video"
    config.video.codes = 8192
    config.video.frame_codes = 256
    config.video.frames = 30  # 7,710 tokens, which leaves room for a caption
    config.optimizer.learning_rate = 8e-5
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 500
    config.train.steps = 10_000
    config.train.batch_size = 256
    config.train.microbatch_tokens = 8192
    config.checkpoint.every = 200
    return config
