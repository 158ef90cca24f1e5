"""Compares `serve.py eval` with lm-eval's transformers back end on PIQA's validation set, in float32 on the CPU.

python -m end_to_end.benchmarks.piqa piqa_valid.jsonl piqa_valid_labels.lst
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from .measure import measure


def write_task(questions: Path, labels: Path, folder: Path) -> None:
    """Writes a task that is the harness's own `piqa`, except that it reads these local files."""
    pairs = zip(questions.read_text("utf-8").strip().split("\n"), labels.read_text().split(), strict=True)
    rows = [json.dumps(json.loads(question) | {"label": int(label)}) for question, label in pairs]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "piqa_local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"validation": str(folder / "rows.jsonl")}},
        "validation_split": "validation",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{goal}}\nAnswer:",
        "doc_to_choice": "{{[sol1, sol2]}}",
        "doc_to_target": "label",
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
        ],
    }
    (folder / "piqa.yaml").write_text(json.dumps(task))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--limit", type=int, help="only the first questions")
    parser.add_argument("--batch_size", type=int, default=16, help="of transformers")
    parser.add_argument("--only", choices=["meshlm", "transformers"])
    options = parser.parse_args()

    commands = {
        "meshlm": ["serve.py", "eval", f"--model={options.model}", "--config.model.dtype=float32"],
        "transformers": ["-m", "end_to_end.benchmarks.serving_peers", "harness", options.model],
    }
    print("| Back end | Questions | acc, % | acc_norm, % | Whole process, s |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        write_task(options.questions, options.labels, Path(scratch))
        output = Path(scratch) / "results.json"
        task = {"tasks": "piqa_local", "task_dir": scratch, "output": str(output)}
        task |= {"limit": options.limit} if options.limit else {}
        commands["meshlm"] += [f"--{name}={value}" for name, value in task.items()]
        commands["transformers"].append(json.dumps(task | {"batch_size": options.batch_size}))
        for name in [options.only] if options.only else commands:
            usage = measure([sys.executable, *commands[name]], JAX_PLATFORMS="cpu", HF_DATASETS_CACHE=f"{scratch}/data")
            results = json.loads(output.read_text())
            scores = results["results"]["piqa_local"]
            count = results["n-samples"]["piqa_local"]["effective"]
            cells = f"{100 * scores['acc,none']:.2f} | {100 * scores['acc_norm,none']:.2f} | {usage.seconds:.0f}"
            print(f"| {name} | {count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
