"""Loads the back end that `serve.backend` names. Neither waits for the other's libraries."""

from ml_collections import ConfigDict

from .. import runtime
from .request import Backend


def load_backend(config: ConfigDict) -> Backend:
    if config.serve.backend == "torch":
        from .torch_backend import load_torch_backend

        return load_torch_backend(config)
    from .engine import load_engine

    runtime.start(config.platform)
    runtime.devices()
    return load_engine(config)
