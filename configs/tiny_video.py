"""Draws MP4s of moving shapes, and trains a text tokenizer, a frame tokenizer and a tiny Llama on them.

It takes minutes on a CPU, and needs PyAV.
"""

from ml_collections import ConfigDict

from meshlm.configs import base
from meshlm.configs.data import shapes


def get_config() -> ConfigDict:
    clips = shapes.cached()
    config = base.get_config()
    config.run_dir = "runs/tiny_video"
    config.model.preset = "tiny"
    config.model.fields = dict(hidden_size=96, intermediate_size=192, num_hidden_layers=3, initializer_range=0.06)
    config.model.attention = "reference"  # rows this short need no blocks
    config.model.remat = "none"
    config.tokenizer.train_vocab = 320
    config.data.train = str(clips / "train.jsonl")
    config.data.eval = str(clips / "eval.jsonl")
    config.data.max_length = 192
    config.objective.name = "video"
    config.video.codes = 256
    config.video.size = shapes.SIZE
    config.video.fps = shapes.FPS
    config.video.frames = shapes.FRAMES
    config.video.text_weight = 0.1
    config.video.vision_weight = 0.9
    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 4e-3
    config.optimizer.schedule = "wsd"
    config.optimizer.decay_steps = 300
    config.optimizer.warmup_steps = 30
    config.optimizer.weight_decay = 0.1
    config.train.steps = 1000
    config.train.batch_size = 8
    config.train.microbatch_tokens = 256
    config.train.shapes = 1
    config.log.every = 50
    return config
