"""Shows on held-out data that the GRPO and distillation recipes learn. Each takes a few minutes on a CPU.

python -m end_to_end.learn_recipes [grpo] [distill]
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

from meshlm.configs.loading import load_config

from .benchmarks.measure import measure


def before_and_after(recipe: str, metric: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--config={recipe}", f"--config.run_dir={folder}", "--config.checkpoint.last=false"]
        usage = measure([sys.executable, "train.py", *flags])
        lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
        first, *_, last = [line for line in lines if "eval_step" in line]
    print(f"{recipe}, {last['eval_step']} steps in {usage.seconds:.0f} s:")
    print("".join(f"  {name}: {first[name]:.3f} -> {last[name]:.3f}\n" for name in last if name != "eval_step"), end="")
    return first[metric], last[metric]


def grpo() -> bool:
    """Returns whether right answers rose by four standard errors.

    Both evaluations have the same prompts, so all noise is from sampling, and is at most that of a binomial.
    """
    config = load_config("smol_grpo")
    count = len(Path(config.data.eval).read_text().splitlines()) * config.objective.group_size
    before, after = before_and_after("smol_grpo", "eval_reward_exact_answer")
    noise = math.sqrt((before * (1 - before) + after * (1 - after)) / count)
    print(f"  Right answers rose by {(after - before) / noise:.1f} standard errors, over {count} completions.")
    return after - before > 4 * noise


def distill() -> bool:
    before, after = before_and_after("smol_distill", "eval_divergence")
    return after < 0.9 * before


def main() -> None:
    checks = {"grpo": grpo, "distill": distill}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", choices=[[], *checks])
    failed = [name for name in parser.parse_args().names or checks if not checks[name]()]
    sys.exit(f"Did not learn enough: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
