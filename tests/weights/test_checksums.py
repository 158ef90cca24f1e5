"""A checkpoint is verified wherever it is read, and summing it does not hold up a save."""

import contextlib
import json
import re
import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tiny import load, run

import meshlm
from meshlm import hosts
from meshlm.errors import UserError
from meshlm.weights import checkpoints, checksums
from meshlm.weights.checkpoint_parts import CheckpointWeights
from meshlm.weights.checkpoints import Checkpoints, DamagedCheckpoint, read_record, recorded_sums

FLOAT32 = np.dtype("float32")


def sharded(values, shape, *spec):
    mesh = Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), ("x", "y"))
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec)))


def noise(*shape):
    """Returns float32 values that do not compress, so that a flipped bit is a wrong value and no broken stream."""
    return np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32).view(np.float32)


def save(folder, step=1, record=None, **params):
    with contextlib.closing(Checkpoints(folder)) as saver:
        saver.save(step, record, params=params)


def restore(folder, **abstract_params):
    with contextlib.closing(Checkpoints(folder)) as saver:
        return saver.restore(1, params=abstract_params)["params"]


def flip_a_stored_bit(folder, values):
    """Finds the bytes of `values` in the store's files, and changes one."""
    for file in folder.glob("checkpoints/*/params/**/d/*"):
        data = bytearray(file.read_bytes())
        offset = data.find(values.tobytes())
        if offset >= 0:
            data[offset] ^= 1
            file.write_bytes(data)
            return
    raise AssertionError("the values are not in the store")


def as_the_release_recorded_it(folder, *arrays):
    total = sum(sum(array.view(np.uint32).ravel().tolist()) for array in arrays) % 2**48
    (folder / "checkpoints/1/record/metadata").write_text(json.dumps({"format": 2, "checksums": {"params": total}}))


def test_sums_on_any_mesh_are_those_of_the_bits():
    bits = noise(2, 8, 16).view(np.uint32)
    values = {str(dtype): bits.view(dtype) for dtype in (np.float32, jnp.bfloat16, np.int8)}  # with NaNs among them
    arrays = {name: sharded(array, (2, 4), None, "x", "y") for name, array in values.items()}
    arrays["scalar"], values["scalar"] = sharded(np.int32(-7), (2, 4)), np.array(-7, np.int32)
    on_host = NamedSharding(arrays["scalar"].sharding.mesh, PartitionSpec("x"), memory_kind="pinned_host")
    arrays["offloaded"], values["offloaded"] = jax.device_put(bits, on_host), bits
    for name, sums in checkpoints._sums(arrays).items():
        assert sums.total == sum(values[name].view(f"u{values[name].itemsize}").ravel().tolist()) % 2**32, name


@pytest.mark.optimized
def test_a_save_sums_on_the_devices_without_copying_or_moving_weights():
    array = sharded(np.zeros((4, 256, 512), np.float32), (2, 4), None, "x", "y")
    plans = ((checkpoints._chunk_shape(array), checksums._replicated(array)),)
    compiled = checksums._sum_tiles.lower([array], plans).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1000
    moved = re.findall(r"\w+\[([\d,]*)\]\S* (?:all-\w+|collective-permute)", compiled.as_text())
    assert moved and all(np.prod(json.loads(f"[{shape}]")) <= 4 * 8 for shape in moved)


def test_a_host_verifies_its_own_shard_and_reads_no_other(tmp_path):
    values = noise(2, 64, 256)
    save(tmp_path, weight=sharded(values, (1, 4), None, None, "y"))
    tile = recorded_sums(read_record(tmp_path, 1), "params")["weight"].tile
    assert tile == CheckpointWeights(tmp_path, 1)._open("weight").chunk_layout.read_chunk.shape
    flip_a_stored_bit(tmp_path, values[1, 9, 200:208])
    weights = CheckpointWeights(tmp_path, 1)
    assert weights.read("weight", np.s_[:, 3:, :192], FLOAT32).tobytes() == values[:, 3:, :192].tobytes()
    with pytest.raises(DamagedCheckpoint, match="the checksum of weight is wrong"):
        weights.read("weight", np.s_[1:, :, 192:], FLOAT32)
    with pytest.raises(DamagedCheckpoint, match="the checksum of weight in params is wrong"):
        restore(tmp_path, weight=sharded(values, (2, 1), None, "x"))


