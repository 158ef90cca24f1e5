"""Makes this folder the package `meshlm`, with no install step.

Nothing of ours is imported under a bare name: `kernels`, for one, is also a dependency of transformers.
"""

import os

__path__ = [os.path.dirname(os.path.abspath(__file__))]
__version__ = "0.1.0"
