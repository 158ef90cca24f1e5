"""Measures the peak memory of converting a generated Llama checkpoint to Orbax and back, on Linux.

python -m end_to_end.benchmarks.conversion [--gigabytes=4] [--scratch=DIR]

The limit is 1.5 GB plus twice the largest unstacked tensor. It applies to anonymous memory: pages of mapped files also
count as resident, but the kernel drops them when it needs room. The run takes three times the checkpoint's size on
disk, in a folder that should not be a tmpfs.
"""

import argparse
import functools
import math
import re
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

from meshlm.weights.family import read_architecture
from meshlm.weights.hub import locate
from meshlm.weights.json_files import write_json
from meshlm.weights.mapping import tensor_mappings
from meshlm.weights.safetensors_io import LazyTensor, write_tensors
from meshlm.weights.weight_files import open_tensors

from .measure import ROOT

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# Narrow, with a small vocabulary: the limit is then low, and one whole stack of MLP matrices comes close to it.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def random_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
    return (0.02 * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)).astype(BFLOAT16)


def random_tensors(layers: int) -> dict[str, LazyTensor]:
    family, arch = read_architecture(CONFIG | {"num_hidden_layers": layers}, "the generated config")
    return {
        mapping.tensor: LazyTensor(
            mapping.shape, BFLOAT16, functools.partial(random_tensor, mapping.tensor, mapping.shape)
        )
        for mapping in tensor_mappings(family, arch)
    }


def generate(folder: Path, least_bytes: float) -> list[int]:
    """Writes a checkpoint with as many layers as it takes, and returns its tensors' sizes."""
    one, two = (sum(tensor.nbytes for tensor in random_tensors(layers).values()) for layers in (1, 2))
    layers = 1 + max(0, math.ceil((least_bytes - one) / (two - one)))
    tensors = random_tensors(layers)
    write_json(folder / "config.json", CONFIG | {"num_hidden_layers": layers})
    write_tensors(folder, tensors, 2 * 10**9)
    return [tensor.nbytes for tensor in tensors.values()]


def convert(source: Path, to: str, output: Path) -> tuple[float, int]:
    """Runs the script, and returns its seconds and the most anonymous memory seen, at a sample every 5 ms."""
    command = [sys.executable, "convert.py", f"--model={source}", f"--to={to}", f"--output={output}"]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(found[1]) * 1024)
            time.sleep(0.005)
    if process.returncode or not peak:
        raise SystemExit(f"{' '.join(command)} {'failed' if process.returncode else 'showed no RssAnon in /proc'}.")
    return time.perf_counter() - start, peak


def same_bytes(*folders: Path) -> bool:
    first, second = (open_tensors(locate(str(folder), "folder"), lambda _: False) for folder in folders)
    return first.keys() == second.keys() and all(
        tensor.dtype == second[name].dtype and np.array_equal(tensor.read().view("u1"), second[name].read().view("u1"))
        for name, tensor in first.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=4.0, help="the least size of the checkpoint")
    parser.add_argument("--scratch", type=Path, help="where the files go; by default, the temporary folder")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        original, converted, exported = (Path(scratch).resolve() / name for name in ("original", "orbax", "hf"))
        sizes = generate(original, options.gigabytes * 1e9)
        limit, peaks = 1.5e9 + 2 * max(sizes), []
        print(f"{sum(sizes) / 1e9:.2f} GB in bfloat16; the largest tensor has {max(sizes) / 1e9:.2f} GB.\n")
        print("| Direction | Seconds | Peak anonymous memory, GB | Limit, GB |\n|---|---|---|---|")
        for source, output in ((original, converted), (converted, exported)):
            seconds, peak = convert(source, output.name, output)
            peaks.append(peak)
            print(f"| --to={output.name} | {seconds:.0f} | {peak / 1e9:.2f} | {limit / 1e9:.2f} |", flush=True)
        if not same_bytes(original, exported):
            raise SystemExit("The round trip changed the tensors.")
        print("\nThe round trip gave the same bytes.")
        if max(peaks) >= limit:
            raise SystemExit("A peak is over the limit.")


if __name__ == "__main__":
    main()
