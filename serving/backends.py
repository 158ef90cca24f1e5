"""Loads the back end that `serve.backend` names. Neither waits for the other's libraries."""

from .. import runtime
from ..configs.base import Config
from .engine.config import EngineConfig
from .engine.request import Backend


def load_backend(config: Config) -> Backend:
    if config.serve.backend == "torch":
        from .torch_backend import load_torch_backend

        return load_torch_backend(EngineConfig.of(config))
    from .engine.engine import load_engine

    runtime.start(config.platform)
    runtime.devices()
    return load_engine(EngineConfig.of(config))
