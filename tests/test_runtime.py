"""XLA's flags by chip, a GPU's memory, and the compilation cache of several hosts."""

import os
import socket
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import xla_client
from tiny import ROOT

from meshlm import runtime
from meshlm.errors import UserError
from meshlm.planning.topologies import find_topology
from meshlm.sharding import Layout, abstract_layout

FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
VMEM = "xla_tpu_scoped_vmem_limit_kib"

# Each host compiles one program twice, as a restart would, and says whether it took it from the cache.
TWO_STARTS = """
import sys, jax, jax.numpy as jnp
from meshlm import hosts, runtime
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
runtime.start("cpu")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
with hosts.together(hosts.find_cluster(sys.argv[1], 2, int(sys.argv[2]))):
    runtime.devices()
    for _ in range(2):
        jax.clear_caches()
        jax.jit(jnp.sin)(1.0)
        hosts.barrier()
print("hits:", sum(hits), "cache:", jax.config.jax_enable_compilation_cache)
"""


@pytest.fixture(autouse=True)
def no_settings_of_the_user(monkeypatch):
    for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS", *FRACTIONS):
        monkeypatch.setenv(name, "")  # so that it is put back afterwards, whoever sets it
        monkeypatch.delenv(name)


def gpu_options(architecture="sm_90", devices=8):
    return runtime.compiler_options(abstract_layout({"fsdp": -1}, devices, "gpu", architecture))


@pytest.fixture
def tpu_options(monkeypatch):
    monkeypatch.setattr(jax.sharding, "Mesh", types.SimpleNamespace)

    def options(kind):
        mesh = types.SimpleNamespace(devices=np.array([types.SimpleNamespace(device_kind=kind)]))
        return runtime.compiler_options(Layout(mesh, "tpu"))

    return options


def test_v6e_gets_maxtexts_vmem_limit_and_v5p_which_has_less_vmem_does_not(tpu_options):
    v5p, v6e = tpu_options("TPU v5"), tpu_options("TPU v6 lite")
    assert v6e[VMEM] == "98304" and VMEM not in v5p
    assert v5p["xla_tpu_enable_data_parallel_all_reduce_opt"] and v6e["xla_tpu_enable_data_parallel_all_reduce_opt"]


def test_the_installed_xla_knows_every_gpu_option():
    """All of XLA's back ends read one list of options, so the CPU's refuses those that a GPU's would."""
    options = gpu_options("sm_100")
    assert options.keys() > gpu_options("sm_90").keys() > gpu_options("sm_90", devices=1).keys() > set()
    jax.jit(jnp.sin, compiler_options=options).lower(1.0).compile()
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option"):
        jax.jit(jnp.sin, compiler_options=options | {"xla_gpu_made_up": True}).lower(1.0).compile()
    levels = getattr(jax, "CompilerEffortLevel", None) or jax._src.config.EffortLevel
    assert options["optimization_level"] == levels.O1.value


def test_cpus_that_stand_in_for_an_accelerator_keep_their_own_options():
    mesh = abstract_layout({}, 1, "cpu").mesh
    for platform in ("gpu", "tpu"):
        emulated = Layout(mesh, platform, architecture="sm_90", emulated=True)
        assert runtime.compiler_options(emulated) == runtime.compiler_options(Layout(mesh, "cpu"))


def test_a_users_flag_wins(tpu_options, monkeypatch, tmp_path):
    v6e, h100 = tpu_options("TPU v6 lite"), gpu_options()
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{VMEM}=65536 --noxla_tpu_overlap_compute_collective_tc")
    assert v6e.keys() - tpu_options("TPU v6 lite").keys() == {VMEM, "xla_tpu_overlap_compute_collective_tc"}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_all_gather_combine_threshold_bytes=256")
    assert h100.keys() - gpu_options().keys() == {"xla_gpu_all_gather_combine_threshold_bytes"}
    # O1 would turn the scheduler on again.
    (tmp_path / "flags").write_text("--xla_gpu_enable_latency_hiding_scheduler=false")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
    assert h100.keys() - gpu_options().keys() == {"xla_gpu_enable_latency_hiding_scheduler", "optimization_level"}


@pytest.mark.parametrize(("variable", "fraction"), [(None, 0.9), *((name, 0.5) for name in FRACTIONS)])
def test_jax_and_the_plan_get_the_same_share_of_a_gpus_memory(monkeypatch, variable, fraction):
    if variable:
        monkeypatch.setenv(variable, str(fraction))
    assert find_topology("h100-8").memory_limit == int(fraction * 80 * 2**30)
    runtime.start("")
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == fraction


def test_a_memory_fraction_that_is_no_number_is_the_users_mistake(monkeypatch):
    monkeypatch.setenv(FRACTIONS[1], "90%")
    with pytest.raises(UserError, match="must be a number"):
        runtime.gpu_memory_fraction()


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_no_host_takes_a_program_from_a_cache_that_the_others_cannot_see(tmp_path, shared):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", TWO_STARTS, address, str(index)],
            cwd=ROOT,
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / str(0 if shared else index))},
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        first, second = (process.communicate(timeout=120)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert f"hits: {int(shared)} cache: {shared}" in first and f"cache: {shared}" in second
    assert not list(tmp_path.glob("*/.shared-*"))
