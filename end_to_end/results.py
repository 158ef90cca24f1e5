"""Runs a smoke test's checks, each with a deadline, and shows their outcomes in a table."""

import json
import queue
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_REPORT_PREFIX = "meshlm-check:"  # tells a worker's reports from whatever its libraries print


class Result(NamedTuple):
    name: str
    outcome: str  # ok, FAILED or TIMED OUT
    seconds: float = 0.0
    detail: str = ""
    optional: bool = False  # its failure is reported, and does not end the test

    @property
    def passed(self) -> bool:
        return self.outcome == "ok"


class Check(NamedTuple):
    name: str
    run: Callable[[], tuple[bool, str]]  # returns whether it passed, and a figure to show
    optional: bool = False


def table(results: Sequence[Result]) -> str:
    """Returns the results as lines of aligned columns."""
    rows = [("Check", "Result", "Seconds", "")]
    for result in results:
        outcome = f"{result.outcome} (optional)" if result.optional and not result.passed else result.outcome
        rows.append((result.name, outcome, f"{result.seconds:.1f}", result.detail))
    names, outcomes = (max(len(row[column]) for row in rows) for column in range(2))
    lines = (f"{name:{names}}  {outcome:{outcomes}}  {seconds:>7}  {detail}" for name, outcome, seconds, detail in rows)
    return "\n".join(line.rstrip() for line in lines)


def work(checks: Sequence[Check], first: int) -> None:
    """Runs the checks from number `first` on, and reports to `supervise` on the standard output."""

    def report(**message: object) -> None:
        print(f"\n{_REPORT_PREFIX}{json.dumps(message)}", flush=True)

    report(checks=[(check.name, check.optional) for check in checks])
    for check in checks[first:]:
        try:
            passed, detail = check.run()
        except Exception as error:  # compilers and drivers raise all kinds
            traceback.print_exc()
            passed, detail = False, f"{type(error).__name__}: {error}".splitlines()[0][:200]
        report(passed=passed, detail=detail)
        if not passed:
            return


def supervise(command: Sequence[str], seconds: float, environment: Mapping[str, str] | None = None) -> list[Result]:
    """Runs all checks of a worker, each within `seconds`. `command --first=N` must call `work`.

    A kernel that hangs cannot be interrupted from within, and one that faults leaves the GPU unusable to its process.
    So after any failure the worker is ended, and a new one goes on with the next check.
    """
    results: list[Result] = []
    checks = None
    while checks is None or len(results) < len(checks):
        with _Worker([*command, f"--first={len(results)}"], environment) as worker:
            hello = worker.next_report(seconds)
            if "checks" not in hello:
                return [*results, Result("start", hello["outcome"], seconds=hello["seconds"], detail=hello["detail"])]
            checks = hello["checks"]
            for name, optional in checks[len(results) :]:
                report = worker.next_report(seconds)
                results.append(Result(name, report["outcome"], report["seconds"], report["detail"], optional))
                print(f"  {report['outcome']}: {name}", flush=True)
                if not results[-1].passed:
                    break
    return results


class _Worker(subprocess.Popen[str]):
    def __init__(self, command: Sequence[str], environment: Mapping[str, str] | None):
        super().__init__(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, errors="replace")
        self._reports: queue.Queue[dict | None] = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.wait()

    def next_report(self, seconds: float) -> dict:
        """Returns the worker's next report with an `outcome` and its `seconds`, or else the reason why none came."""
        start = time.monotonic()
        try:
            report = self._reports.get(timeout=seconds)
        except queue.Empty:
            return {"outcome": "TIMED OUT", "seconds": seconds, "detail": ""}
        report = report or {"detail": f"the process ended with status {self.wait()}"}
        return report | {"outcome": "ok" if report.get("passed") else "FAILED", "seconds": time.monotonic() - start}

    def _read(self) -> None:
        assert self.stdout
        with self.stdout:
            for line in self.stdout:
                if line.startswith(_REPORT_PREFIX):
                    self._reports.put(json.loads(line.removeprefix(_REPORT_PREFIX)))
                elif line.strip():
                    print(line, end="", flush=True)
        self._reports.put(None)
