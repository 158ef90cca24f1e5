"""Times DPO and SFT against TRL, one process after another, in float32 on the CPU. Use an idle machine.

python -m end_to_end.benchmarks.tuning --data=preferences.json

The data has Alpaca's `instruction` and `input`, and `chosen` and `rejected`. Both sides make the same passes over its
first rows, in order. Steady speed is that of the last pass, when nothing compiles any more. Our processes start with an
empty compilation cache, and neither side saves a checkpoint.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

from .measure import measure


def write_rows(data: Path, count: int, objective: str, file: Path) -> None:
    with file.open("w") as output:
        for row in json.loads(data.read_text())[:count]:
            prompt = row["instruction"] + (f"\n\n{row['input']}" if row["input"] else "")
            answers = {"chosen": "chosen", "rejected": "rejected"} if objective == "dpo" else {"completion": "chosen"}
            turns = {name: [{"role": "assistant", "content": row[column]}] for name, column in answers.items()}
            print(json.dumps({"prompt": [{"role": "user", "content": prompt}], **turns}), file=output)


def compare(objective: str, options: argparse.Namespace, scratch: Path) -> dict[str, dict[str, float]]:
    write_rows(options.data, options.rows, objective, scratch / "rows.jsonl")
    steps_per_pass = math.ceil(options.rows / options.batch_size)
    settings: dict[str, Any] = {
        "model.source": options.model,
        "data.train": str(scratch / "rows.jsonl"),
        "data.shuffle": False,
        "objective.name": objective,
        "optimizer.learning_rate": 1e-6,
        "train.batch_size": options.batch_size,
        "train.steps": options.passes * steps_per_pass,
        "lora.rank": options.lora,
        "checkpoint.last": False,
    }
    train = [sys.executable, "train.py", *(f"--config.{key}={value}" for key, value in settings.items())]
    commands = {
        "TRL": [sys.executable, "-m", "end_to_end.benchmarks.trl_peer", str(scratch / "0"), json.dumps(settings)],
        "meshlm": [*train, f"--config.run_dir={scratch / '1'}"],
        "meshlm, no sharing": [*train, f"--config.run_dir={scratch / '2'}", "--config.data.share_prefixes=false"],
    }
    results, losses = {}, []
    for number, (name, command) in enumerate(commands.items()):
        usage = measure(command, JAX_PLATFORMS="cpu", JAX_COMPILATION_CACHE_DIR=str(scratch / f"cache{number}"))
        lines = [json.loads(line) for line in (scratch / str(number) / "metrics.jsonl").read_text().splitlines()]
        losses.append([line["loss"] for line in lines])
        results[name] = {
            "examples_per_second": options.rows / sum(line["step_seconds"] for line in lines[-steps_per_pass:]),
            "process_seconds": usage.seconds,
            "peak_gib": usage.peak_bytes / 2**30,
            "loss_difference": max(abs(a - b) for a, b in zip(losses[0], losses[-1], strict=True)),
        }
        row, peer = results[name], results["TRL"]
        cells = [f"{row[key]:.2f} ({row[key] / peer[key]:.2f}×)" for key in list(row)[:3]]
        print(f"| {objective} | {name} | {' | '.join(cells)} | {row['loss_difference']:.0e} |", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--objectives", nargs="+", choices=["dpo", "sft"], default=["dpo", "sft"])
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--passes", type=int, default=2)
    parser.add_argument("--lora", type=int, default=0, help="the rank; each side then draws its own random start")
    options = parser.parse_args()

    print("| Objective | Trainer | Steady examples/s | Whole process, s | Peak memory, GiB | Loss, most off TRL's |")
    print("|---|---|---|---|---|---|")
    for objective in options.objectives:
        with tempfile.TemporaryDirectory() as scratch:
            compare(objective, options, Path(scratch))


if __name__ == "__main__":
    main()
