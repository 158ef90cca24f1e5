"""What the smoke tests share: import → train → SIGKILL → resume on another mesh → export → serve.

Every stage is one of the real scripts in a process of its own. A TPU has one owner at a time, so this process never
starts a JAX back end, and the stages never overlap.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from meshlm.inputs.tokenizer import Tokenizer
from meshlm.weights.checkpoints import saved_steps

from . import toy

ROOT = Path(__file__).resolve().parents[1]
STEPS, SAVE_EVERY = 32, 6
# Of a loss on another mesh, where sums are taken in another order. Accelerators multiply in bfloat16 or TF32.
CPU_TOLERANCE, ACCELERATOR_TOLERANCE = 1e-4, 5e-2
PROBE = (
    "import jax, meshlm.runtime; meshlm.runtime.pass_over_absent_tpus();"
    " print('devices:', jax.default_backend(), jax.device_count(), jax.process_count())"
)
# Makes one host of a slice, which has four chips, a TPU of its own.
ONE_HOST = {
    "TPU_PROCESS_BOUNDS": "1,1,1",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1",
    "TPU_PROCESS_ADDRESSES": "localhost:8476",
    "TPU_PROCESS_PORT": "8476",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "CLOUD_TPU_TASK_ID": "0",
}
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Case:
    """Each mesh gives two devices to one axis, and the rest to fsdp."""

    objective: str
    first_axis: str  # of the unbroken run and the killed one
    resumed_axis: str
    experts: int = 0
    http: bool = False
    triton: bool = False  # check the GPU's kernels first, and that the scripts then use them


class Devices(NamedTuple):
    platform: str
    chips: int
    hosts: int


def check(passed: bool, claim: str) -> None:
    """Not `assert`, which python -O takes out."""
    if not passed:
        raise SystemExit(f"FAILED: {claim}")
    print(f"  ok: {claim}", flush=True)


class Scripts:
    """Runs the project's scripts, each with a log in `folder`."""

    def __init__(self, folder: Path, cpu_devices: int | None, timeout: float):
        self.folder, self.timeout = folder, timeout
        self.environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        if cpu_devices:
            self.environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(cpu_devices)}
            self.devices = Devices("cpu", cpu_devices, 1)
            return
        self.devices = self._probe()
        if self.devices.platform == "cpu":  # or pretraining would choose its own number
            self.environment |= {"JAX_NUM_CPU_DEVICES": str(self.devices.chips)}
        if self.devices.hosts > 1:  # killing, exporting and serving need the run folder on one disk
            print(f"This slice has {self.devices.hosts} hosts. Each tests its own chips.", flush=True)
            self.environment |= ONE_HOST
            self.devices = self._probe()
            check(self.devices.hosts == 1, "this host runs apart from the others")

    def _probe(self) -> Devices:
        platform, chips, hosts = self.run("devices", "-c", PROBE).rpartition("devices:")[2].split()[:3]
        return Devices(platform, int(chips), int(hosts))

    def log(self, stage: str) -> str:
        return (self.folder / f"{stage}.log").read_text(errors="replace")

    @contextlib.contextmanager
    def start(self, stage: str, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        """The process does not outlive the block. If the block fails, the end of the log is shown."""
        print(stage, flush=True)
        command = [sys.executable, *arguments]
        with (
            (self.folder / f"{stage}.log").open("w") as log,
            subprocess.Popen(command, cwd=ROOT, env=self.environment, stdout=log, stderr=log) as process,
        ):
            try:
                yield process
            except (SystemExit, OSError, subprocess.TimeoutExpired) as error:
                raise SystemExit(f"{self.log(stage)[-4000:]}\nIn the stage {stage}: {error}") from None
            finally:
                process.kill()

    def run(self, stage: str, *arguments: str) -> str:
        with self.start(stage, *arguments) as process:
            if status := process.wait(self.timeout):
                raise SystemExit(f"FAILED: it exited with {status}.")
        return self.log(stage)

    def watch(self, process: subprocess.Popen[bytes], awaited: str) -> Iterator[None]:
        """A loop for its caller to break out of, while the process lives."""
        deadline = time.monotonic() + self.timeout
        while process.poll() is None and time.monotonic() < deadline:
            yield
            time.sleep(0.01)
        ended = "the time ran out" if process.returncode is None else f"it exited with {process.returncode}"
        raise SystemExit(f"FAILED: {ended} before {awaited}.")


def read_lines(file: Path) -> list[Row]:
    """Whole lines only, since the file may be in the middle of a write."""
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]]


