"""Many processes as one job: starting them, agreeing among them, and ending them together.

Agreement goes through the coordinator's key-value store, so it needs no devices and no compilation.
"""

import contextlib
import dataclasses
import ipaddress
import itertools
import json
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.extend
import numpy as np
from jax._src import cloud_tpu_init, clusters, distributed, xla_bridge
from jax._src.lib import _jax
from jax.experimental import multihost_utils

from .errors import UserError

_PATIENCE_MS = 7 * 24 * 3600 * 1000  # a slow host is waited for; a dead one is found by its heartbeat
_FAREWELL_MS = 5000
_VERDICT = "meshlm/verdict"  # the exit code and why the job failed; empty once it has ended well
_UNWIND_SECONDS = 2  # after a signal that does not wait, the main thread has this long to release what it holds
_STOP_SIGNALS = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM"}
_deferring = threading.Event()  # set within `deferred_signals`
_signalled = threading.Event()  # set from the first signal that is deferred to the end of that block
_gathered: list[str] = []
_rounds = itertools.count()


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ends the job now, without a new checkpoint."""

    def __init__(self, number: int):
        how = "The run did not wait to save. The same command goes on from its latest checkpoint, if it has one."
        super().__init__(f"{stopped_by(number)} {how}")
        self.exit_code = 128 + number


@dataclasses.dataclass(frozen=True)
class Cluster:
    """This process's place in the job, as arguments of `jax.distributed.initialize`. JAX finds those that are None."""

    coordinator_address: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    local_device_ids: int | None = None
    coordinator_bind_address: str | None = None
    cluster_detection_method: str | None = "deactivate"


def find_cluster(coordinator: str | None, count: int | None, index: int | None) -> Cluster | None:
    """By train.py's flags, or else by the environment. None for a process that works alone."""
    if count == 1 and not index:
        return None
    if (coordinator, count, index) == (None, None, None):
        return _slurm(os.environ) or _tpu_pod(os.environ)
    if coordinator is None or count is None or index is None:
        raise UserError("Give all of --coordinator=HOST:PORT, --process_count and --process_id, or none of them.")
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdigit() or not 0 < int(port) < 2**16:
        raise UserError(f"--coordinator is {coordinator!r}; it must be HOST:PORT, where process 0 can be reached.")
    if not 0 <= index < count:
        raise UserError(f"--process_id is {index}; it must be 0 or more, and below --process_count={count}.")
    return Cluster(coordinator, count, index, coordinator_bind_address=coordinator if _is_loopback(host) else None)


@contextlib.contextmanager
def together(cluster: Cluster | None, heartbeat_seconds: int = 100) -> Iterator[None]:
    """Joins the job. An exception on one host ends all of them with its message, whatever they are waiting for.

    So do Ctrl-C and SIGTERM, except within `deferred_signals`.
    """
    if cluster is None:
        with _ending_on_signals(_exit_now):
            yield
        return
    with _ending_on_signals(_exit_now):  # this waits minutes for hosts that do not come
        jax.distributed.initialize(**dataclasses.asdict(cluster), heartbeat_timeout_seconds=heartbeat_seconds)
    if cluster.coordinator_bind_address:
        _keep_gloo_on(cluster.coordinator_bind_address.rpartition(":")[0].strip("[]"))
    watcher = threading.Thread(target=_await_verdict, daemon=True)
    watcher.start()

    def end_all(message: str, exit_code: int) -> NoReturn:
        _pronounce(f"{exit_code} {message}")
        watcher.join(2 * _FAREWELL_MS / 1000)
        _abort(message, exit_code)  # the coordinator is gone

    # JAX has just taken SIGTERM for its preemption service, which would hold it back until the first step has run.
    with _ending_on_signals(end_all):
        try:
            if not is_first():
                logging.getLogger("meshlm").setLevel(logging.ERROR)
            yield
            barrier()
        except Interrupted as interrupted:
            end_all(str(interrupted), interrupted.exit_code)
        except BaseException as error:
            if not isinstance(error, UserError | OSError):
                traceback.print_exc()
            end_all(f"Error: process {distributed.global_state.process_id}: {str(error) or type(error).__name__}", 1)
    _pronounce("")
    watcher.join()