def test_a_checkpoint_of_the_release_is_verified_by_its_one_sum(tmp_path, monkeypatch):
    params = {"a.weight": noise(2, 64, 64), "b": np.arange(4096, dtype=np.float32)}
    on_devices = jax.tree.map(jnp.asarray, params)
    save(tmp_path, **on_devices)
    as_the_release_recorded_it(tmp_path, *params.values())
    np.testing.assert_array_equal(CheckpointWeights(tmp_path, 1).read("b", (), FLOAT32), params["b"])
    restore(tmp_path, **on_devices)

    shares = []  # two hosts take turns, and the second learns the first one's share
    with monkeypatch.context() as patch:
        patch.setattr(hosts, "count", lambda: 2)
        patch.setattr(hosts, "index", lambda: len(shares))
        patch.setattr(hosts, "gather", lambda share: shares.append(share) or shares)
        with pytest.raises(DamagedCheckpoint):
            CheckpointWeights(tmp_path, 1).verify_item_sum(on_all_hosts=True)
        CheckpointWeights(tmp_path, 1).verify_item_sum(on_all_hosts=True)

    flip_a_stored_bit(tmp_path, params["a.weight"][1, 5, :8])
    with pytest.raises(DamagedCheckpoint, match="the checksum of params is wrong"):
        CheckpointWeights(tmp_path, 1).read("b", (), FLOAT32)
    with pytest.raises(DamagedCheckpoint, match="the checksum of params is wrong"):
        restore(tmp_path, **on_devices)


def test_a_flipped_byte_in_the_record_is_damage(tmp_path):
    save(tmp_path, record={"position": 1234}, weight=jnp.ones(3))
    file = tmp_path / "checkpoints/1/record/metadata"
    file.write_text(file.read_text().replace("1234", "1235"))
    with pytest.raises(DamagedCheckpoint, match="the checksum of its record is wrong"):
        read_record(tmp_path, 1)


def test_one_flipped_byte_stops_an_export_a_server_and_a_reference(llama, settings, tmp_path):
    converted = meshlm.load(llama).export(tmp_path / "converted", to="orbax")
    flip_a_stored_bit(converted, np.asarray(load(llama)[1]["embed.weight"])[100])
    for use in (
        lambda: meshlm.load(converted).export(tmp_path / "exported"),
        lambda: meshlm.load(converted).generate("The"),
        lambda: run(settings | {"objective.reference": str(converted)}),
    ):
        with pytest.raises(DamagedCheckpoint, match=r"the checksum of embed\.weight is wrong"):
            use()
    assert not (tmp_path / "exported").exists()


@pytest.mark.parametrize("to", ["hf", "orbax"])
@pytest.mark.parametrize("room", [50, 3000, 20_000])
def test_an_export_to_a_full_disk_is_a_clear_error_and_leaves_nothing(llama, tmp_path, to, room):
    model, limits = meshlm.load(llama), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # writes fail half way, as they do on a full disk
    try:
        with pytest.raises(UserError, match=r"model could not be written: File too large\. Nothing is left"):
            model.export(tmp_path / "exports" / "model", to=to)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("to", ["hf", "orbax"])
def test_a_disk_that_fills_at_the_tokenizer_is_named_too(llama, tmp_path, to, monkeypatch):
    """The tokenizers library raises a bare Exception."""
    from meshlm.inputs.tokenizer.tokenizer import Tokenizer

    monkeypatch.setattr(Tokenizer, "save", lambda self, folder: self._backend.save("/dev/full"))
    with pytest.raises(UserError, match="could not be written: No space left on device"):
        meshlm.load(llama).export(tmp_path / "model", to=to)
    assert not list(tmp_path.iterdir())