def train(scripts: Scripts, case: Case, flags: list[str]) -> Path:
    """Trains once without a break and once with one, compares them, and returns the second run's folder."""

    def command(run: Path, axis: str, *more: str) -> list[str]:
        size = 1 if scripts.devices.chips % 2 else 2
        return ["train.py", f"--config.run_dir={run}", f"--config.mesh.{axis}={size}", *flags, *more]

    if scripts.devices.chips % 2:
        print(f"With {scripts.devices.chips} device(s) the mesh cannot change, and has only fsdp.", flush=True)
    unbroken, run = scripts.folder / "unbroken", scripts.folder / "run"
    unsaved = ("--config.checkpoint.every=0", "--config.checkpoint.last=false")
    scripts.run("unbroken", *command(unbroken, case.first_axis, *unsaved))
    expected = [line["loss"] for line in read_lines(unbroken / "metrics.jsonl")]
    first, last = expected[0], statistics.mean(expected[-4:])
    check(last < first / 2, f"the loss falls by more than half, from {first:.4f} to {last:.4f}")
    tolerance = CPU_TOLERANCE if scripts.devices.platform == "cpu" else ACCELERATOR_TOLERANCE
    if case.objective == "dpo":
        check(abs(first - math.log(2)) <= tolerance, "DPO starts at ln 2")

    with scripts.start("killed", *command(run, case.first_axis)) as process:
        for _ in scripts.watch(process, "a step after a checkpoint"):
            if (saved := saved_steps(run)) and len(read_lines(run / "metrics.jsonl")) > saved[-1]:
                break
        process.kill()
        check(process.wait() == -signal.SIGKILL and saved_steps(run)[-1] < STEPS, "SIGKILL ends the run on its way")
    step = saved_steps(run)[-1]
    output = scripts.run("resumed", *command(run, case.resumed_axis, "--config.checkpoint.every=0"))
    check(f"Resuming from step {step} " in output, f"it resumes from step {step}")
    lines = read_lines(run / "metrics.jsonl")
    check([line["step"] for line in lines] == list(range(1, STEPS + 1)), "each step is logged once")
    gaps = [abs(line["loss"] - loss) for line, loss in zip(lines, expected, strict=True)]
    claim = f"the losses are the unbroken run's: they differ by {max(gaps):.1e}, and may by {tolerance:.0e}"
    check(all(gap <= tolerance for gap in gaps), claim)
    return run


def lessons(objective: str, tokenizer: Tokenizer) -> list[tuple[Row, str]]:
    """Requests, and how the answer to each begins in a model that has learned the data."""
    result: list[tuple[Row, str]] = []
    for question, answer in toy.FACTS.items():
        messages = [{"role": "user", "content": question}]
        if objective == "sft":
            result.append(({"messages": messages}, answer))
        elif objective == "pretrain":
            result.append(({"prompt": f"{question}\n"}, answer))
        else:  # the answers of a pair differ only in the colour, so DPO teaches nothing else
            opening, _, colour = answer.removesuffix(".").rpartition(" ")
            text = tokenizer.render(messages, add_generation_prompt=True) + opening
            result.append(({"prompt": tokenizer.encode(text, add_special_tokens=False)}, f" {colour}"))
    return [(request | {"temperature": 0, "max_tokens": 8}, answer) for request, answer in result]


def serve(scripts: Scripts, case: Case, run: Path, export: Path) -> None:
    requests, answers = zip(*lessons(case.objective, Tokenizer.load(export)), strict=True)
    file = scripts.folder / "requests.jsonl"
    file.write_text("".join(json.dumps(request) + "\n" for request in requests))
    # Small limits leave the engine few shapes to compile.
    limits = ("--config.serve.max_length=128", "--config.serve.max_sequences=4", "--config.serve.step_tokens=16")

    def batch(model: Path) -> list[Row]:
        output = scripts.folder / f"answers_{model.name}.jsonl"
        files = (f"--model={model}", f"--input={file}", f"--output={output}")
        scripts.run(f"serve_{model.name}", "serve.py", "batch", *files, *limits)
        lines = read_lines(output)
        errors = [line["error"] for line in lines if "error" in line]
        check(len(lines) == len(requests) and not errors, f"every request is answered {errors or ''}".strip())
        return lines

    ours, exported = batch(run), batch(export)
    texts = [line["text"] for line in exported]
    same = [line["token_ids"] for line in ours] == [line["token_ids"] for line in exported]
    check(same, "the export and the run folder generate the same tokens")
    check(all(map(str.startswith, texts, answers)), f"the learned answers come out: {texts}")
    if not case.http:
        return

    with scripts.start("http", "serve.py", "http", f"--model={export}", "--port=0", "--name=smoke", *limits) as server:
        for _ in scripts.watch(server, "the server was up"):
            address, whole, _rest = scripts.log("http").partition("Serving on ")[2].partition("\n")
            if whole:
                break
        served = [complete(address.removesuffix("/v1"), request, scripts.timeout) for request in requests]
        check(served == texts, "HTTP gives the same answers")
        server.terminate()
        check(server.wait(scripts.timeout) == 0, "the server ends well on SIGTERM")


