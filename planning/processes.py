"""Runs the real scripts as child processes, which stand in for a slice's hosts and talk over loopback."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError

SCRIPTS = Path(__file__).parent.parent
SILENCE_SECONDS = 1800  # processes that print nothing for this long are taken to hang
_POLL_SECONDS = 0.1
_SHOWN_LINES = 12


class Processes:
    """The hosts of one launch. Each prints to a log file of its own."""

    def __init__(self, children: list[subprocess.Popen], logs: list[Path]):
        self._children = children
        self._logs = logs

    def output(self, index: int = 0) -> str:
        """Returns all that one host has printed so far."""
        return self._logs[index].read_text(encoding="utf-8", errors="replace")

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the whole lines of metrics that the first host has printed."""
        lines = self.output().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith(('{"step":', '{"eval_step":'))]

    def wait_for(self, condition: Callable[[], object]) -> None:
        """Waits until the condition holds. It is an error if a process ends before that."""
        for codes in self._poll():
            if condition():
                return
            if any(code is not None for code in codes):
                raise self._failure(codes, expected=None)

    def wait_for_exit(self, expected: int = 0) -> None:
        """Waits until all processes have ended. It is an error if one has another exit code than `expected`."""
        for codes in self._poll():
            if any(code not in (None, expected) for code in codes):
                raise self._failure(codes, expected)
            if None not in codes:
                return

    def terminate_one(self) -> None:
        """Sends SIGTERM to the last host only, as a preemption may."""
        self._children[-1].terminate()

    def _poll(self) -> Iterator[list[int | None]]:
        """Yields the exit codes again and again, with None for a process that is still running."""
        last_size = -1
        last_output_time = time.monotonic()
        while time.monotonic() - last_output_time < SILENCE_SECONDS:
            yield [child.poll() for child in self._children]
            time.sleep(_POLL_SECONDS)
            size = sum(log.stat().st_size for log in self._logs)
            if size != last_size:
                last_size = size
                last_output_time = time.monotonic()
        raise UserError(
            f"Nothing was printed for {SILENCE_SECONDS // 60} minutes after this:\n{_last_lines(self.output())}"
        )

    def _failure(self, codes: list[int | None], expected: int | None) -> UserError:
        """Returns an error with the output that shows the cause: a traceback, or else the first failed host's."""
        outputs = [self.output(index) for index in range(len(codes))]
        crashed = [index for index, output in enumerate(outputs) if "Traceback (most recent call last)" in output]
        failed = [index for index, code in enumerate(codes) if code not in (None, expected)]
        index = (crashed or failed)[0]
        _, found, message = f"\n{outputs[index]}".rpartition("\nError: ")
        if found and not crashed:
            return UserError(message.strip())
        ending = "an exception" if crashed else f"exit code {codes[index]}"
        return UserError(f"Process {index} ended with {ending}:\n{_last_lines(outputs[index])}")


@contextlib.contextmanager
def launch(
    script: str, arguments: Sequence[Sequence[str]], environment: Mapping[str, str], folder: Path
) -> Iterator[Processes]:
    """Starts `script` once for each list of arguments, and kills what is left of them when the block ends."""
    children = []
    logs = [folder / f"{Path(script).stem}_{index}.log" for index in range(len(arguments))]
    try:
        for flags, log in zip(arguments, logs, strict=True):
            with log.open("wb") as file:
                child = subprocess.Popen(
                    [sys.executable, str(SCRIPTS / script), *flags],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,  # Ctrl-C is for the rehearsal, and must not make its hosts save
                )
            children.append(child)
        yield Processes(children, logs)
    finally:
        for child in children:
            child.kill()
            child.wait()


def cluster_flags(hosts: int) -> list[list[str]]:
    """Returns train.py's flags for each host of a job on this machine."""
    if hosts == 1:
        return [["--process_count=1"]]  # or it would look for a cluster in the environment
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    return [[coordinator, f"--process_count={hosts}", f"--process_id={index}"] for index in range(hosts)]


def _last_lines(output: str) -> str:
    return "\n".join(line[:300] for line in output.strip().splitlines()[-_SHOWN_LINES:])
