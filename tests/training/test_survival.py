"""What a run lives through: signals, half-done work, damage, a full disk and steps that are not finite."""

import contextlib
import gc
import json
import math
import resource
import shutil
import signal
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest
from tiny import column, run

from meshlm import hosts, storage
from meshlm.errors import UserError
from meshlm.training.program import Program
from meshlm.training.run import Stopped
from meshlm.weights import quiet_orbax
from meshlm.weights.checkpoint_parts import CheckpointWeights
from meshlm.weights.checkpoints import Checkpoints, DamagedCheckpoint, read_record, saved_steps


@pytest.fixture
def settings(settings):
    return settings | {"objective.name": "sft", "checkpoint.every": 2}


def values(step):
    return {"weight": jnp.asarray(np.random.default_rng(step).integers(2**32, size=(64, 64), dtype=np.uint32))}


def save(folder, *steps, keep=0):
    with contextlib.closing(Checkpoints(folder, keep)) as checkpoints:
        for step in steps:
            checkpoints.save(step, {"note": step}, params=values(step))


def latest(folder):
    with contextlib.closing(Checkpoints(folder)) as checkpoints:
        step, items = checkpoints.restore_latest(params=values(0))
    np.testing.assert_array_equal(items["params"]["weight"], values(step)["weight"])
    return step


def largest(folder):
    return max(folder.glob("params/**/d/*"), key=lambda file: file.stat().st_size)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def read_metrics(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


DAMAGE = {
    "missing values": lambda folder: largest(folder).unlink(),
    "truncated values": lambda folder: largest(folder).write_bytes(largest(folder).read_bytes()[:100]),
    "one wrong bit": lambda folder: flip_a_bit(largest(folder)),
    "missing manifest": lambda folder: (folder / "params" / "manifest.ocdbt").unlink(),
    "garbled names": lambda folder: (folder / "params" / "_METADATA").write_text("{"),
    "missing item": lambda folder: shutil.rmtree(folder / "params"),
    "garbled record": lambda folder: (folder / "record" / "metadata").write_text("{}"),
    "missing record": lambda folder: shutil.rmtree(folder / "record"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(tmp_path, caplog, damage):
    save(tmp_path, 1, 2)
    DAMAGE[damage](tmp_path / "checkpoints" / "2")
    assert latest(tmp_path) == 1
    assert "step 2 is damaged" in caplog.text
    assert saved_steps(tmp_path) == [1] and (tmp_path / "damaged" / "2").is_dir()


def test_nothing_is_moved_when_no_checkpoint_can_be_read(tmp_path):
    save(tmp_path, 1, 2)
    for step in "12":
        largest(tmp_path / "checkpoints" / step).unlink()
    with pytest.raises(UserError, match=r"No checkpoint .* can be read \(step 2: .*; step 1: "):
        latest(tmp_path)
    assert saved_steps(tmp_path) == [1, 2]


def test_a_deletion_that_is_cut_short_leaves_no_half_checkpoint(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "remove", lambda folder: largest(folder).unlink())
        save(tmp_path, 1, 2, keep=1)
    assert saved_steps(tmp_path) == [2]
    save(tmp_path, 3, keep=2)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "3"]


def test_a_full_disk_is_named_and_leaves_earlier_checkpoints_whole(tmp_path):
    save(tmp_path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))  # writes fail half way, as they do on a full disk
    try:
        with pytest.raises(OSError, match=r"(?s)Step 2 could not be saved.*too large.*Earlier checkpoints are whole"):
            save(tmp_path, 2, keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert latest(tmp_path) == 1
    save(tmp_path, 2, keep=1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]


@pytest.mark.parametrize("reading", [True, False])
def test_a_failed_transfer_is_one_error_and_the_abandoned_ones_print_nothing(tmp_path, monkeypatch, caplog, reading):
    """Orbax closes its event loop at the first failure, while other transfers are still under way."""
    printed = []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: printed.append(unraisable.exc_type))
    quiet_orbax.filter_orbax_noise.cache_clear()  # pytest has replaced the hook since an earlier test
    random = np.random.default_rng(0)
    params = {name: jnp.asarray(random.integers(2**32, size=2**20, dtype=np.uint32)) for name in "abcdefghijkl"}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    with contextlib.closing(Checkpoints(tmp_path)) as checkpoints:
        checkpoints.save(1, params=params)
        checkpoints.wait()
        if reading:
            largest(tmp_path / "checkpoints" / "1").unlink()
            with pytest.raises(DamagedCheckpoint, match="error while reading array"):
                checkpoints.restore(1, params=params)
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (80_000, limits[1]))
            try:
                with pytest.raises(OSError, match="File too large"):
                    checkpoints.save(2, params=params)
                    checkpoints.wait()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    time.sleep(0.3)  # for the abandoned transfers to end
    gc.collect()
    assert not printed and not caplog.records

    class Faulty:
        def __del__(self):
            raise KeyError

    Faulty()
    assert printed == [KeyError]  # errors from elsewhere are still reported