def complete(address: str, body: Row, timeout: float) -> str:
    url = f"{address}/v1/{'chat/' if 'messages' in body else ''}completions"
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('MESHLM_API_KEY', '')}"}
    request = urllib.request.Request(url, json.dumps(body | {"model": "smoke"}).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy cannot reach our loopback
    with direct.open(request, timeout=timeout) as response:
        choice = json.load(response)["choices"][0]
    return choice["message"]["content"] if "messages" in body else choice["text"]


def smoke(case: Case, folder: Path, options: argparse.Namespace, overrides: list[str]) -> None:
    scripts = Scripts(folder, options.cpu_devices, options.timeout)
    platform, chips, _ = scripts.devices
    print(f"{case.objective} on {chips} {platform} device(s), in {folder}", flush=True)
    if case.triton:
        check(platform == "gpu" or bool(options.cpu_devices), "there is a GPU, or --cpu_devices to try the script")
        print(scripts.run("kernels", "-m", "end_to_end.gpu_checks"), flush=True)
    if options.model:  # the scripts run in ROOT, where a relative path would mean something else
        model = Path(options.model).resolve() if Path(options.model).exists() else options.model
    else:
        model = toy.write_model(folder / "toy", case.experts, tpu=platform != "cpu")
    imported, export = folder / "imported", folder / "export"
    scripts.run("import", "convert.py", f"--model={model}", "--to=orbax", f"--output={imported}")
    settings = {
        "model.source": imported,
        "objective.name": case.objective,
        "data.train": toy.write_data(folder / "data.jsonl", case.objective, count=256),
        "data.max_length": 128 if options.model else 32,
        "optimizer.learning_rate": 5e-5 if options.model else 8e-3 if platform == "cpu" else 1e-3,
        "optimizer.schedule": "linear",
        "train.steps": STEPS,
        "train.batch_size": 8,
        "train.shapes": 1,
        "checkpoint.every": SAVE_EVERY,
    }
    run = train(scripts, case, [*(f"--config.{key}={value}" for key, value in settings.items()), *overrides])
    scripts.run("export", "convert.py", f"--model={run}", "--to=hf", f"--output={export}")
    serve(scripts, case, run, export)
    if case.triton and platform == "gpu":
        check(all("triton attention" in scripts.log(stage) for stage in ("resumed", "serve_run")), "Triton was used")


def main(case: Case, description: str | None) -> None:
    epilog = "Flags of the form --config.KEY=VALUE are handed to train.py."
    parser = argparse.ArgumentParser(description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--cpu_devices", type=int, help="use so many virtual CPU devices, and not this machine's own")
    parser.add_argument("--model", help="a hub id or folder, in place of the toy model")
    parser.add_argument("--scratch", type=Path, help="where the files go; by default, the temporary folder")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for one stage")
    options, overrides = parser.parse_known_args()
    if unknown := [word for word in overrides if not word.startswith("--config.")]:
        parser.error(f"unexpected argument {unknown[0]!r}.")
    if options.cpu_devices is not None and options.cpu_devices < 1:
        parser.error("--cpu_devices must be 1 or more.")
    if options.scratch and not options.scratch.is_dir():
        parser.error(f"--scratch: {options.scratch} is not a folder.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # or a stage would be left holding the TPU

    folder, start = Path(tempfile.mkdtemp(prefix="meshlm-smoke-", dir=options.scratch)).resolve(), time.monotonic()
    try:
        smoke(case, folder, options, overrides)
    except SystemExit as failure:
        raise SystemExit(f"{failure}\nThe logs and files are kept in {folder}.") from None
    shutil.rmtree(folder)
    print(f"Passed in {time.monotonic() - start:.0f} s.")
