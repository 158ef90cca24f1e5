"""Loads the back end that `serve.backend` names, and imports only that one's libraries."""

from .. import runtime
from .engine.config import EngineConfig
from .engine.request import Backend


def load_backend(config: EngineConfig, platform: str) -> Backend:
    """Returns the back end for `model.source`. For the engine, it first starts JAX on `platform`."""
    if config.serve.backend == "torch":
        from .torch_backend import load_torch_backend

        return load_torch_backend(config)
    from .engine.engine import load_engine

    runtime.start(platform)
    runtime.devices()
    return load_engine(config)
