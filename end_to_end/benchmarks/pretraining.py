"""Compares pretraining with transformers' Trainer, in float32 on the CPU, from the same weights and on the same rows.

python -m end_to_end.benchmarks.pretraining --text=shakespeare.txt [--parts speed curve]

speed   Tokens per second after the first two steps, and the model's FLOP/s as a share of the fastest large matmul that
        XLA does here. Neither side recomputes layers. Use an idle machine.
curve   The largest difference between the losses of 100 steps of a small model.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax

from meshlm.configs.loading import load_config
from meshlm.training.job import prepare
from meshlm.training.reporting.speed import matmul_rate

from .. import toy
from .measure import measure

Lines = list[dict[str, float]]


def small_job(text: Path, folder: Path, steps: int) -> dict[str, Any]:
    return {
        "model.source": str(toy.write_model(folder / "model", layers=4)),
        "objective.name": "pretrain",
        "data.train": str(text),
        "data.max_length": 128,
        "optimizer.learning_rate": 3e-3,
        "optimizer.schedule": "cosine",
        "optimizer.warmup_steps": 5,
        "optimizer.weight_decay": 0.1,
        "train.steps": steps,
        "checkpoint.last": False,
    }


def run_both(settings: dict[str, Any], folder: Path) -> tuple[Lines, Lines]:
    """Trains with both, and returns meshlm's lines of metrics and the Trainer's."""
    job = prepare(load_config(overrides=settings | {"run_dir": str(folder / "meshlm")}), jax.devices()[:1])
    loader = job.loaders["data.train"]
    indices = [index for batch in loader.batches() for index in batch.example_indices]
    rows = [loader.sampler.examples[index][0].tokens.tolist() for index in indices]
    if len(rows) < settings["train.steps"] * job.config.train.batch_size:
        raise SystemExit("The text is too short for one epoch to cover these steps.")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    (folder / "trainer").mkdir()
    trainer_settings = json.dumps(settings | {"data.train": str(folder / "rows.jsonl")})
    measure([sys.executable, "-m", "end_to_end.benchmarks.trl_peer", str(folder / "trainer"), trainer_settings])
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    measure([sys.executable, "train.py", *flags, f"--config.run_dir={folder / 'meshlm'}"], JAX_PLATFORMS="cpu")

    def read(side: str) -> Lines:
        return [json.loads(line) for line in (folder / side / "metrics.jsonl").read_text().splitlines()]

    return read("meshlm"), read("trainer")


def difference(meshlm_lines: Lines, trainer_lines: Lines) -> float:
    return max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(meshlm_lines, trainer_lines, strict=True))


def speed(options: argparse.Namespace, folder: Path) -> None:
    settings = {"model.source": options.model, "objective.name": "pretrain", "data.train": str(options.text)}
    settings |= {
        "data.max_length": options.length,
        "train.batch_size": options.batch_size,
        "train.steps": options.steps,
    }
    meshlm_lines, trainer_lines = run_both(settings | {"checkpoint.last": False}, folder)
    rate = max(matmul_rate(jax.devices()[0], size, 6) for size in (1024, 2048, 4096))
    speeds = [
        options.length * options.batch_size / statistics.median(line["step_seconds"] for line in lines[2:])
        for lines in (meshlm_lines, trainer_lines)
    ]
    flops = 1e12 * statistics.median(line["tflops_per_second"] for line in meshlm_lines[2:])
    print(f"tokens/s: meshlm {speeds[0]:.1f}, Trainer {speeds[1]:.1f}, a ratio of {speeds[0] / speeds[1]:.2f}")
    print(f"GFLOP/s: the model {flops / 1e9:.0f}, a matmul {rate / 1e9:.0f}, a share of {flops / rate:.0%}")
    print(f"The losses differ by at most {difference(meshlm_lines, trainer_lines):.1e} of their size.")


def curve(options: argparse.Namespace, folder: Path) -> None:
    meshlm_lines, trainer_lines = run_both(small_job(options.text, folder, options.curve_steps), folder)
    first, last = meshlm_lines[0]["loss"], meshlm_lines[-1]["loss"]
    print(f"From {first:.3f} to {last:.3f}, at most {difference(meshlm_lines, trainer_lines):.1e} off PyTorch's:")
    print([round(line["loss"], 4) for line in trainer_lines])


def main() -> None:
    parts = {"speed": speed, "curve": curve}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"length": 512, "batch_size": 4, "steps": 6, "curve_steps": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](options, Path(folder))


if __name__ == "__main__":
    main()
