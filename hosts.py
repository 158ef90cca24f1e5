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
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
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
_VERDICT = "meshlm/verdict"  # why the job failed; empty once it has ended well
_gathered: list[str] = []
_rounds = itertools.count()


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
    """Joins the job. An exception on one host ends all of them with its message, whatever they are waiting for."""
    if cluster is None:
        yield
        return
    jax.distributed.initialize(**dataclasses.asdict(cluster), heartbeat_timeout_seconds=heartbeat_seconds)
    if cluster.coordinator_bind_address:
        _keep_gloo_on(cluster.coordinator_bind_address.rpartition(":")[0].strip("[]"))
    watcher = threading.Thread(target=_await_verdict, daemon=True)
    watcher.start()
    try:
        if not is_first():
            logging.getLogger("meshlm").setLevel(logging.ERROR)
        yield
        barrier()
    except BaseException as error:
        if not isinstance(error, UserError | OSError | KeyboardInterrupt):
            traceback.print_exc()
        message = f"process {distributed.global_state.process_id}: {str(error) or type(error).__name__}"
        _pronounce(message)
        watcher.join(2 * _FAREWELL_MS / 1000)
        _abort(message)  # the coordinator is gone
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
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Gives a function to call once a step. After SIGTERM to any host, it is true on all of them at the same step."""
    if count() > 1:  # JAX has caught the signal since the start, and settles on a step in the background
        calls = itertools.count(1)
        yield lambda: multihost_utils.reached_preemption_sync_point(next(calls))
    elif threading.current_thread() is threading.main_thread():
        caught: list[int] = []
        before = signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
        try:
            yield lambda: bool(caught)
        finally:
            signal.signal(signal.SIGTERM, before)
    else:  # signals belong to whoever has the main thread
        yield lambda: False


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
                _abort("The coordinator, process 0, is gone. Run the command again to resume.")
    if verdict:
        _abort(verdict)


def _abort(message: str) -> NoReturn:
    """An ordinary exit would wait for the main thread, which may be in a collective that never ends."""
    sys.stdout.flush()
    print(f"Error: {message}", file=sys.stderr, flush=True)
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        _client().wait_at_barrier("meshlm/farewell", _FAREWELL_MS)
    if distributed.global_state.service:
        time.sleep(1)  # JAX crashes a process that outlives the coordinator
    os._exit(1)
