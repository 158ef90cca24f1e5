"""Attention, training and decoding on one GPU, at Llama-3.2-1B's size with random weights. It downloads nothing.

python -m end_to_end.benchmarks.gpu [--parts attention pretrain dpo decode] [--toy]

It needs about 70 GB on the GPU, and PyTorch and transformers for the peers. Each side of each part has a process of its
own; one that fails or would pass the eight minutes is reported, and the rest go on. `--toy` runs tiny sizes on a CPU.
"""

import argparse
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from meshlm.configs.loading import load_config
from meshlm.serving.engine.config import EngineConfig
from meshlm.weights.sources import open_preset

from .. import toy
from .measure import ROOT

LIMIT_SECONDS, RESERVED_SECONDS = 470, 50
Figures = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Sizes:
    preset: str = "llama3.2-1b"
    tokens: int = 8192  # of a row in attention, and of a microbatch in training
    heads: tuple[int, int, int] = (32, 8, 128)  # in attention, Llama-8B's
    steps: int = 12  # of which the last half is timed
    decoded: int = 128  # after a prompt of as many

    def rows(self, objective: str) -> list[dict[str, list[int]]]:
        """One step's, which repeat: four documents, or eight pairs of up to 768 + 512 tokens."""
        rng, vocabulary = np.random.default_rng(0), open_preset(self.preset).arch.vocab_size

        def ids(least: int, most: int) -> list[int]:
            return rng.integers(vocabulary, size=rng.integers(least, most + 1)).tolist()

        if objective == "pretrain":
            return [{"input_ids": ids(self.tokens // 2, self.tokens // 2)} for _ in range(4)]
        prompt, answer = (self.tokens // 32, 3 * self.tokens // 32), (self.tokens // 64, self.tokens // 16)
        return [
            {"prompt_ids": ids(*prompt), "chosen_ids": ids(*answer), "rejected_ids": ids(*answer)} for _ in range(8)
        ]

    def masks(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Position and reach of a causal row, and of one that is packed with such pairs."""
        from ..gpu_checks import preference_rows

        packed = preference_rows(1, self.tokens, 3 * self.tokens // 32, self.tokens // 16)
        causal = np.arange(self.tokens)[None], np.full((1, self.tokens), self.tokens)
        return {"causal": causal, "packed": (packed.position, packed.reach)}

    def packed_mask(self) -> np.ndarray:
        """The whole of it, for the peers. Padding sees itself, since they give NaN for an empty row."""
        index, reach = np.arange(self.tokens), self.masks()["packed"][1][0]
        return (index <= index[:, None]) & (index[:, None] < reach) | (index == index[:, None])


TOY = Sizes("tiny", 128, (2, 1, 16), 2, 4)


def attention(sizes: Sizes, _: Path) -> Figures:
    import jax

    from meshlm.kernels.attention import AttentionOptions, attention

    from ..gpu_checks import own_gpu, random, seconds

    gpu, (heads, kv_heads, dim), figures = own_gpu(), sizes.heads, {}
    arrays = random("bfloat16", *((1, sizes.tokens, n, dim) for n in (heads, heads, kv_heads, kv_heads)))

    def ours(mask: Any, q: Any, k: Any, v: Any) -> Any:
        return attention(q, k, v, mask[0], mask[1], AttentionOptions("triton", dim**-0.5, gpu=gpu))

    def cudnn(seen: Any, q: Any, k: Any, v: Any) -> Any:
        how: Any = "xla" if sizes is TOY else "cudnn"
        return jax.nn.dot_product_attention(q, k, v, mask=seen, is_causal=True, implementation=how)

    def both_ways(attend: Any, mask: Any, d_out: Any, *qkv: Any) -> Any:
        out, pull = jax.vjp(functools.partial(attend, mask), *qkv)
        return out, pull(d_out)

    for name, mask in sizes.masks().items():
        figures[name] = seconds(functools.partial(both_ways, ours), mask, *arrays)
        seen = sizes.packed_mask()[None, None] if name == "packed" else None
        try:
            figures[f"{name} cudnn"] = seconds(functools.partial(both_ways, cudnn), seen, *arrays)
        except Exception as error:  # as on AMD
            print(f"cuDNN failed on the {name} row: {' '.join(str(error).split())[:200]}")
    return figures


def training(objective: str, sizes: Sizes, scratch: Path) -> Figures:
    import jax

    from meshlm.training.job import prepare
    from meshlm.training.run import train

    rows = sizes.rows(objective)
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "run_dir": str(scratch / objective),
        "model.preset": sizes.preset,
        "model.remat": "minimal",
        "model.head_chunk": 16384,
        "tokenizer.source": str(scratch / "tokenizer"),
        "data.train": str(scratch / "rows.jsonl"),
        "data.max_length": sizes.tokens // 2,
        "objective.name": objective,
        "train.batch_size": len(rows),
        "train.microbatch_tokens": sizes.tokens,
        "train.steps": sizes.steps,
        "train.shapes": 1,
        "log.every": sizes.steps // 2,
        "log.display": "none",
        "checkpoint.last": False,
    }
    job = prepare(load_config(overrides=settings), jax.local_devices()[:1])
    assert sizes is TOY or job.program.context.attention.kernel == "triton"
    line = train(job)[-1]
    return {"seconds": line["step_seconds"], "mfu": line["mfu"], "tflops": line["tflops_per_second"]}


def decode(sizes: Sizes, scratch: Path) -> Figures:
    """By batch size, the bytes a second that decoding has to read: the weights, and the cache at its mean length."""
    import jax

    from meshlm.chips import find_chip
    from meshlm.inputs.tokenizer.tokenizer import Tokenizer
    from meshlm.serving.engine.engine import Engine
    from meshlm.serving.engine.request import Sampling

    source, device, count = open_preset(sizes.preset), jax.local_devices()[0], sizes.decoded
    config = load_config(
        overrides={"serve.max_length": 2 * count, "serve.max_sequences": 16, "serve.step_tokens": 16 * count}
    )
    engine, arch = Engine(EngineConfig.of(config), source, Tokenizer.load(scratch / "tokenizer"), [device]), source.arch
    width = 4 if sizes is TOY else 2
    weights = width * sum(np.prod(spec.shape) for spec in source.specs.values())
    cache = width * 1.5 * count * arch.num_layers * 2 * arch.num_kv_heads * arch.head_dim
    figures = {"limit": chip.bandwidth} if (chip := find_chip(device.device_kind)) else {}
    for seed, batch in enumerate((1, 1, 16, 16)):  # the first of each compiles
        for prompt in np.random.default_rng(seed).integers(engine.vocab_size, size=(batch, count)).tolist():
            engine.add(prompt, Sampling(count, temperature=0, ignore_eos=True))
        stamps = []
        while engine.busy:
            stamps += [time.perf_counter()] * bool(engine.step())
        rate = (len(stamps) - 1) / (stamps[-1] - stamps[0])
        figures |= {f"tokens {batch}": batch * rate, f"bytes {batch}": float(rate * (weights + batch * cache))}
    return figures


def report(part: str, ours: Figures, peer: Figures) -> None:
    if part == "attention":
        for name in ("causal", "packed"):
            others = {"cuDNN": ours.get(f"{name} cudnn"), "PyTorch's SDPA": peer.get(name)}
            ratios = [f"{each / ours[name]:.2f}× {who}" for who, each in others.items() if each]
            print(f"Attention, forward and backward, {name}: {ours[name] * 1e3:.2f} ms; speed {', '.join(ratios)}")
    elif part == "decode":
        for batch in (1, 16):
            read, limit = ours[f"bytes {batch}"], ours.get("limit")
            share = f"{read / limit:.0%} of the memory's bandwidth" if limit else "this device's bandwidth is not known"
            print(f"Decode at batch {batch}: {ours[f'tokens {batch}']:,.0f} tokens/s, {read / 1e9:,.0f} GB/s; {share}")
    else:
        print(f"A {part} step: {ours['seconds']:.3f} s, {ours['tflops']:.1f} TFLOP/s, {ours['mfu']:.0%} MFU")
        if peer:
            mfu = ours["mfu"] * ours["seconds"] / peer["seconds"]
            speed = f"meshlm is {peer['seconds'] / ours['seconds']:.2f}× as fast"
            print(f"  transformers: {peer['seconds']:.3f} s, {mfu:.0%} MFU by the same count of FLOPs; {speed}")


def side(part: str, peer: bool, sizes: Sizes, scratch: Path) -> Figures:
    if peer:
        from . import gpu_peer

        return gpu_peer.attention(sizes) if part == "attention" else gpu_peer.training(part, sizes)
    import jax

    if sizes is not TOY and jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU. Install the gpu extra, or try the script with --toy.")
    print(f"On {jax.local_devices()[0].device_kind} with JAX {jax.__version__}")
    return {"attention": attention, "decode": decode}.get(part, functools.partial(training, part))(sizes, scratch)  # type: ignore[operator]


def main() -> None:
    parts = ["attention", "pretrain", "dpo", "decode"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--peer_python", default=sys.executable, help="where PyTorch's CUDA libraries clash with JAX's")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    sizes, deadline, failed = TOY if options.toy else Sizes(), time.monotonic() + LIMIT_SECONDS, False
    if options.side:
        return print(json.dumps(side(options.parts[0], options.side[0] == "peer", sizes, Path(options.side[1]))))

    def run(part: str, who: str) -> Figures:
        """No process may take the time that those after it need to start."""
        nonlocal failed
        began, later = time.monotonic(), 2 * len(options.parts[options.parts.index(part) + 1 :]) + (who != "peer") - 1
        command = [
            options.peer_python if who == "peer" else sys.executable,
            "-m",
            __spec__.name,
            "--parts",
            part,
            "--side",
            who,
            scratch,
            *["--toy"] * options.toy,
        ]
        # A peer that uses our packer must leave the GPU to PyTorch.
        environment = (
            {"JAX_PLATFORMS": "cpu"} if options.toy or who == "peer" else {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
        )
        try:
            output = subprocess.run(
                command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=True,
                timeout=max(deadline - began - RESERVED_SECONDS * max(later, 0), 0.01),
            ).stdout.splitlines()  # fmt: skip
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            cause = (
                "ran out of time"
                if isinstance(error, subprocess.TimeoutExpired)
                else f"failed:\n{error.stderr[-1500:]}"
            )
            print(f"{part}, {who}: {cause}")
            failed = True
            return {}
        for line in output[:-1]:
            print(f"{line} ({part}, {time.monotonic() - began:.0f} s)")
        return json.loads(output[-1])

    with tempfile.TemporaryDirectory() as scratch:
        toy.write_tokenizer(Path(scratch) / "tokenizer", open_preset(sizes.preset).arch.vocab_size)
        for part in options.parts:
            if ours := run(part, "meshlm"):
                report(part, ours, {} if part == "decode" else run(part, "peer"))
            sys.stdout.flush()
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
