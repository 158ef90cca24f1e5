"""The loop and its callbacks. Except where the weights matter, the step is a stand-in and nothing is compiled."""

import json
import logging
import signal

import jax
import numpy as np
import pytest
from tiny import column, run

import meshlm
from meshlm.errors import UserError
from meshlm.training.batches import Batch
from meshlm.training.callback import Callback
from meshlm.training.loop import Loop
from meshlm.training.means import Mean
from meshlm.training.run import Stopped
from meshlm.training.state import FrozenParams, TrainState
from meshlm.training.step_metrics import StepMetrics
from meshlm.weights.checkpoints import saved_steps
from meshlm.weights.sources import open_source

START = TrainState(step=0, params={"weight": 0}, optimizer=None, gradient={}, frozen=FrozenParams({"base": 7}))
BATCHES = [Batch([0]), Batch([1]), Batch([2], is_last=True)]
pytestmark = pytest.mark.usefixtures("own_logging")


def add_one(state, batch):
    state = state.replace(step=state.step + 1, params={"weight": state.params["weight"] + 1}, finished=batch.is_last)
    return state, StepMetrics(state.step, {"loss": Mean(3.0, 2.0)}, batch, learning_rate=0.1)


class Recorder(Callback):
    def __init__(self):
        self.calls = []

    def before_training(self, state):
        self.calls.append(f"start {state.step}")

    def before_step(self, state, batch):
        self.calls.append(f"before {state.step}")

    def after_step(self, state, metrics):
        self.calls.append(f"after {state.step}")

    def after_evaluation(self, state, metrics):
        self.calls.append(f"evaluated {state.step}: {metrics['eval_loss']:.2f}")

    def close(self):
        self.calls.append("close")


class Doubling(Callback):
    def after_step(self, state, metrics):
        return state.replace(params={"weight": 2 * state.params["weight"]})


def test_each_callback_gets_the_state_that_the_one_before_it_returned():
    loop = Loop(START, add_one, [Doubling(), Doubling()])
    metrics = loop.run(BATCHES, should_stop=lambda state: False)
    assert loop.state.all_params() == {"base": 7, "weight": ((4 + 1) * 4 + 1) * 4}
    assert dict(metrics) == {"step": 3, "loss": 1.5, "learning_rate": 0.1}


def test_the_loop_stops_when_asked_but_never_asks_after_the_last_step():
    asked = []
    loop = Loop(START, add_one, [])
    assert loop.run(BATCHES, should_stop=lambda state: state.step == 1).step == 1
    assert loop.run(BATCHES[1:], should_stop=lambda state: asked.append(state.step)).step == 3
    assert asked == [2] and loop.run([], should_stop=pytest.fail) is None


def with_norm(state, weight):
    return state.replace(params=state.params | {"norm.weight": weight})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda state, metrics: True, r"callback Mistaken returned a bool.*should_stop"),
        (lambda state, metrics: state.replace(params={"norm.weight": np.ones(32, np.float32)}), "or dropped some"),
        (lambda state, metrics: with_norm(state, np.ones(32)), r"norm\.weight'\] from float32 \[32\] to float64"),
        (lambda state, metrics: with_norm(state, np.ones(3, np.float32)), r"to float32 \[3\]"),
        (lambda state, metrics: state.replace(step=9), "only a step may"),
        (lambda state, metrics: metrics.update(norms=np.ones(2)), r"metric norms must be one number.*\[2\]"),
    ],
    ids=["no state", "lost weights", "dtype", "shape", "step", "metric"],
)
def test_a_callbacks_mistake_is_named_and_the_steps_so_far_are_saved(settings, stand_in_step, mistake, message):
    class Mistaken(Callback):
        def after_step(self, state, metrics):
            return mistake(state, metrics) if state.step == 3 else None

    settings |= {"objective.name": "sft", "checkpoint.keep": 1}
    with pytest.raises(UserError, match=message):
        run(settings | {"train.callbacks": [Mistaken()]})
    assert open_source(settings["run_dir"]).step == 3
    assert open_source(settings["run_dir"]).weights.read("norm.weight", (), np.float32).std() > 0.1


def test_a_function_builds_its_callback_from_the_final_config(settings, stand_in_step):
    class Logging(Callback):
        def __init__(self, value):
            self.value = value

        def after_step(self, state, metrics):
            metrics["value"] = self.value

    config = meshlm.make_config(settings, train={"callbacks": [lambda config: Logging(config.train.decay)]})
    meshlm.add_key(config, "train.decay", 0.5)
    assert meshlm.Trainer(config, train={"decay": 0.9}, devices=jax.devices()[:1]).fit()[-1]["value"] == 0.9


