"""Trains a tokenizer and a Llama of a million weights on any text file, with no download.

It takes minutes on a laptop CPU.
"""

from pathlib import Path

from ml_collections import ConfigDict

from meshlm.configs import base

DATA = Path(base.__file__).parent / "data"


def get_config() -> ConfigDict:
    config = base.get_config()
    config.run_dir = "runs/tiny_pretrain"
    config.model.preset = "tiny"
    config.tokenizer.train_vocab = 1024
    config.data.train = str(DATA / "stories.txt")
    config.data.max_length = 128
    config.objective.name = "pretrain"
    config.optimizer.learning_rate = 3e-3
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 20
    config.optimizer.weight_decay = 0.1
    config.optimizer.b2 = 0.95
    config.train.steps = 300
    config.train.batch_size = 16
    config.train.shapes = 1
    config.log.every = 10
    return config
