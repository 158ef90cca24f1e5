"""Trains a model.

python train.py --config=configs/smol_dpo.py [--config.KEY=VALUE ...] [--plan=v6e-8] [--rehearse=v6e-16]

configs/base.py lists the keys.
"""

import logging
import shlex
import sys

import jax
from absl import flags

from meshlm import cli, hosts, runtime
from meshlm.configs.base import Config
from meshlm.errors import UserError
from meshlm.planning.autofit import autofit
from meshlm.planning.planner import plan
from meshlm.planning.rehearsal import rehearse
from meshlm.training.job import Job, choose_cpu_devices, prepare
from meshlm.training.reporting.display import before_and_after
from meshlm.training.run import Stopped, train
from meshlm.training.step_metrics import MetricLine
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


def main(config: Config) -> None:
    if PLAN.value is not None or REHEARSE.value is not None:
        check_without_training(config)
        return
    if AUTOFIT.value:
        raise UserError("--autofit needs a slice to fit, such as --plan=v5e-16.")

    runtime.start(config.platform)
    cluster = hosts.find_cluster(COORDINATOR.value, PROCESS_COUNT.value, PROCESS_ID.value)
    if cluster is None:
        choose_cpu_devices(config)
    exit_code = 0
    with hosts.together(cluster, HEARTBEAT.value):
        if config.log.all_hosts:
            logging.getLogger("meshlm").setLevel(logging.INFO)
        job = prepare(config)
        try:
            metrics = train(job)
        except Stopped as stopped:
            print(stopped, flush=True)
            exit_code = stopped.exit_code
    if exit_code:
        sys.exit(exit_code)  # so that a launcher can tell a stopped run from a finished one
    if hosts.is_first():
        print_summary(job, metrics)


def check_without_training(config: Config) -> None:
    """Runs --plan or --rehearse."""
    jax.config.update("jax_platforms", "cpu")  # leaves any real accelerator to other jobs
    if REHEARSE.value is None:
        (autofit if AUTOFIT.value else plan)(config, PLAN.value or "")
        return
    if PLAN.value is not None or AUTOFIT.value:
        raise UserError("--rehearse makes its own plan. Give it without --plan and --autofit.")
    overrides = cli.split_overrides(sys.argv)[1] | {"model.source": config.model.source}
    if not rehearse(config, REHEARSE.value, recipe=flags.FLAGS.config, overrides=overrides):
        sys.exit(1)


def print_summary(job: Job, metrics: list[MetricLine]) -> None:
    """Prints the held-out metrics before and after training, and the commands that use the run."""
    if evaluations := [line for line in metrics if "eval_step" in line]:
        print(f"\n{before_and_after(evaluations)}")
    folder = job.folder.path
    print(f"\nNext:\n  tensorboard --logdir={shlex.quote(str(folder / 'tensorboard'))}")
    if not saved_steps(folder):
        return
    serve_command = "chat" if job.tokenizer.chat_template else "http"
    if job.source.arch.scores:
        serve_command = "batch --input=in.jsonl --output=scores.jsonl"
    elif job.source.arch.vision_codes:
        serve_command = f"video --caption=TEXT --output=clip.{'gif' if job.tokenizer.frame_tokenizer_json else 'json'}"
    export_format = "orbax" if job.source.architecture_changes else "hf"  # transformers lacks the changed layers
    model, export = shlex.quote(str(folder)), shlex.quote(f"exports/{folder.resolve().name}")
    print(f"  {cli.command('serve')} {serve_command} --model={model}")
    print(f"  {cli.command('convert')} --model={model} --to={export_format} --output={export}")


def run() -> None:
    cli.run(main)


if __name__ == "__main__":
    run()
