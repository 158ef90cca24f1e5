import numpy as np
import pytest

from meshlm.training.means import Mean
from meshlm.training.program import Program


@pytest.fixture
def stand_in_step(monkeypatch):
    """Replaces the compiled step, for tests of what happens around it. The weights stay, and step n has loss 1/n."""

    def means(loss):
        values = {"loss": loss, "accuracy": 1 - loss, "gradient_norm": 1.0}
        return {name: Mean(np.float32(value), np.float32(1)) for name, value in values.items()}

    monkeypatch.setattr(Program, "_accumulate_and_update", lambda _, state, *rest: (state, means(1 / (state.step + 1))))
    monkeypatch.setattr(Program, "eval_step", lambda _, state, batch: [means(2 / (state.step + 1))])
