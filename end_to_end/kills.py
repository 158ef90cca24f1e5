"""Kills a run again and again with SIGKILL, and checks that it ends as an unbroken run does.

python -m end_to_end.kills [--kills=20] [--seed=0]

The seed chooses each kill's moment: while the folder is made, while the reference or a checkpoint is saved, while
one is deleted, or among the steps. The jobs run train.py, forked from a process that has done the imports.
"""

import argparse
import collections
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from meshlm import train
from meshlm.end_to_end import toy
from meshlm.layers.decoder import Decoder
from meshlm.layers.parameters import specs
from meshlm.weights.checkpoints import saved_steps
from meshlm.weights.sources import open_source

PATIENCE_SECONDS = 600
# What shows in the run folder at each moment, and the most seconds from there to the kill.
EARLY = {"making the folder": (".lock", 0.005), "saving the reference": ("reference/checkpoints/*", 0.02)}
LATER = {"saving": ("checkpoints/*-tmp", 0.05), "deleting": ("checkpoints/*.deleted", 0.0), "training": ("", 0.02)}
STEPS_PER_KILL = 8  # more than a job does before it is killed


def _job(arguments: list[str], log: Path) -> None:
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = ["train.py", *arguments]
    train.run()


def run_job(arguments: list[str], log: Path, due: Callable[[], bool] = lambda: False, delay: float = 0) -> bool:
    """Runs train.py to its end, or kills it `delay` seconds after `due` holds. Returns whether it was killed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["meshlm.train", "orbax.checkpoint"])
    job = context.Process(target=_job, args=(arguments, log))
    job.start()
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        while job.is_alive() and not due():
            if time.monotonic() > deadline:
                sys.exit(f"A job hangs:\n{log.read_text()}")
            time.sleep(0.001)
        time.sleep(delay)
    finally:
        job.kill()
        job.join()
    if job.exitcode not in (0, -9) or "damaged" in log.read_text():
        sys.exit(f"A job failed, or found a damaged checkpoint:\n{log.read_text()}")
    return job.exitcode == -9


def watch(folder: Path, pattern: str) -> Callable[[], bool]:
    """Returns a function that says when to kill the job.

    That is once a new file matches `pattern`, or without a pattern once a step is logged, and after two saves at the
    latest.
    """

    def look() -> set[tuple[Path, int]]:
        try:
            return {(path, path.stat().st_mtime_ns) for path in folder.glob(pattern or "metrics.jsonl")}
        except FileNotFoundError:  # a file was deleted between the listing and its stat
            return set()

    def step() -> int:
        return max(saved_steps(folder), default=0)

    def logged() -> bool:
        return f'"step": {start + 1},' in (folder / "metrics.jsonl").read_text()

    before, start = look(), step()
    return lambda: (bool(look() - before) and (bool(pattern) or logged())) or step() >= start + 4


def read_result(folder: Path) -> tuple[list[tuple[int, float]], list[bytes]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    source = open_source(str(folder))
    weights = [source.weights.read(name, (), np.dtype("float32")).tobytes() for name in specs(Decoder(source.arch))]
    return [(line["step"], line["loss"]) for line in lines], weights


def check(scratch: Path, kills: int, seed: int) -> str:
    settings = {
        "model.source": toy.write_model(scratch / "model"),
        "data.train": toy.write_data(scratch / "dpo.jsonl", "dpo"),
        "data.max_length": 64,
        "objective.name": "dpo",
        "optimizer.learning_rate": 1e-4,
        "optimizer.schedule": "cosine",
        "train.steps": STEPS_PER_KILL * kills,
        "train.shapes": 1,
        "checkpoint.every": 2,
    }
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    unbroken, broken, log = scratch / "unbroken", scratch / "broken", scratch / "log"
    run_job([*flags, f"--config.run_dir={unbroken}", "--config.checkpoint.every=0"], log)

    rng, flags = random.Random(seed), [*flags, f"--config.run_dir={broken}"]
    moments = [*EARLY, *rng.choices(list(LATER), k=kills)][:kills]
    for number, moment in enumerate(moments, 1):
        pattern, longest = (EARLY | LATER)[moment]
        if not run_job(flags, log, watch(broken, pattern), rng.uniform(0, longest)):
            sys.exit(f"The run ended before kill {number}.")
        left = " ".join(sorted(path.name for path in broken.glob("checkpoints/*")))
        print(f"Kill {number}, aimed at {moment}, leaves checkpoints: {left or 'none'}", flush=True)
    run_job([*flags, "--config.checkpoint.every=0"], log)

    for name, found, wanted in zip(("losses", "weights"), read_result(broken), read_result(unbroken), strict=True):
        if found != wanted:
            sys.exit(f"The {name} differ from the unbroken run's.")
    return f"The same losses and weights after {kills} kills: {dict(collections.Counter(moments))}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.kills < 1:
        parser.error("--kills must be 1 or more.")
    with tempfile.TemporaryDirectory(prefix="meshlm-kills-") as scratch:
        print(check(Path(scratch), options.kills, options.seed))


if __name__ == "__main__":
    main()
