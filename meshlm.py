"""Makes this folder the package `meshlm`, with no install step, and hands on the Python API when it is first used.

Nothing of ours is imported under a bare name: `kernels`, for one, is also a dependency of transformers.
"""

import importlib
import os

__path__ = [os.path.dirname(os.path.abspath(__file__))]
__version__ = "0.1.0"

_EXPORTS = {
    "api": ("load", "Model", "Trainer"),
    "configs.loading": ("make_config", "save_config"),
    "configs.base": ("add_key",),
    "inputs.readers.libraries": ("InMemory",),
    "training.objective": ("Objective",),
    "training.means": ("Mean", "mean_over"),
    "training.callback": ("Callback",),
    "errors": ("UserError",),
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"meshlm.{module}"), name)
    raise AttributeError(f"module 'meshlm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
