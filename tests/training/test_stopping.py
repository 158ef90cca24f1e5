"""Ctrl-C and SIGTERM, sent to the real train.py on one host and on two."""

import contextlib
import signal
import subprocess
import sys
import time

import pytest
from test_hosts import await_checkpoint, outputs, read_metrics, two_hosts
from tiny import ROOT, column, flags, run

from meshlm.training.program import Program
from meshlm.training.run import Stopped
from meshlm.weights.checkpoints import saved_steps

# The function blocks in C, as a compilation or a collective does, so that no Python handler can run meanwhile.
STUCK_RECIPE = """
import hashlib, pathlib
from meshlm.configs import base
from meshlm.training.{module} import {owner}

def stuck(*_):
    pathlib.Path({marker!r}).touch()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

{owner}.{method} = stuck
get_config = base.get_config
"""


@pytest.fixture
def settings(settings):
    return settings | {"objective.name": "sft", "train.steps": 100_000, "checkpoint.every": 0}


def wait_until(condition, processes):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline and all(each.poll() is None for each in processes)
        time.sleep(0.02)


@contextlib.contextmanager
def training(arguments, **streams):
    with subprocess.Popen([sys.executable, "train.py", *arguments], cwd=ROOT, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def stuck_recipe(tmp_path, module, owner, method):
    """Returns the flag for a recipe under which that method never returns. It first creates the file `stuck`."""
    file = tmp_path / "recipe.py"
    file.write_text(STUCK_RECIPE.format(module=module, owner=owner, method=method, marker=str(tmp_path / "stuck")))
    return f"--config={file}"


def test_ctrl_c_finishes_the_step_and_saves_it_and_a_second_one_does_not(
    settings, tmp_path, monkeypatch, stand_in_step
):
    train_step, presses = Program.train_step, iter([0, 1, 0, 2])

    def interrupted(*arguments):
        for _ in range(next(presses)):
            signal.raise_signal(signal.SIGINT)
        return train_step(*arguments)

    monkeypatch.setattr(Program, "train_step", interrupted)
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises((Stopped, KeyboardInterrupt), match=r"Stopped by Ctrl-C\. Step 2 is saved") as stopped:
        run(settings)
    assert stopped.value.exit_code == 130
    with pytest.raises(KeyboardInterrupt, match="did not wait"):
        run(settings)
    assert saved_steps(tmp_path / "run") == [2] and signal.getsignal(signal.SIGINT) == before


@pytest.mark.slow
def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_output(settings, tmp_path):
    """As in `python train.py | tee log`."""
    with training(flags(settings), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith('{"step": 2,'))
        process.send_signal(signal.SIGINT)
        process.stdout.close()
        errors = process.stderr.read()
        assert process.wait(60) == 130, errors
    (step,) = saved_steps(tmp_path / "run")
    assert f"Stopped by Ctrl-C. Step {step} is saved; run the same command" in errors and "Traceback" not in errors
    assert column(read_metrics(tmp_path), "step").tolist() == list(range(1, step + 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stuck_in", "signals"),
    [
        (("program", "Program", "train_step"), [signal.SIGINT, signal.SIGINT]),
        pytest.param(("saving.run_folder", "RunFolder", "claim"), [signal.SIGINT], marks=pytest.mark.exhaustive),
        pytest.param(("saving.run_folder", "RunFolder", "claim"), [signal.SIGTERM], marks=pytest.mark.exhaustive),
    ],
    ids=["twice in a step", "Ctrl-C while loading", "SIGTERM while loading"],
)
def test_a_signal_that_does_not_wait_ends_a_process_that_is_stuck_in_c(settings, tmp_path, stuck_in, signals):
    log = tmp_path / "log"
    arguments = [stuck_recipe(tmp_path, *stuck_in), *flags(settings)]
    with log.open("w") as file, training(arguments, stdout=file, stderr=file) as process:
        wait_until((tmp_path / "stuck").exists, [process])
        for number in signals[:-1]:
            process.send_signal(number)
            wait_until(lambda: "Press Ctrl-C again" in log.read_text(), [process])
        process.send_signal(signals[-1])
        assert process.wait(20) == 128 + signals[-1]
    assert "did not wait to save" in log.read_text() and "Traceback" not in log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("receivers", [[1], pytest.param([0, 1], marks=pytest.mark.exhaustive)], ids=["one", "both"])
def test_ctrl_c_to_any_of_two_hosts_saves_one_step_on_both(settings, tmp_path, receivers):
    with two_hosts(settings | {"checkpoint.every": 5}, tmp_path) as processes:
        await_checkpoint(processes, tmp_path)
        for index in receivers:
            processes[index].send_signal(signal.SIGINT)
        assert [process.wait(60) for process in processes] == [130, 130], outputs(tmp_path)
    step = saved_steps(tmp_path / "run")[-1]
    assert all(f"Stopped by Ctrl-C. Step {step} is saved" in output for output in outputs(tmp_path))
    assert read_metrics(tmp_path)[-1]["step"] == step


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("stuck_in", "signals"),
    [
        (("saving.run_folder", "RunFolder", "claim"), [signal.SIGTERM]),
        (("program", "Program", "train_step"), [signal.SIGINT] * 2),
    ],
    ids=["SIGTERM while loading", "twice in a step"],
)
def test_a_signal_that_does_not_wait_ends_both_hosts(settings, tmp_path, stuck_in, signals):
    with two_hosts(settings, tmp_path, arguments=[stuck_recipe(tmp_path, *stuck_in)]) as processes:
        wait_until((tmp_path / "stuck").exists, processes)
        time.sleep(3)  # for the other host to get there too
        for number in signals:
            processes[1].send_signal(number)
            time.sleep(0.5)
        assert [process.wait(30) for process in processes] == [128 + signals[0]] * 2, outputs(tmp_path)
    assert all("did not wait to save" in output and "Traceback" not in output for output in outputs(tmp_path))
