"""Distils Llama-3.1-70B-Instruct, held in int8, into the 8B model. Check a slice with --plan=v5p-16."""

from ml_collections import ConfigDict

from meshlm.configs import llama8b_sft


def get_config() -> ConfigDict:
    config = llama8b_sft.get_config()
    config.run_dir = "runs/llama8b_distill"
    config.objective.name = "distill"
    config.objective.teacher = "meta-llama/Llama-3.1-70B-Instruct"
    config.objective.teacher_preset = "llama3.1-70b"
    config.objective.teacher_quant = "int8"
    config.objective.alpha = 0.9
    return config
