"""A job that would fill a disk is refused before its first step."""

import shutil
import types

import jax
import pytest
from tiny import run

from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.training.job import prepare
from meshlm.training.saving.disk import DiskNeed, check_room, checkpoint_needs


def free_space(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=size))


def test_a_job_without_room_for_its_checkpoints_is_refused_before_it_writes(settings, tmp_path, monkeypatch):
    free_space(monkeypatch, 500_000)
    with pytest.raises(UserError, match=r"room for 0\.5 MB: .* 3 checkpoint\(s\) of .*copy of the reference.*gs://"):
        run(settings | {"checkpoint.every": 1})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "checkpoints"),
    [
        ({}, 3),  # the two that are kept, and the one that is being written
        ({"checkpoint.keep": 0}, 11),
        ({"checkpoint.best": "loss"}, 4),
        ({"checkpoint.every": 0}, 1),
        ({"checkpoint.every": 0, "checkpoint.last": False}, 0),
    ],
)
def test_the_need_follows_the_checkpoint_settings(settings, tmp_path, changes, checkpoints):
    config = load_config(overrides=settings | {"checkpoint.every": 10, "checkpoint.last": True} | changes)
    program = prepare(config, jax.devices()[:1]).program
    weights = 4 * sum(each.size for each in program.abstract_state.params.values())
    need = sum(
        each.bytes
        for each in checkpoint_needs(config.checkpoint, program, tmp_path / "run", config.train.start_step, steps=105)
    )
    assert need == pytest.approx(checkpoints * 3 * weights + bool(checkpoints) * weights, rel=1e-3)  # Adam has two more


def test_what_a_kill_left_of_a_save_counts_as_room(settings, tmp_path):
    config = load_config(overrides=settings | {"checkpoint.every": 10})
    program, folder = prepare(config, jax.devices()[:1]).program, tmp_path / "run"
    before = [each.bytes for each in checkpoint_needs(config.checkpoint, program, folder, start_step=0, steps=105)]
    for name, size in (("checkpoints/10.orbax-checkpoint-tmp/params/d", 5000), ("reference/checkpoints/0/d", 300)):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_bytes(bytes(size))
    after = [each.bytes for each in checkpoint_needs(config.checkpoint, program, folder, start_step=0, steps=105)]
    assert after == [before[0] - 5000, before[1] - 300]


def test_needs_on_one_disk_add_up(tmp_path, monkeypatch):
    free_space(monkeypatch, 100 * 10**9)
    download = DiskNeed(tmp_path / "hub", 16 * 10**9, "the download", "set HF_HOME")
    checkpoint = DiskNeed(tmp_path / "runs" / "a", 96 * 10**9, "a checkpoint", "move the run")
    check_room([checkpoint])
    with pytest.raises(UserError, match=r"needs 112\.0 GB .* move the run; or set HF_HOME"):
        check_room([download, checkpoint])
