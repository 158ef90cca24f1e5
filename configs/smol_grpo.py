"""Trains SmolLM2-135M-Instruct with GRPO on small sums, and rewards answers that are right and brief.

It takes minutes on a laptop CPU.
"""

from ml_collections import ConfigDict

from meshlm.configs import smol_dpo


def get_config() -> ConfigDict:
    config = smol_dpo.get_config()
    config.run_dir = "runs/smol_grpo"
    config.data.train = str(smol_dpo.DATA / "sums_train.jsonl")
    config.data.eval = str(smol_dpo.DATA / "sums_eval.jsonl")
    config.data.max_length = 128
    config.objective.name = "grpo"
    config.objective.beta = 0.0
    config.objective.rewards = ["exact_answer", {"function": "length", "weight": 0.5, "arguments": {"limit": 24}}]
    config.sampling.max_tokens = 24
    config.optimizer.warmup_steps = 0
    config.train.batch_size = 4
    config.train.steps = 16
    return config
