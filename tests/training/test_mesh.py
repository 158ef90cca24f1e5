"""Every mesh axis, alone and in pairs, gives the losses of one device."""

import itertools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import column, run, write_model

from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.inputs.examples import TokenSequence
from meshlm.inputs.packing import Packer
from meshlm.inputs.shapes import full_shape
from meshlm.kernels.attention import AttentionOptions, attention
from meshlm.sharding import MESH_AXES, abstract_layout, make_layout
from meshlm.training.job import prepare

EIGHTS = dict(num_hidden_layers=8, num_attention_heads=8, head_dim=8)  # with two key-value heads
MESHES = [{axis: 8} for axis in MESH_AXES] + [
    dict(zip(pair, (2, 4) if number % 2 else (4, 2), strict=True))
    for number, pair in enumerate(itertools.combinations(MESH_AXES, 2))
]
_plain = {}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        "dense": write_model(tmp_path_factory.mktemp("dense"), **EIGHTS),
        "moe": write_model(tmp_path_factory.mktemp("moe"), "mixtral", num_local_experts=8, **EIGHTS),
    }


def compare(settings, model, objective, changes):
    settings |= {"model.source": str(model), "objective.name": objective, "train.batch_size": 14, "train.steps": 3}
    settings |= {"moe.balance_weight": 0.1, "moe.z_weight": 0.01}
    if (model, objective) not in _plain:
        _plain[model, objective] = run(settings | {"run_dir": settings["run_dir"] + "-plain"})
    lines, plain = run(settings | {"mesh.fsdp": 1} | changes, 8), _plain[model, objective]
    np.testing.assert_allclose(column(lines), column(plain), atol=1e-4, rtol=0)
    for name in ("gradient_norm", "balance_loss", "router_z_loss"):
        np.testing.assert_allclose(column(lines, name), column(plain, name), rtol=1e-3)
    if objective == "dpo":
        assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def cases():
    """The meshes take the kinds of model and the objectives in turn; with ALL_MESH_CASES=1, each takes all four."""
    jobs = [("dense", "sft"), ("moe", "dpo"), ("dense", "dpo"), ("moe", "sft")]
    for number, mesh in enumerate(MESHES):
        turn = jobs[number % 4] if "expert" not in mesh else jobs[1 + 2 * (number % 2)]
        for kind, objective in jobs if os.environ.get("ALL_MESH_CASES") else [turn]:
            name = "-".join([*(f"{axis}{size}" for axis, size in mesh.items()), kind, objective])
            yield pytest.param(mesh, kind, objective, id=name)


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "kind", "objective"), list(cases()))
@pytest.mark.sampled(6)
def test_each_axis_alone_and_in_pairs(settings, models, mesh, kind, objective):
    compare(settings, models[kind], objective, {f"mesh.{axis}": size for axis, size in mesh.items()})


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(
            {"mesh.stage": 2, "mesh.context": 2, "mesh.expert": 2, "train.pipeline_rows": 3}, marks=pytest.mark.slow
        ),
        {"mesh.tensor": 4, "mesh.data": 2, "mesh.rules": "embed=data,experts=data,vocab=", "model.mlp_chunk": 48},
        {"mesh.fsdp": 8, "model.offload": True, "optimizer.offload": True},
    ],
    ids=["three axes", "own rules, few key-value heads, blockwise feed-forward", "offload"],
)
@pytest.mark.quick_cases(1)
def test_settings_for_scale_leave_the_losses_alone(settings, models, changes):
    compare(settings, models["moe"], "sft", changes)


def test_rules_and_offload_change_where_arrays_lie(settings):
    def state(**changes):
        return prepare(load_config(overrides=settings | {"mesh.data": 2} | changes)).program.abstract_state

    name = "blocks.0.mlp.up.weight"
    assert state().params[name].sharding.shard_shape((2, 48, 32)) == (2, 48, 8)
    changed = state(**{"mesh.rules.embed": "data+fsdp", "optimizer.offload": True})
    assert changed.params[name].sharding.shard_shape((2, 48, 32)) == (2, 48, 4)
    assert {each.sharding.memory_kind for each in jax.tree.leaves(changed.optimizer) if each.ndim} == {"pinned_host"}


