"""Times a whole GRPO step against TRL's, one process after the other, in float32 on the CPU. Use an idle machine.

python -m end_to_end.benchmarks.grpo --data=gsm8k_train.jsonl

Both sides take the same prompts in order. They get a copy of the model whose EOS is a token that it never writes, so
every completion has `--tokens` tokens. They make two passes; the second, in which nothing compiles, is timed.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from meshlm.weights.sources import open_source
from meshlm.weights.tokenizer_files import find_tokenizer

from .measure import measure

NEVER_WRITTEN = "<jupyter_output>"  # a special token of SmolLM2's


def copy_without_eos(name: str, folder: Path) -> None:
    source = open_source(name)
    tokenizer = find_tokenizer(source.repository)
    _ = source.weights  # this downloads them
    assert tokenizer and source.repository
    shutil.copytree(source.repository.folder, folder)
    (token,) = tokenizer.encode(NEVER_WRITTEN, add_special_tokens=False)
    for file in folder.glob("*.json"):
        if file.stem in ("config", "generation_config", "tokenizer_config", "special_tokens_map"):
            fields = json.loads(file.read_text())
            ends = {
                "eos_token": NEVER_WRITTEN,
                "pad_token": NEVER_WRITTEN,
                "eos_token_id": token,
                "pad_token_id": token,
            }
            file.write_text(json.dumps({name: ends.get(name, value) for name, value in fields.items()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=2, help="in a step, each with a group of 8")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2, help="in a pass")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        copy_without_eos(options.model, scratch / "model")
        rows = map(json.loads, options.data.read_text().splitlines()[: options.prompts * options.steps])
        chats = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]
        (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chats))
        settings = {
            "model.source": str(scratch / "model"),
            "data.train": str(scratch / "rows.jsonl"),
            "data.shuffle": False,
            "objective.name": "grpo",
            "objective.beta": 0.0,
            "objective.rewards": '["exact_answer"]',
            "sampling.max_tokens": options.tokens,
            "optimizer.learning_rate": 1e-6,
            "train.batch_size": options.prompts,
            "train.steps": 2 * options.steps,
            "checkpoint.last": False,
        }
        flags = [f"--config.{key}={value}" for key, value in (settings | {"run_dir": scratch / "meshlm"}).items()]
        commands = {
            "TRL": ["-m", "end_to_end.benchmarks.grpo_peer", str(scratch / "TRL"), json.dumps(settings)],
            "meshlm": ["train.py", *flags],
        }
        print("| Trainer | Steady step, s | Speed | Completion tokens | Whole process, s | Peak memory, GiB |")
        print("|---|---|---|---|---|---|")
        seconds = {}
        for side, command in commands.items():
            cache = {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": str(scratch / "cache")}
            usage = measure([sys.executable, *command], **cache)
            lines = [json.loads(line) for line in (scratch / side / "metrics.jsonl").read_text().splitlines()]
            seconds[side] = statistics.mean(line["step_seconds"] for line in lines[options.steps :])
            tokens = statistics.mean(line.get("completion_length") or line["completions/mean_length"] for line in lines)
            cells = f"{seconds[side]:.1f} | {seconds['TRL'] / seconds[side]:.2f}× | {tokens:.1f} | {usage.seconds:.0f}"
            print(f"| {side} | {cells} | {usage.peak_bytes / 2**30:.1f} |", flush=True)
        rollout = statistics.mean(line["rollout_seconds"] for line in lines[options.steps :])
        print(f"Of meshlm's step, the rollout takes {rollout:.1f} s.")


if __name__ == "__main__":
    main()