def count() -> int:
    return distributed.global_state.num_processes if _client() else 1


def index() -> int:
    return jax.process_index() if count() > 1 else 0


def is_first() -> bool:
    """Whether this is the process that logs, and writes the run folder's small files."""
    return index() == 0


def barrier() -> None:
    """Like `gather`, every host must call it, in the same order and from the main thread."""
    if count() > 1:
        _client().wait_at_barrier(f"meshlm/barrier/{next(_rounds)}", _PATIENCE_MS)


def gather(value: Any) -> list[Any]:
    """Every process's `value`, which must survive JSON, in the order of their ids."""
    if count() == 1:
        return [value]
    number, own = next(_rounds), f"{distributed.global_state.process_id:06}"
    folder = f"meshlm/gather/{number}/"
    _client().key_value_set(folder + own, json.dumps(value))
    barrier()
    if _gathered:  # all have read the last one by now, and the coordinator would keep it for ever
        _client().key_value_delete(_gathered.pop())
    _gathered.append(folder + own)
    return [json.loads(text) for _, text in sorted(_client().key_value_dir_get(folder))]


def on_first(act: Callable[[], object]) -> None:
    """The first process acts once all have come here, and the others wait for it."""
    barrier()
    if is_first():
        act()
    barrier()


def check_same(values: Mapping[str, Any]) -> None:
    first, *others = gather(values)
    for index, other in enumerate(others, 1):
        if name := next((name for name in first | other if first.get(name) != other.get(name)), None):
            raise UserError(
                f"The hosts disagree on {name}: process 0 has {first.get(name)!r}, and process {index} has"
                f" {other.get(name)!r}. All need the same command, the same data and one shared run_dir."
            )


def fetch(array: jax.Array) -> np.ndarray:
    """The whole array on every host, also where other hosts hold parts of it."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Gives a list to which Ctrl-C and SIGTERM only add their numbers. A second Ctrl-C raises `Interrupted`."""
    caught: list[int] = []

    def note(number: int) -> None:
        if number == signal.SIGINT and number in caught:
            raise Interrupted(number)
        caught.append(number)
        _signalled.set()

    with _handling_signals(note):
        _deferring.set()
        try:
            yield caught
        finally:
            _deferring.clear()
            _signalled.clear()


def has_deferred_signal() -> bool:
    """Returns whether this host has caught a signal that `deferred_signals` is holding back."""
    return _signalled.is_set()


def agreed_signal(caught: Sequence[int]) -> int | None:
    """Returns the signal that any host has caught, the same on all of them, or None. Every host must call it.

    Ctrl-C wins over SIGTERM, after which a launcher would start the job again. This is called at every step, so unlike
    `gather` it sends nothing but one barrier and one read until there is a signal.
    """
    if count() == 1:
        return min(caught, default=None)
    folder = f"meshlm/signals/{next(_rounds)}/"
    if caught:
        _client().key_value_set(f"{folder}{distributed.global_state.process_id}", str(int(min(caught))))
    _client().wait_at_barrier("meshlm/signals", _PATIENCE_MS)  # one name, since the coordinator keeps each for ever
    return min((int(number) for _, number in _client().key_value_dir_get(folder)), default=None)


def stopped_by(number: int) -> str:
    """Returns the sentence that says which signal ended the job."""
    return f"Stopped by {_STOP_SIGNALS[signal.Signals(number)]}."


