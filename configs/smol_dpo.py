"""The demo, which trains SmolLM2-135M-Instruct with DPO on a small model-written preference set.

It takes minutes on a laptop CPU.
"""

from pathlib import Path

from ml_collections import ConfigDict

from meshlm.configs import base

DATA = Path(base.__file__).parent / "data"


def get_config() -> ConfigDict:
    config = base.get_config()
    config.run_dir = "runs/smol_dpo"
    config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.model.preset = "smollm2-135m"
    config.data.train = str(DATA / "preferences_train.jsonl")
    config.data.eval = str(DATA / "preferences_eval.jsonl")
    config.data.max_length = 512
    config.objective.name = "dpo"
    config.optimizer.learning_rate = 2e-5
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 3
    return config
