"""Trains Llama-3.1-8B-Instruct with DPO on UltraFeedback, using FSDP. Check a slice with --plan=v6e-8."""

from ml_collections import ConfigDict

from meshlm.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.run_dir = "runs/llama8b_dpo"
    config.model.source = "meta-llama/Llama-3.1-8B-Instruct"
    config.model.preset = "llama3.1-8b"
    config.model.remat = "full"
    config.data.train = "HuggingFaceH4/ultrafeedback_binarized"
    config.data.train_split = "train_prefs"
    config.data.eval_split = "test_prefs"  # used with --config.data.eval=HuggingFaceH4/ultrafeedback_binarized
    config.data.max_length = 2048
    config.objective.name = "dpo"
    config.objective.beta = 0.05
    config.optimizer.learning_rate = 5e-7
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 48  # a tenth of the epoch
    config.train.batch_size = 128
    config.train.microbatch_tokens = 4096  # one pair of full length per chip, or several shorter ones
    config.eval.every = 100
    config.checkpoint.every = 100
    config.mesh.fsdp = -1
    return config