def test_a_signal_does_not_wait_for_the_evaluation_that_ranks_a_checkpoint(settings, stand_in_step, tmp_path):
    class Preempting(Recorder):
        def before_step(self, state, batch):
            if state.step == 1:
                signal.raise_signal(signal.SIGTERM)

    settings |= {"data.eval": settings["data.train"], "checkpoint.best": "eval_loss", "checkpoint.every": 1}
    with pytest.raises(Stopped, match="Step 2 is saved"):
        run(settings | {"train.callbacks": [callback := Preempting()]})
    assert [call[:11] for call in callback.calls if "evaluated" in call] == ["evaluated 0", "evaluated 1"]
    assert saved_steps(tmp_path / "run") == [1, 2]


def test_steps_that_are_not_logged_are_not_waited_for(settings, stand_in_step):
    class Collector(Callback):
        def after_step(self, state, metrics):
            metrics["answer"] = 42
            seen.append(metrics)

    seen = []
    run(settings | {"log.every": 3, "train.callbacks": [Collector()]})
    assert ["_from_devices" in vars(metrics) for metrics in seen] == [False, False, True, True]


def test_the_hooks_are_called_in_order_and_again_after_a_resume(settings, stand_in_step):
    settings |= {"data.eval": settings["data.train"], "eval.every": 2, "checkpoint.last": True}
    first, second = Recorder(), Recorder()
    meshlm.Trainer(settings, callbacks=first, train={"steps": 2}, devices=jax.devices()[:1]).fit()
    meshlm.Trainer(settings, callbacks=[second], train={"steps": 3}, devices=jax.devices()[:1]).fit()
    steps = ["before 0", "after 1", "before 1", "after 2"]
    assert first.calls == ["start 0", "evaluated 0: 2.00", *steps, "evaluated 2: 0.67", "close"]
    assert second.calls == ["start 2", "before 2", "after 3", "evaluated 3: 0.50", "close"]


def test_a_callbacks_metric_is_logged_and_can_rank_checkpoints(settings, stand_in_step, tmp_path):
    class Distance(Callback):
        def after_step(self, state, metrics):
            metrics["distance"] = np.float32(abs(state.step - 2))

    ranked = {"checkpoint.best": "distance", "checkpoint.every": 1, "checkpoint.keep": 1}
    run(settings | ranked | {"train.callbacks": [Distance()]})
    lines = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert column(lines, "distance").tolist() == [1, 0, 1, 2] and saved_steps(tmp_path / "run") == [2, 4]
    assert json.loads((tmp_path / "run" / "config.json").read_text())["train"]["callbacks"] == ["Distance"]


def test_early_stopping_saves_and_the_run_goes_on_without_it(settings, stand_in_step, tmp_path, caplog):
    class EarlyStopping(Callback):
        good_enough = False

        def after_evaluation(self, state, metrics):
            self.good_enough = metrics["eval_loss"] < 0.7

        def should_stop(self, state):
            return self.good_enough

    caplog.set_level(logging.INFO, "meshlm")
    settings |= {"data.eval": settings["data.train"], "eval.every": 1}
    assert column(run(settings | {"train.callbacks": [EarlyStopping()]}), "step").tolist() == [1, 2]
    assert saved_steps(tmp_path / "run") == [2] and "Stopped by EarlyStopping. Step 2 is saved" in caplog.text
    assert column(run(settings), "step").tolist() == [1, 2, 3, 4]


def test_the_weights_that_a_callback_returns_are_trained_on_and_saved(settings):
    class ZeroFinalNorm(Callback):
        def after_step(self, state, metrics):
            return state.replace(params=state.params | {"norm.weight": 0 * state.params["norm.weight"]})

    settings |= {"objective.name": "sft", "train.steps": 2, "checkpoint.last": True}
    lines = run(settings | {"train.callbacks": [ZeroFinalNorm()]})
    assert lines[1]["loss"] == pytest.approx(np.log(384))  # all logits are zero
    assert not open_source(settings["run_dir"]).weights.read("norm.weight", (), np.float32).any()


def test_a_callback_that_fails_is_closed_and_the_run_resumes(settings, stand_in_step):
    class Failing(Recorder):
        def after_step(self, state, metrics):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError, match="Step 1 is saved"):
        run(settings | {"train.callbacks": [callback := Failing()]})
    assert callback.calls[-1] == "close" and column(run(settings), "step").tolist() == [2, 3, 4]


@pytest.mark.parametrize("wrong", [Recorder, lambda config: None, "Recorder"])
def test_only_instances_of_callback_are_taken(settings, wrong):
    with pytest.raises(UserError, match=r"train\.callbacks holds .* instance"):
        meshlm.Trainer(settings, callbacks=[wrong])
