"""The reasons for which a run stops before its last step: a signal, the time limit, or a callback's wish."""

import re
import time
from collections.abc import Sequence

from ... import hosts
from ...errors import UserError
from ..callback import Callback
from ..state import TrainState


class TimeLimit(Callback):
    def __init__(self, deadline: float):
        """`deadline` is a time by `time.monotonic`."""
        self._deadline = deadline

    def should_stop(self, state: TrainState) -> bool:
        return time.monotonic() >= self._deadline

    def __str__(self) -> str:
        return "train.time_limit"


class StopCheck:
    """Decides after each step whether the run stops, with the same result on all hosts, and remembers why."""

    def __init__(self, caught_signals: Sequence[int], callbacks: Sequence[Callback]):
        """`caught_signals` grows as this host catches Ctrl-C or SIGTERM.

        Asking `callbacks` takes a round trip between the hosts, so give only those that may stop the run.
        """
        self._caught_signals = caught_signals
        self._callbacks = callbacks
        self.signal_number: int | None = None
        self.callback_name: str | None = None

    def __call__(self, state: TrainState) -> bool:
        self.signal_number = hosts.agreed_signal(self._caught_signals)
        if self.signal_number is None and self._callbacks:
            here = [str(callback) for callback in self._callbacks if callback.should_stop(state)]
            self.callback_name = next((name for names in hosts.gather(here) for name in names), None)
        return self.signal_number is not None or self.callback_name is not None


def deadline_after(time_limit: str) -> float | None:
    """Returns the time, by `time.monotonic`, at which a `train.time_limit` such as "2h30m" ends if it begins now."""
    if not time_limit:
        return None
    seconds_in = {"d": 86400, "h": 3600, "m(?:in)?": 60, "s": 1}
    pattern = "".join(rf"(?:(\d+(?:\.\d+)?)\s*{unit}\s*)?" for unit in seconds_in)
    match = re.fullmatch(pattern, time_limit.strip().lower())
    if not match or not any(match.groups()):
        raise UserError(
            f"train.time_limit is {time_limit!r}; write days, hours, minutes and seconds, such as 2h30m or 45s."
        )
    seconds = sum(float(count or 0) * unit for count, unit in zip(match.groups(), seconds_in.values(), strict=True))
    return time.monotonic() + seconds
