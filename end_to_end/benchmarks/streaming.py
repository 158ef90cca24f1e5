"""Measures memory, the time to resume and how full rows are, when pretraining reads JSON Lines files of two sizes.

python -m end_to_end.benchmarks.streaming [--sizes=200,2000] [--tokenizer=SRC] [--steps=600] [--scratch=DIR]

Each figure comes from a new process that prepares a job as train.py does, and takes steps from its loader without
training on them. Sizes are in MB. The late position is reached by a jump, since tokenizing up to it takes long.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from .measure import measure

LENGTH, MEMORY_LIMIT = 512, 300e6


def write_file(file: Path, megabytes: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(1, 7))) for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=rng.randint(20, 1000))) for _ in range(1000)]
    with file.open("w") as output:
        size = 0
        while size < megabytes * 10**6:
            size += output.write(f'{{"text": "{size} {rng.choice(texts)}"}}\n')


def take_steps(file: str, tokenizer: str, steps: int, position: object) -> None:
    from meshlm.configs.loading import load_config
    from meshlm.training.job import prepare

    settings = {"run_dir": f"{file}.run", "model.preset": "smollm2-135m", "tokenizer.source": tokenizer}
    settings |= {"objective.name": "pretrain", "data.train": file, "data.max_length": str(LENGTH)}
    config = load_config(overrides=settings | {"data.stream_bytes": "1000000", "train.steps": "1000000"})
    began = time.perf_counter()
    loader = prepare(config).loaders["data.train"]
    loader.sampler.fingerprint()
    tokens, rows, times = 0, 0, []
    with contextlib.closing(loader.batches(start=0, stop=steps, position=position)) as batches:
        for batch in batches:
            tokens, rows = tokens + sum(batch.lengths), rows + len(batch.example_indices)
            times.append(time.perf_counter() - began)
    figures = {"first_step_seconds": times[0], "tokens_per_second": tokens / times[-1], "position": batch.data_position}
    print("RESULT", json.dumps(figures | {"rows_full": tokens / (rows * LENGTH)}))


def run(file: Path, tokenizer: str, steps: int, position: object = None) -> dict:
    task = json.dumps([str(file), tokenizer, steps, position])
    usage = measure([sys.executable, "-m", __spec__.name, f"--task={task}"], JAX_PLATFORMS="cpu")
    return json.loads(usage.output.partition("RESULT")[2].splitlines()[0]) | {"peak_bytes": usage.peak_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="200,2000")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--scratch")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        return take_steps(*json.loads(arguments.task))

    peaks = []
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        file = Path(folder) / "text.jsonl"
        for megabytes in map(int, arguments.sizes.split(",")):
            write_file(file, megabytes)
            early = run(file, arguments.tokenizer, arguments.steps)
            peaks.append(early["peak_bytes"])
            print(
                f"{megabytes} MB: peak {peaks[-1] / 1e6:.0f} MB, rows_full {early['rows_full']:.2%},"
                f" {early['tokens_per_second']:,.0f} tokens/s",
                flush=True,
            )
        # The same place in its window, but with 95% of the file's blocks behind it.
        late = json.loads(json.dumps(early["position"]))
        late["sources"][0] |= {"place": [[0, int(0.95 * megabytes * 4), None, 0], 0], "hash": None}
        for name, position in (("early", early["position"]), ("late", late)):
            seconds = run(file, arguments.tokenizer, 1, position)["first_step_seconds"]
            print(f"Resuming {name} in {megabytes} MB: {seconds:.1f} s to the first step", flush=True)
    if peaks[-1] - peaks[0] > MEMORY_LIMIT:
        raise SystemExit("Memory grows with the file's size.")


if __name__ == "__main__":
    main()
