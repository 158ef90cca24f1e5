"""The kernels' tests compile many small programs and run each once, so their time is the compiler's."""

import functools

import jax
import pytest
from jax._src import compiler

# XLA's older CPU code generator, working on one LLVM module, compiles these programs about four times as fast.
FAST_CODEGEN = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}


@functools.cache
def has_fast_codegen():
    """Newer versions of XLA have removed it, so `make test-newest` runs these tests with the default generator."""
    try:
        jax.jit(lambda: 0).lower().compile(FAST_CODEGEN)
    except jax.errors.JaxRuntimeError:
        return False
    return True


@pytest.fixture(autouse=True)
def fast_codegen(request, monkeypatch):
    """Adds the options to every compilation, unless the test is marked `optimized`. XLA_FLAGS could not be undone."""
    if request.node.get_closest_marker("optimized") or not has_fast_codegen():
        return
    get_compile_options = compiler.get_compile_options

    def with_fast_codegen(*args, env_options_overrides=None, **kwargs):
        return get_compile_options(*args, env_options_overrides=FAST_CODEGEN | (env_options_overrides or {}), **kwargs)

    monkeypatch.setattr(compiler, "get_compile_options", with_fast_codegen)