def test_a_newer_format_is_refused(tmp_path):
    save(tmp_path, 1)
    save(tmp_path, 2)
    assert read_record(tmp_path, 2).items() >= {"format": 2, "note": 2}.items()
    (tmp_path / "checkpoints" / "2" / "record" / "metadata").write_text('{"format": 3}')
    for read in (latest, lambda folder: CheckpointWeights(folder, 2)):
        with pytest.raises(UserError, match=r"has format 3.*Upgrade"):
            read(tmp_path)
    assert saved_steps(tmp_path) == [1, 2]


def test_a_run_outlives_a_kill_at_its_start_sigterm_and_damage(settings, tmp_path, monkeypatch):
    folder, train_step, calls = tmp_path / "run", Program.train_step, []
    unbroken = run(settings | {"run_dir": str(tmp_path / "unbroken")})
    folder.mkdir()
    for name in (".lock", ".config.json.partial"):
        (folder / name).touch()

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return train_step(*arguments)

    monkeypatch.setattr(Program, "train_step", signalled)
    with pytest.raises(Stopped, match="Step 3 is saved"):
        run(settings)
    assert saved_steps(folder) == [2, 3] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    largest(folder / "checkpoints" / "3").unlink()
    run(settings)
    assert column(read_metrics(folder), "step").tolist() == [1, 2, 3, 4]
    assert column(read_metrics(folder)).tolist() == column(unbroken).tolist()


def test_steps_that_are_not_finite_are_counted_unlogged_and_across_a_resume(settings, tmp_path, monkeypatch):
    train_step, steps = Program.train_step, iter(range(1, 20))

    def poisoned(program, state, *rest):
        if next(steps) in (1, 4, 6, 7, 8):
            state = state.replace(gradient={name: array * math.nan for name, array in state.gradient.items()})
        return train_step(program, state, *rest)

    monkeypatch.setattr(Program, "train_step", poisoned)
    settings |= {"log.every": 3, "checkpoint.every": 4, "checkpoint.last": True}
    run(settings | {"train.steps": 6})
    lines = read_metrics(tmp_path / "run")
    assert [(line["step"], line["skipped_steps"]) for line in lines] == [(3, 1), (4, 2), (5, 2), (6, 3)]
    assert lines[1]["gradient_norm"] is None and math.isfinite(lines[2]["gradient_norm"])
    assert saved_steps(tmp_path / "run") == [5, 6]  # the checkpoint of step 4 waited for a good step
    with pytest.raises(UserError, match=r"Step 8 has .* 3 in a row \(train\.max_skipped\)"):
        run(settings | {"train.steps": 20, "log.every": 100, "checkpoint.every": 0})


def test_a_run_that_diverges_stops_unsaved(settings, tmp_path):
    with pytest.raises(UserError, match="Step 3 has loss nan"):
        run(settings | {"optimizer.learning_rate": 1e38, "train.max_skipped": 2})
    with pytest.raises(UserError, match="Step 1 leaves weights that are not finite"):
        run(settings | {"optimizer.learning_rate": 1e39, "checkpoint.every": 1, "run_dir": str(tmp_path / "other")})
    assert not list(tmp_path.glob("*/checkpoints/*"))


def test_the_cluster_comes_from_flags_or_srun(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")  # as in a batch script, outside srun
    assert hosts.find_cluster(None, None, None) is None
    step = {"JOB_ID": 1, "STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 4, "STEP_NODELIST": "n[1-4]", "PROCID": 3, "LOCALID": 1}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert hosts.find_cluster(None, None, None) == hosts.Cluster("n1:61441", 4, 3)
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert hosts.find_cluster(None, None, None).local_device_ids == 1
    assert hosts.find_cluster(None, 1, None) is None
    assert hosts.find_cluster("[::1]:99", 2, 1) == hosts.Cluster("[::1]:99", 2, 1, None, "[::1]:99")
    assert hosts.find_cluster("n1:99", 2, 1) == hosts.Cluster("n1:99", 2, 1)
    for mistake, message in {
        ("n1:99", 2, None): "Give all",
        ("n1", 2, 0): "HOST:PORT",
        ("n1:9", 2, 2): "below",
    }.items():
        with pytest.raises(UserError, match=message):
            hosts.find_cluster(*mistake)
