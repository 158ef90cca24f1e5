"""Settings of the process, which the scripts make before JAX's first computation."""

import contextlib
import importlib.util
import os
import pkgutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.extend
from jax._src import hardware_utils, xla_bridge
from ml_collections import ConfigDict

from .configs import base
from .errors import UserError
from .sharding import Layout

# Left on, these split every FSDP matmul into one per chip, and an 8B step takes many minutes to compile.
_EVERY_TPU = {
    "xla_tpu_enable_windowed_einsum_for_all_gather": False,
    "xla_tpu_enable_windowed_einsum_for_reduce_scatter": False,
}
# The next two follow MaxText's benchmarks/xla_flags_library.py. They let weights be gathered while matmuls run.
_OVERLAP = {"xla_enable_async_all_gather": "true", "xla_tpu_overlap_compute_collective_tc": True}
_FUSED_GATHERS = {
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": False,  # starting earlier holds more weights at once
}
_BY_TPU: dict[str, dict[str, Any]] = {  # by device_kind
    "TPU v4": _OVERLAP,
    "TPU v5 lite": _OVERLAP | _FUSED_GATHERS,  # the compiler advises against fused gathers on any other
    "TPU v5": _OVERLAP,  # v5p
    "TPU v6 lite": _OVERLAP,
    "TPU7x": {},  # its collectives run on the SparseCores by default
}


def compiler_options(layout: Layout) -> dict[str, Any]:
    """XLA's options for the devices that `layout` is on."""
    if layout.on_cpu:
        return {"xla_cpu_prefer_vector_width": 512}  # where the processor has them; the default is 256
    if layout.platform != "tpu":
        return {}
    kind = layout.mesh.devices.flat[0].device_kind if isinstance(layout.mesh, jax.sharding.Mesh) else ""
    return _EVERY_TPU | _BY_TPU.get(kind, {})


def pass_over_absent_tpus() -> None:
    """Where the TPU library is installed for --plan, JAX would start it without a TPU, and it prints errors."""

    def absent() -> NoReturn:
        raise RuntimeError("this machine has no TPU")

    # JAX names the platforms itself where it finds TPU chips.
    if not jax.config.values["jax_platforms"] and "JAX_FORCE_TPU_INIT" not in os.environ:
        jax.extend.backend.register_backend_factory("tpu", absent, fail_quietly=True)


def start(platform: str) -> None:
    """For a process that is about to compute."""
    pass_over_absent_tpus()
    cache_compilations()
    choose_platform(platform)
    chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    if chips and not jax.config.values["jax_platforms"] and importlib.util.find_spec("libtpu") is None:
        raise UserError('This machine has TPUs, but not their library: pip install "jax[tpu]", or set platform to cpu.')


def share_cores(config: ConfigDict) -> None:
    """XLA gives small products, such as attention's, one thread. Two CPU devices keep two cores busy with them.

    That pays for pretraining's long rows. Devices or a mesh that the user has chosen stay as they are.
    """
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    chosen = chosen or config.mesh.to_dict() != base.get_config().mesh.to_dict()
    suits = config.objective.name == "pretrain" and config.train.batch_size % 2 == 0
    if suits and not chosen and not xla_bridge.backends_are_initialized():  # as by a recipe that counts the devices
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        jax.config.update("jax_num_cpu_devices", min(2, cores or 1))


def choose_platform(name: str) -> None:
    if name and xla_bridge.backends_are_initialized():
        if name.replace("cuda", "gpu").replace("rocm", "gpu").partition(",")[0] != jax.default_backend():
            raise UserError(f"platform is {name}, but JAX has started on {jax.default_backend()}. Restart the process.")
    elif name:
        on_amd = name == "gpu" and any(each.name.startswith("jax_rocm") for each in pkgutil.iter_modules())
        jax.config.update("jax_platforms", {"gpu": "rocm" if on_amd else "cuda"}.get(name, name))


def devices() -> list[jax.Device]:
    try:
        return jax.devices()
    except (RuntimeError, AssertionError) as error:  # it asserts where it passes over every platform that was named
        wanted = jax.config.values["jax_platforms"]
        raise UserError(f"JAX cannot start the platform {wanted!r}; see the key `platform`. {error}".strip()) from error


def cache_compilations() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX_COMPILATION_CACHE_DIR names another."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshlm" / "xla"
        jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event. Signals reach the main thread alone."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def note(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)


def host_memory() -> int:
    """Bytes of main memory, or the container's limit where that is lower."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            total = min(total, int(limit))
    return total


def device_memory(layout: Layout) -> int | None:
    """Returns the bytes that one device can hold, or None if it does not say. CPU devices share the host's memory."""
    stats = layout.mesh.local_devices[0].memory_stats() or {}  # another host's device cannot be asked
    return stats.get("bytes_limit", host_memory() // jax.local_device_count() if layout.on_cpu else None)
