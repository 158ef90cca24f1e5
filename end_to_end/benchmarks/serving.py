"""Serving against transformers and llama.cpp, one process after another, in float32 on the CPU. Use an idle machine.

python -m end_to_end.benchmarks.serving [--parts decode job start] [--llama_cpp=PATH/llama-batched-bench]

decode  Tokens per second after the prefill, greedy and ignoring EOS, and the time to a warm model's first token.
        llama.cpp gets the best of several settings at each batch size, and keeps its 16-bit KV cache. It needs the
        Python package gguf.
job     Requests of mixed lengths: our whole `serve.py batch` process, with its programs in the compilation cache,
        against the time that transformers spends in `generate` alone.
start   A whole `serve.py batch` process that writes one token, with an empty and with a filled compilation cache.

A ratio is our speed over the peer's: above 1, we are faster.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from meshlm.weights.hub import locate
from meshlm.weights.json_files import read_json
from meshlm.weights.tokenizer_files import find_tokenizer
from meshlm.weights.weight_files import fetch_weights

from .measure import measure
from .serving_peers import RESULT, random_prompt

LLAMA_CPP_SETTINGS = (["--flash-attn", "on"], ["--flash-attn", "off"])


class Benchmark:
    """Each public method measures one of the `--parts`, and prints its rows of the table."""

    def __init__(self, options: argparse.Namespace, scratch: Path):
        self.options = options
        self.scratch = scratch
        repository = locate(options.model, "--model")
        repository.fetch(["generation_config.json"])
        find_tokenizer(repository)
        fetch_weights(repository)
        self.model = str(repository.folder.resolve())  # so that no contender waits for the hub
        self.vocabulary = read_json(repository.folder / "config.json")["vocab_size"]

    def decode(self) -> None:
        options = self.options
        sizes = {"batches": options.batches, "prompt": options.prompt, "output": options.output}
        meshlm = self._call("meshlm_decode", **sizes, vocabulary=self.vocabulary)
        transformers = self._call("transformers_decode", **sizes, vocabulary=self.vocabulary)
        llama_cpp = self._llama_cpp() if options.llama_cpp else {}
        for batch, speed, peer in zip(options.batches, meshlm["speeds"], transformers["speeds"], strict=True):
            print_row(
                f"Decode at batch {batch}, tokens/s", meshlm=speed, transformers=peer, llama_cpp=llama_cpp.get(batch)
            )
        print_row(
            f"First token after {options.prompt}, ms",
            meshlm=1000 * meshlm["first_token"],
            transformers=1000 * transformers["first_token"],
            is_time=True,
        )

    def job(self) -> None:
        rng = random.Random(0)
        shortest, longest = self.options.lengths
        sizes = [(rng.randint(shortest, longest), rng.randint(shortest, longest)) for _ in range(self.options.requests)]
        file = self._write_requests(sizes)
        cache = self.scratch / "cache"
        if not cache.exists():
            self._call("compile_all")
        cached = set(cache.glob("*"))
        seconds = self._time_batch_job(file, cache)
        if set(cache.glob("*")) != cached:  # the job compiled something, so it is timed again
            seconds = self._time_batch_job(file, cache)
        tokens = sum(length for _, length in sizes)
        peer_seconds = self._call("transformers_job", file=str(file), batch_size=32)
        print_row(
            f"{len(sizes)} mixed requests, output tokens/s", meshlm=tokens / seconds, transformers=tokens / peer_seconds
        )

    def start(self) -> None:
        file = self._write_requests([(self.options.prompt, 1)])
        for state in ("cold", "cached"):
            print_row(
                f"Start to first token and exit, {state}, s",
                meshlm=self._time_batch_job(file, self.scratch / "start-cache"),
            )

    def _write_requests(self, sizes: list[tuple[int, int]]) -> Path:
        """Writes a request for each pair of a prompt's length and an output's length."""
        rng = random.Random(1)
        file = self.scratch / "requests.jsonl"
        with file.open("w") as output:
            for prompt, length in sizes:
                request = {"prompt": random_prompt(rng, prompt, self.vocabulary), "max_tokens": length}
                print(json.dumps(request | {"temperature": 0, "ignore_eos": True}), file=output)
        return file

    def _time_batch_job(self, requests: Path, cache: Path) -> float:
        """Returns the seconds of a whole `serve.py batch` process with this compilation cache."""
        output = self.scratch / "answers.jsonl"
        output.unlink(missing_ok=True)
        flags = [f"--model={self.model}", f"--input={requests}", f"--output={output}", "--config.model.dtype=float32"]
        command = [sys.executable, "serve.py", "batch", *flags]
        seconds = measure(command, JAX_PLATFORMS="cpu", JAX_COMPILATION_CACHE_DIR=str(cache)).seconds
        for asked, answer in zip(requests.read_bytes().splitlines(), output.read_bytes().splitlines(), strict=True):
            if len(json.loads(answer).get("token_ids", [])) != json.loads(asked)["max_tokens"]:
                raise SystemExit(f"A request was not answered in full: {answer[:300]!r}")
        return seconds

    def _call(self, function: str, **arguments: Any) -> Any:
        """Runs a function of serving_peers.py in a process of its own, and returns its result."""
        peers = [sys.executable, "-m", "end_to_end.benchmarks.serving_peers"]
        command = [*peers, function, self.model, json.dumps(arguments)]
        output = measure(command, JAX_PLATFORMS="cpu", JAX_COMPILATION_CACHE_DIR=str(self.scratch / "cache")).output
        return json.loads(output.rpartition(RESULT)[2].partition("\n")[0])

    def _llama_cpp(self) -> dict[int, float]:
        """Returns llama.cpp's best decoding speed at each batch size."""
        options = self.options
        file = str(self.scratch / "model.gguf")
        self._call("write_gguf", file=file)
        context = max(options.batches) * (options.prompt + options.output)
        sizes = {"-npp": options.prompt, "-ntg": options.output, "-npl": ",".join(map(str, options.batches))}
        flags = {"-m": file, "-c": context, "-t": options.threads, "-tb": options.threads, "-ngl": 0, **sizes}
        command = [options.llama_cpp, *(str(word) for pair in flags.items() for word in pair)]
        best = dict.fromkeys(options.batches, 0.0)
        for settings in LLAMA_CPP_SETTINGS:
            for line in measure([*command, *settings, "--output-format", "jsonl"]).output.splitlines():
                if '"speed_tg"' in line:
                    result = json.loads(line[line.index("{") :])
                    best[result["pl"]] = max(best[result["pl"]], result["speed_tg"])
        if not all(best.values()):
            raise SystemExit(f"{' '.join(command)} left out a batch size: {best}")
        return best


