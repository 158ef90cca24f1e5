"""Distils SmolLM2-360M-Instruct into the 135M model, on the demo's chosen answers.

It takes minutes on a laptop CPU.
"""

from ml_collections import ConfigDict

from meshlm.configs import smol_dpo


def get_config() -> ConfigDict:
    config = smol_dpo.get_config()
    config.run_dir = "runs/smol_distill"
    config.objective.name = "distill"
    config.objective.teacher = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config.optimizer.learning_rate = 5e-5
    config.train.steps = 16
    return config