def leave_broken_pipes() -> None:
    """Moves the output off pipes that have no reader. In `train.py | tee log`, Ctrl-C ends `tee` before the save."""
    for descriptor in (2, 1):
        poller = select.poll()
        poller.register(descriptor, select.POLLOUT)
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0)):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(2 if descriptor == 1 else nowhere.fileno(), descriptor)


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Signals belong to the main thread, so in any other this does nothing."""
    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


@contextlib.contextmanager
def _ending_on_signals(end: Callable[[str, int], NoReturn]) -> Iterator[None]:
    """A signal that is not deferred raises `Interrupted`, and `end` is called if the process is still there after it.

    Python runs a handler only when the main thread comes back from a compilation, a collective or a wait for a save,
    and then once for any number of signals. A thread that reads the wakeup socket sees each signal as it comes.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()

    def interrupt(number: int) -> None:
        raise Interrupted(number)

    def watch() -> None:
        received: list[int] = []
        with reader:
            while byte := reader.recv(1):
                if (number := byte[0]) not in _STOP_SIGNALS:
                    continue
                received.append(number)
                if not _deferring.is_set() or received.count(signal.SIGINT) > 1:
                    leave_broken_pipes()
                    time.sleep(_UNWIND_SECONDS)
                    end(str(interrupted := Interrupted(number)), interrupted.exit_code)
                elif number == signal.SIGINT:
                    with contextlib.suppress(OSError):
                        os.write(2, b"\nFinishing the step and saving it. Press Ctrl-C again to stop without saving.\n")

    writer.setblocking(False)
    before = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=watch, daemon=True).start()
    try:
        with _handling_signals(interrupt):
            yield
    finally:
        signal.set_wakeup_fd(before)
        writer.close()


def _slurm(environment: Mapping[str, str]) -> Cluster | None:
    """Only srun sets the step's variables. A batch script that runs the command itself is one process."""
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1:
        return None
    address = clusters.SlurmCluster.get_coordinator_address(None, environment.get("JAX_COORDINATOR_PORT"))
    shares_nodes = tasks > int(environment["SLURM_STEP_NUM_NODES"])  # then each task takes one GPU, and else all
    takes_one = shares_nodes and "," in environment.get("CUDA_VISIBLE_DEVICES", ",")  # unless Slurm dealt them out
    device = int(environment["SLURM_LOCALID"]) if takes_one else None
    return Cluster(address, tasks, int(environment["SLURM_PROCID"]), device)


def _tpu_pod(environment: Mapping[str, str]) -> Cluster | None:
    if not cloud_tpu_init.running_in_cloud_tpu_vm or "tpu" not in (jax.config.values["jax_platforms"] or "tpu"):
        return None
    if workers := environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES"):
        many = "," in workers or int(environment.get("MEGASCALE_NUM_SLICES", 1)) > 1
    elif "TPU_SKIP_MDS_QUERY" in environment or environment.get("TPU_PROCESS_BOUNDS") == "1,1,1":
        many = False
    else:  # a Cloud TPU VM has its slice's size only in its metadata, which the TPU library is about to read too
        many = clusters.GceTpuCluster.get_process_count() > 1
    return Cluster(cluster_detection_method=None) if many else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _keep_gloo_on(address: str) -> None:
    """JAX has no setting for this, and would have the CPU's collectives listen on the machine's own address."""

    def make() -> Any:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(_client(), hostname=address))

    jax.extend.backend.register_backend_factory("cpu", make, priority=0, fail_quietly=False)


def _client() -> Any:
    return distributed.global_state.client


def _pronounce(verdict: str) -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # another host was first
        _client().key_value_set(_VERDICT, verdict)


def _await_verdict() -> None:
    while True:
        try:
            verdict = _client().blocking_key_value_get(_VERDICT, _PATIENCE_MS)
            break
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                _abort("Error: The coordinator, process 0, is gone. Run the command again to resume.", 1)
    if verdict:
        exit_code, _, message = verdict.partition(" ")
        _abort(message, int(exit_code))


def _abort(message: str, exit_code: int) -> NoReturn:
    """An ordinary exit would wait for the main thread, which may be in a collective that never ends."""
    _last_words(message)
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        _client().wait_at_barrier("meshlm/farewell", _FAREWELL_MS)
    if distributed.global_state.service:
        time.sleep(1)  # JAX crashes a process that outlives the coordinator
    os._exit(exit_code)


def _exit_now(message: str, exit_code: int) -> NoReturn:
    _last_words(message)
    os._exit(exit_code)


def _last_words(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not keep the process alive
        if sys.stdout.isatty():
            sys.stdout.write("\x1b[?25h\n")  # the progress bar has hidden the cursor
        sys.stdout.flush()
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