def print_row(
    name: str,
    *,
    meshlm: float,
    transformers: float | None = None,
    llama_cpp: float | None = None,
    is_time: bool = False,
) -> None:
    """Prints a row of the table, with each peer's figure and how many times faster meshlm is."""
    cells = [name, f"{meshlm:.1f}"]
    for peer in (transformers, llama_cpp):
        if peer:
            speedup = peer / meshlm if is_time else meshlm / peer
            cells += [f"{peer:.1f}", f"{speedup:.2f}×"]
        else:
            cells += ["", ""]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=["decode", "job", "start"], default=["decode", "job", "start"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 32], help="decode: the batch sizes")
    parser.add_argument("--prompt", type=int, default=64, help="decode, start: tokens in")
    parser.add_argument("--output", type=int, default=64, help="decode: tokens out")
    parser.add_argument("--requests", type=int, default=64, help="job: how many")
    parser.add_argument("--lengths", nargs=2, type=int, default=[16, 256], help="job: fewest and most tokens in or out")
    parser.add_argument("--llama_cpp", default=shutil.which("llama-batched-bench"), help="that program; '' for none")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="of llama.cpp")
    options = parser.parse_args()

    if "decode" in options.parts and not options.llama_cpp:
        print("llama.cpp is left out: put llama-batched-bench on PATH, or give --llama_cpp.\n")
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(options, Path(scratch))
        print("| Measure | meshlm | transformers | Ratio | llama.cpp | Ratio |\n|---|---|---|---|---|---|", flush=True)
        for part in options.parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