@pytest.mark.slow
def test_blockwise_feed_forward_and_context_lower_the_memory(settings, tmp_path):
    settings |= {"model.source": str(write_model(tmp_path / "wide", intermediate_size=1024)), "model.remat": "full"}

    def temporaries(devices, **changes):
        config = load_config(overrides=settings | {"objective.name": "sft", "mesh.fsdp": 1} | changes)
        program = prepare(config, jax.devices()[:devices]).program
        batch = program.batch_format.abstract_microbatch(full_shape(4096 // devices, 16))
        compiled = program.accumulate.lower(*program.accumulate_arguments(batch)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    whole = temporaries(1)
    assert temporaries(1, **{"model.mlp_chunk": 256}) < 0.4 * whole
    assert temporaries(4, **{"mesh.context": 4}) < 0.3 * whole


@pytest.mark.parametrize("kernel", ["reference", "blockwise", "flash"])
@pytest.mark.quick_cases(1)
def test_ring_attention_equals_attention_on_the_whole_row(kernel):
    rng = np.random.default_rng(0)
    prompt = rng.integers(9, size=37)
    sequences = [np.concatenate([prompt[:shared], rng.integers(9, size=30)]) for shared in (37, 37, 11, 0)]
    example = tuple(TokenSequence(each.astype(np.int32), np.arange(len(each)) > 0) for each in sequences)
    ((row,),), (cut,) = (
        [each.rows for each in Packer(1, 256).pack([example])],
        Packer(1, 256, pieces_per_row=4).pack([example]),
    )
    pieces = cut.padded(full_shape(48, 16))
    q, k, v, d_out = (rng.normal(size=(1, len(row.tokens), heads, 64)).astype("float32") for heads in (4, 2, 2, 4))
    more = {"window": jnp.int32(40), "slopes": jnp.array([0.5, 0.1, 0.02, 0.0])}
    options = AttentionOptions("reference", 0.125, 20.0)
    expected, backward = jax.vjp(
        lambda *qkv: attention(*qkv, row.position[None], row.reach[None], options, **more), q, k, v
    )

    layout = make_layout({"context": 4}, jax.devices()[:4])
    options = AttentionOptions(
        kernel, 0.125, 20.0, *([16] * 2 if kernel == "blockwise" else [0] * 2), True, ("context",)
    )
    real = pieces.reach > 0

    def ring(q, k, v, position, reach, index_in_row):
        return attention(q, k, v, position, reach, options, index_in_row=index_in_row, **more)

    def on_pieces(*qkv):
        spread = (each[0, np.where(real, pieces.index_in_row, 0)] for each in qkv)
        out = layout.per_device(ring, jax.P("context"), jax.P("context"))(*spread, *pieces[2:4], pieces.index_in_row)
        return out[real][np.argsort(pieces.index_in_row[real])][None]

    out, gradients = jax.jit(lambda *qkv: (lambda y, pull: (y, pull(d_out)))(*jax.vjp(on_pieces, *qkv)))(q, k, v)
    for ours, theirs in zip((out, *gradients), (expected, *backward(d_out)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_the_pieces_of_a_causal_row_have_equal_work():
    (microbatch,) = Packer(1, 1024, pieces_per_row=4).pack(
        [(TokenSequence(np.zeros(1025, np.int32), np.arange(1025) > 0),)]
    )
    assert len({int((piece.index_in_row + 1).sum()) for piece in microbatch.rows}) == 1


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"fsdp": -1, "tensor": 3}, "This would do: mesh.tensor=1, 2, 4 or 8"),
        ({"fsdp": 2, "context": 8}, "This would do: mesh.fsdp=1; or mesh.context=4"),
        ({"fsdp": -1, "data": -1}, "only one may be -1"),
        ({"fsdp": 8, "rules": {"embd": ()}}, "Did you mean embed"),
        ({"fsdp": 8, "rules": {"embed": "fspd"}}, "Did you mean fsdp"),
        ({"fsdp": 8, "rules": {"heads": ("fsdp",)}}, "gives fsdp to more than one"),
        ({"tensor": 8, "rules": {"experts": ("tensor",)}}, "must then split rows"),
    ],
)
def test_a_mesh_that_cannot_work_says_what_would(sizes, message):
    with pytest.raises(UserError, match=message):
        abstract_layout(sizes, 8, "cpu")


@pytest.mark.parametrize(
    ("axis", "message"),
    [("stage", "2 layers. Use 1 or 2"), ("tensor", "4 attention heads. Use 1, 2 or 4"), ("expert", "6 experts")],
)
def test_a_size_that_does_not_divide_the_model_is_named(settings, tmp_path, axis, message):
    settings["model.source"] = str(write_model(tmp_path / "moe", "mixtral", num_local_experts=6))
    with pytest.raises(UserError, match=f"mesh.{axis}=8 does not divide the model's {message}"):
        run(settings | {f"mesh.{axis}": 8}, 8)
