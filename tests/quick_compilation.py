"""Makes XLA compile for the CPU in less time, and the programs run slower. JAX traces and lowers the same programs."""

import os

import jax
from jax._src import compiler

# One LLVM module to a program: splitting it only pays where cores are idle.
_OPTIONS = {"xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    # The older code generator takes half the time. The newest JAX has only the default one, and so tests that one.
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False

_default_options = compiler.get_compile_options
_default_options(num_replicas=1, num_partitions=1)  # XLA reads XLA_FLAGS once, which must be before a test adds to them


def _quick_options(*args, env_options_overrides=None, **kwargs):
    return _default_options(*args, env_options_overrides=_OPTIONS | (env_options_overrides or {}), **kwargs)


def choose(quick, monkeypatch):
    """Sets how this process and its children compile during one test: quickly, or else as they do for a user."""
    jax.config.update("jax_disable_most_optimizations", quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(quick)))
    compiler.get_compile_options = _quick_options if quick else _default_options  # JAX has no setting for all programs
    if quick:
        flags = [f"--{name}={str(value).lower()}" for name, value in _OPTIONS.items()]
        monkeypatch.setenv("XLA_FLAGS", " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip())
