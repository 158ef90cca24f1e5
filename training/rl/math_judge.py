"""Asks math-verify whether two LaTeX expressions are equal, in a process of its own that runs this file.

A model can write a tower of powers that SymPy would work on for ever. math-verify's own time-outs are signal handlers,
which work on the main thread only, and do not run during one long operation on integers. Here the kernel ends the
process instead. It counts CPU time, so a busy machine gives the same rewards as an idle one.

The file imports nothing of meshlm's, so that the process starts without JAX.
"""

import atexit
import contextlib
import json
import logging
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

CPU_SECONDS = 5.0  # for one comparison
MEMORY_BYTES = 2**30
_TOLERANCE = 1e-4  # relative; it only narrows math-verify's own, which is six decimal places

log = logging.getLogger(__name__)


class MathJudge:
    """Compares LaTeX expressions by value. Any thread may call it.

    Its process starts at the first comparison, and again after one that ran out of time.
    """

    def __init__(self, cpu_seconds: float = CPU_SECONDS):
        self._cpu_seconds = cpu_seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self.close)

    def equal(self, expected: str, given: str) -> bool:
        """Returns whether `given` has the value of `expected`, and False if that cannot be worked out in time."""
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                reply = self._ask([expected, given, self._cpu_seconds])
            except BaseException:  # such as Ctrl-C, after which the next question would get this one's reply
                self.close()
                raise
            if not reply:  # the process was ended for taking too long
                self.close()
                log.warning("The answer %.80r is too costly to compare with %.80r, and is wrong.", given, expected)
            return reply == "true"

    def close(self) -> None:
        """Ends the process."""
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> None:
        self.close()
        # -P keeps this folder's modules from hiding libraries. A new session keeps a terminal's Ctrl-C from the child.
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert self._process.stdout is not None
        if self._process.stdout.readline() != "ready\n":
            raise RuntimeError("math-verify did not start. Install it with pip install math-verify")

    def _ask(self, question: list[Any]) -> str:
        assert self._process and self._process.stdin and self._process.stdout
        print(json.dumps(question), file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip()


def _load_comparison() -> Callable[[str, str], bool]:
    """Imports math-verify, and returns the function that compares an expected answer with a given one."""
    import math_verify
    import sympy
    from latex2sympy2_extended import NormalizationConfig

    # Only the LaTeX parser is used, because math-verify's parser of plain expressions hands its text to eval.
    # Units are not removed, because math-verify would take the t of 2t for a unit.
    normalization = NormalizationConfig(basic_latex=True, malformed_operators=True, nits=True, units=False, boxed="all")
    latex = [math_verify.LatexExtractionConfig(boxed_match_priority=0, normalization_config=normalization)]

    def parse(text: str) -> list[Any]:
        return math_verify.parse(rf"\boxed{{{text}}}", latex, extraction_mode="first_match", parsing_timeout=0)

    def is_number(value: Any) -> bool:
        is_percentage = isinstance(value, sympy.Expr) and value.has(sympy.UnevaluatedExpr)
        return isinstance(value, sympy.Expr) and not is_percentage and bool(value.is_number and value.is_finite)

    def equal(expected: str, given: str) -> bool:
        gold, answer = parse(expected), parse(given)
        if not math_verify.verify(gold, answer, timeout_seconds=0):
            return False
        if not (is_number(gold[0]) and is_number(answer[0])) or gold[0] == answer[0]:
            return True
        # To math-verify all tiny numbers are equal, such as 2^{-98} and 2^{-99}.
        gap = abs((gold[0] - answer[0]).evalf())
        return bool(gap <= _TOLERANCE * abs(gold[0].evalf()) or gold[0].equals(answer[0]))

    return equal


def _serve() -> None:
    """Runs in the child process. It answers each line of JSON on its input with true or false."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a job that is told to stop still finishes its step
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # so that the timer below ends the process
    logging.disable()  # math-verify warns that its own time-outs are off
    equal = _load_comparison()
    with contextlib.suppress(ValueError):  # there is a lower limit already, or this is macOS, which has none
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        expected, given, cpu_seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            verdict = equal(expected, given)
        except Exception:  # SymPy raises all kinds on expressions that have no value
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    _serve()
