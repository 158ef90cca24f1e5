"""Trains a model.

python train.py --config=configs/smol_dpo.py [--config.KEY=VALUE ...] [--plan=v6e-8]

configs/base.py lists the keys.
"""

import shlex

import jax
from absl import flags
from ml_collections import ConfigDict

from meshlm import cli, runtime
from meshlm.training.job import prepare
from meshlm.training.loop import train
from meshlm.training.metrics import before_and_after
from meshlm.training.planner import plan
from meshlm.weights.checkpoints import saved_steps

PLAN = flags.DEFINE_string("plan", None, "Do not train: compile for this TPU slice, such as v6e-8, and report memory.")


def main(config: ConfigDict) -> None:
    if PLAN.value is not None:
        jax.config.update("jax_platforms", "cpu")  # leave any real accelerator to others
        plan(config, PLAN.value)
        return

    runtime.cache_compilations()
    job = prepare(config)
    metrics = train(job)

    if metrics.evaluations:
        print(f"\n{before_and_after(metrics.evaluations)}")
    folder = job.folder.path
    print(f"\nNext:\n  tensorboard --logdir={shlex.quote(str(folder / 'tensorboard'))}")
    if saved_steps(folder):
        run, export = shlex.quote(str(folder)), shlex.quote(f"exports/{folder.resolve().name}")
        print(f"  {cli.command('serve')} chat --model={run}")
        print(f"  {cli.command('convert')} --model={run} --to=hf --output={export}")


def run() -> None:
    cli.run(main)


if __name__ == "__main__":
    run()
