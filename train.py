"""Trains a model.

python train.py --config=configs/smol_dpo.py [--config.KEY=VALUE ...] [--plan=v6e-8] [--rehearse=v6e-16]

configs/base.py lists the keys.
"""

import logging
import shlex
import sys

import jax
from absl import flags
from ml_collections import ConfigDict

from meshlm import cli, hosts, runtime
from meshlm.errors import UserError
from meshlm.planning.rehearsal import rehearse
from meshlm.training.autofit import autofit
from meshlm.training.display import before_and_after
from meshlm.training.job import prepare
from meshlm.training.loop import Stopped, train
from meshlm.training.planner import plan
from meshlm.weights.checkpoints import saved_steps

PLAN = flags.DEFINE_string(
    "plan", None, "Do not train: report the memory and work on a slice, such as v6e-8 or h100-8."
)
AUTOFIT = flags.DEFINE_bool("autofit", False, "With --plan, search for the best mesh, remat and microbatch that fit.")
REHEARSE = flags.DEFINE_string(
    "rehearse", None, "Do not train: find out here whether the job will run to its end on a slice, such as v6e-16."
)
COORDINATOR = flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0. TPU pods and Slurm need no such flags.")
PROCESS_COUNT = flags.DEFINE_integer("process_count", None, "With --coordinator, how many processes the job has.")
PROCESS_ID = flags.DEFINE_integer("process_id", None, "With --coordinator, which of them this is, from 0.")
HEARTBEAT = flags.DEFINE_integer("heartbeat_seconds", 100, "How long a host may be silent before the others end.", 10)


def main(config: ConfigDict) -> None:
    if PLAN.value is not None or REHEARSE.value is not None:
        jax.config.update("jax_platforms", "cpu")  # leave any real accelerator to others
    if REHEARSE.value is not None:
        if PLAN.value is not None or AUTOFIT.value:
            raise UserError("--rehearse makes its own plan. Give it without --plan and --autofit.")
        overrides = cli.split_overrides(sys.argv)[1] | {"model.source": config.model.source}
        would_run = rehearse(config, REHEARSE.value, recipe=flags.FLAGS.config, overrides=overrides)
        sys.exit(0 if would_run else 1)
    if PLAN.value is not None:
        (autofit if AUTOFIT.value else plan)(config, PLAN.value)
        return
    if AUTOFIT.value:
        raise UserError("--autofit needs a slice to fit, such as --plan=v5e-16.")

    runtime.start(config.platform)
    cluster = hosts.find_cluster(COORDINATOR.value, PROCESS_COUNT.value, PROCESS_ID.value)
    if cluster is None:
        runtime.share_cores(config)
    with hosts.together(cluster, HEARTBEAT.value):
        if config.log.all_hosts:
            logging.getLogger("meshlm").setLevel(logging.INFO)
        job = prepare(config)
        try:
            metrics = train(job)
        except Stopped as stopped:
            print(stopped, flush=True)
            metrics, exit_code = None, stopped.exit_code
    if metrics is None:
        sys.exit(exit_code)  # so that a launcher can tell it from a finished run
    if not hosts.is_first():
        return

    if metrics.evaluations:
        print(f"\n{before_and_after(metrics.evaluations)}")
    folder = job.folder.path
    print(f"\nNext:\n  tensorboard --logdir={shlex.quote(str(folder / 'tensorboard'))}")
    if saved_steps(folder):
        run, export = shlex.quote(str(folder)), shlex.quote(f"exports/{folder.resolve().name}")
        use = "chat" if job.tokenizer.chat_template else "http"
        if job.source.arch.scores:
            use = "batch --input=in.jsonl --output=scores.jsonl"
        elif job.source.arch.vision_codes:
            use = f"video --caption=TEXT --output=clip.{'gif' if job.tokenizer.frames else 'json'}"
        print(f"  {cli.command('serve')} {use} --model={run}")
        print(f"  {cli.command('convert')} --model={run} --to=hf --output={export}")


def run() -> None:
    cli.run(main)


if __name__ == "__main__":
    run()
