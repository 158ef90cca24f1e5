"""--plan and --autofit. The slow tests run the TPU compiler, on toy sizes."""

import json
import os
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import flags, script

from meshlm.chips import TPUS, peak_flops
from meshlm.configs.loading import load_config
from meshlm.configs.presets import PRESETS
from meshlm.errors import UserError
from meshlm.planning import autofit, hlo, planner
from meshlm.planning.compilation import _copy_of_stderr, compile_and_read, gathered_whole
from meshlm.planning.topologies import find_topology
from meshlm.runtime import compiler_options
from meshlm.sharding import make_layout
from meshlm.weights.hub import Unreachable

TOY = dict(
    model_type="llama", vocab_size=1024, hidden_size=256, intermediate_size=512, num_hidden_layers=2,
    num_attention_heads=2, num_key_value_heads=2, head_dim=128, max_position_embeddings=256,
)  # fmt: skip
WEIGHTS_8B = 8.03e9
BAD_RESHARDING = """
import jax, train
from meshlm.planning import compilation, topologies
mesh = topologies.find_topology("v5e-8").layout({"data": 2, "fsdp": 2, "tensor": 2}).mesh
before, after = jax.NamedSharding(mesh, jax.P(None, None, "fsdp")), jax.NamedSharding(mesh, jax.P(("data", "fsdp")))
abstract = jax.ShapeDtypeStruct((8, 128, 1024), "float32", sharding=before)
print("found:", compilation.compile_and_read(jax.jit(lambda x: 2 * x, out_shardings=after).lower(abstract)).involuntary)
"""


@pytest.fixture
def configure(tmp_path):
    base = {"run_dir": str(tmp_path), "model.preset": "llama3.1-8b", "data.max_length": 4096, "train.batch_size": 16}
    return lambda **changes: load_config(overrides=base | {k.replace("__", "."): v for k, v in changes.items()})


@pytest.mark.parametrize(
    ("name", "grid", "devices"),
    [
        ("v4-8", (2, 2, 1), 4),
        ("v5litepod-16", (4, 4), 16),
        ("v5p:4x4x12", (4, 4, 12), 192),
        ("TPU7x-16", (2, 2, 2), 16),
        ("2xv5e-16", (4, 4), 32),
        ("a100-40gb-16", (16,), 16),
    ],
)
def test_names_of_topologies(name, grid, devices):
    topology = find_topology(name)
    assert (topology.grid, topology.device_count) == (grid, devices)


@pytest.mark.parametrize("name", ["", "v9-8", "v5e-12", "v5p-1", "v5p:4x4", "v5e:0x4", "h100", "h100-0", "0xv5e-8"])
def test_a_wrong_name_is_the_users_mistake(name):
    with pytest.raises(UserError, match="There is no slice"):
        find_topology(name)


def test_hosts_are_counted_as_cloud_tpu_builds_them():
    hosts = {"v5e-1": 1, "v5e-8": 1, "v6e-8": 1, "v6e-16": 4, "v6e-256": 64, "2xv5e-8": 2, "2xv5e-16": 8, "v4-8": 1}
    hosts |= {"v5p-16": 2, "v5p:4x4x4": 16, "tpu7x-16": 2, "t4-1": 1, "h100-8": 1, "h100-12": 2}
    assert {name: find_topology(name).hosts for name in hosts} == hosts


def test_peak_flops_by_device_kind():
    kinds = ("TPU v5 lite", "TPU v5", "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3", "TPU v4 lite", "cpu")
    assert [peak_flops(kind) for kind in kinds] == [197e12, 459e12, 312e12, 989e12, None, None]
    kinds = ("NVIDIA L4", "Tesla T4", "NVIDIA A10G", "NVIDIA GeForce RTX 4090", "NVIDIA L40S")
    assert [peak_flops(kind) for kind in kinds] == [121e12, 65e12, 70e12, 165e12, None]


def test_a_gpus_plan_is_an_estimate(configure, tmp_path, caplog):
    caplog.set_level("INFO", "meshlm")
    result = planner.plan(configure(), "h100-8")
    assert result == json.loads((tmp_path / "plan.json").read_text())
    assert result["fits"] and result["memory_by"] == "estimate" and result["collectives"] is None
    assert "an analytic estimate" in caplog.text and "Roofline estimate" in caplog.text
    assert result["bytes_per_device"]["optimizer"] == pytest.approx(WEIGHTS_8B, rel=0.01)
    assert result["flops_per_step"] == pytest.approx(16 * 4096 * (6 * 7.5e9 + 6 * 32 * 4096 * 4096), rel=0.01)
    # Two microbatches each gather the weights twice, in bfloat16. Full remat spends a quarter of the arithmetic.
    assert result["estimate"]["sent_bytes"]["weights"] == pytest.approx(2 * 2 * 2 * WEIGHTS_8B * 7 / 8, rel=0.01)
    assert 0.7 < result["estimate"]["mfu"] <= 0.75


def test_what_is_offloaded_is_counted_on_the_host(configure):
    kept = planner.plan(configure(), "h100-8")
    moved = planner.plan(configure(optimizer__offload=True, model__offload=True), "h100-8")
    host = moved["host_bytes_per_device"]
    assert host == {"optimizer": 2 * kept["bytes_per_device"]["weights"], "activations": 32 * 4096 * 4096 * 2}
    assert kept["peak_bytes_per_device"] - moved["peak_bytes_per_device"] == sum(host.values())


def test_autofit_recomputes_less_where_there_is_room_and_its_flags_give_its_plan(configure):
    result = autofit.autofit(configure(), "b200-2")
    assert result["fits"] and result["remat"] in ("none", "minimal")
    settings = dict(flag.removeprefix("--config.").split("=") for flag in result.pop("flags").split())
    assert planner.plan(configure(**settings), "b200-2") == result


def test_autofit_says_when_nothing_fits(configure):
    with pytest.raises(UserError, match=r"No setting fits a100-1\. The one with the least memory needs about"):
        autofit.autofit(configure(), "a100-1")


def test_autofit_goes_on_to_a_leaner_setting_when_the_compiler_disagrees(configure, monkeypatch):
    peaks = []

    def larger_temporaries(program, topology, *rest):
        result = planner.make_plan(program, topology, *rest)
        peaks.append(result["peak_bytes_per_device"] + result["bytes_per_device"]["activations and temporaries"] * 3)
        return result | {"peak_bytes_per_device": peaks[-1], "fits": peaks[-1] <= topology.memory_limit}

    monkeypatch.setattr(autofit, "make_plan", larger_temporaries)
    assert autofit.autofit(configure(), "b200-2")["fits"]
    assert len(peaks) > 1 and peaks == sorted(peaks, reverse=True)


def test_the_compilers_messages_are_read_and_passed_on(capfd):
    with _copy_of_stderr() as copy:
        os.write(2, b"a warning")
    assert copy.getvalue() == capfd.readouterr().err == "a warning"


def test_one_layers_heads_are_not_taken_for_all_layers():
    shape = (32, 4096, 4096)
    sharding = find_topology("h100-64").layout({"fsdp": -1}).sharding(shape, (None, "embed"))
    params = {"blocks.0.out": jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)}

    def found(*shape):
        return bool(gathered_whole([hlo.Collective("all-gather", (hlo.HloArray(shape, 0),), 1, True)], params))

    assert found(32, 4096, 4096) and found(1, 32, 4096, 4096) and found(32, 512, 4096)
    assert not found(1, 4096, 4096) and not found(32, 128, 4096)


def scanned(layout, gather_first=False):
    """Three layers with FSDP, as the compiler makes them, and their weights."""
    abstract = jax.ShapeDtypeStruct(
        (3, 256, 128), jnp.float32, sharding=layout.sharding((3, 256, 128), (None, "embed"))
    )
    rows = jax.ShapeDtypeStruct((1024, 256), jnp.float32, sharding=layout.sharding((1024, 256), ("batch",)))

    def layer(x, weight):
        weight = layout.constrain(weight)
        return layout.constrain(jnp.tanh(x @ weight) @ weight.T, "batch"), None

    def model(weights, x):
        weights = jax.lax.optimization_barrier(layout.constrain(weights)) if gather_first else weights
        return jax.lax.scan(layer, x, weights)[0]

    lowered = jax.jit(model, compiler_options=compiler_options(layout)).lower(abstract, rows)
    return compile_and_read(lowered), {"blocks.0.weight": abstract}


def test_nested_loops_multiply_a_collective_and_an_unknown_one_is_marked():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))

    def read(trips):
        def inner(_, x):
            return jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.psum(jnp.sin(x), "x"), x)

        def outer(x, count):
            return jax.lax.fori_loop(0, trips or count, inner, x)

        program = jax.shard_map(outer, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        text = jax.jit(program).lower(jnp.ones(8), 3).compile().as_text()
        return [(each.kind, each.runs, each.bytes, each.exact) for each in hlo.collectives(text)]

    assert read(3) == [("all-reduce", 15, 32, True)]
    assert read(None) == [("all-reduce", 5, 32, False)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v4-8", "v5e-4", "v5p-8", "v6e-4", "tpu7x-8", "2xv5e-4"])
@pytest.mark.optimized
@pytest.mark.sampled(2)
@pytest.mark.tpu_compiler
def test_each_generation_compiles_with_its_flags(name, capfd):
    topology = find_topology(name)
    layout = topology.layout({"fsdp": -1})
    assert layout.mesh.size == topology.device_count
    assert peak_flops(layout.mesh.devices.flat[0].device_kind) == TPUS[topology.generation].flops
    compilation, params = scanned(layout)
    gathers = [each for each in compilation.collectives if each.kind == "all-gather"]
    assert sum(each.runs for each in gathers) == 3 and all(each.exact for each in gathers)
    assert "flag_utils" not in capfd.readouterr().err  # the compiler has nothing against the flags
    assert not compilation.involuntary and not gathered_whole(gathers, params)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.tpu_compiler
def test_a_gather_of_all_layers_is_found():
    compilation, params = scanned(find_topology("v5e-4").layout({"fsdp": -1}), gather_first=True)
    assert gathered_whole(compilation.collectives, params) == ["blocks.0.weight"]


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.tpu_compiler
def test_an_involuntary_rematerialization_is_found():
    output = script("-c", BAD_RESHARDING)  # a new process, as the TPU library settles where it logs when it is loaded
    assert "found: True" in output and "Involuntary full rematerialization" in output
    assert "shardy_xla_pass" not in output


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.tpu_compiler
def test_a_program_that_the_compiler_refuses_has_a_size():
    abstract = jax.ShapeDtypeStruct(
        (4096, 1024, 1024), jnp.float32, sharding=find_topology("v5e-1").layout({}).sharding()
    )
    compilation = compile_and_read(jax.jit(jnp.sin).lower(abstract))
    assert compilation.collectives is None and compilation.peak == 32 * 2**30


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.tpu_compiler
def test_the_compiler_keeps_what_is_offloaded_off_the_chip(configure, monkeypatch):
    monkeypatch.setitem(PRESETS, "toy", TOY)
    settings = dict(model__preset="toy", data__max_length=256, train__batch_size=1)
    result = planner.plan(configure(**settings, optimizer__offload=True, model__offload=True), "v5e-1")
    device, host = result["bytes_per_device"], result["host_bytes_per_device"]
    assert device["optimizer"] <= 8 and host["optimizer"] == 2 * device["weights"]
    assert host["activations"] >= 2 * 256 * 256 * 2


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.tpu_compiler
def test_autofit_through_the_script(tmp_path):
    start = f"import train, meshlm.configs.presets as p; p.PRESETS['toy'] = {TOY}; train.run()"
    settings = {"run_dir": tmp_path, "model.preset": "toy", "data.max_length": 256, "train.batch_size": 16}
    output = script("-c", start, "--plan=v5e-4", "--autofit", *flags(settings))
    result = json.loads((tmp_path / "plan.json").read_text())
    assert result["fits"] and result["memory_by"] == "compiler" and result["attention"] == "flash"
    assert result["flags"] in output.splitlines()[-1] and "Roofline estimate" in output
    assert result["collectives"] and all(each["exact"] for each in result["collectives"].values())
    assert result["involuntary_rematerialization"] is result["gathers_all_layers"] is False


def test_a_teacher_out_of_reach_is_planned_by_its_preset(configure, monkeypatch):
    def unreachable(*_):
        raise Unreachable("gated")

    monkeypatch.setattr("meshlm.training.models.open_source", unreachable)
    settings = {"objective__name": "distill", "objective__teacher": "org/teacher"}
    models = planner.open_sources(configure(**settings, objective__teacher_preset="llama2-7b"))
    assert (models.source.arch.mlp_size, models.reference.arch.mlp_size) == (14336, 11008)
    with pytest.raises(Unreachable):
        planner.open_sources(configure(**settings))


@pytest.fixture
def no_libtpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)


def test_a_tpus_plan_without_the_compiler_is_labelled_an_estimate(configure, no_libtpu, caplog):
    caplog.set_level("INFO", "meshlm")
    result = planner.plan(configure(), "v6e-8")
    assert (result["fits"], result["memory_by"], result["attention"]) == (True, "estimate", "flash")
    assert result["bytes_per_device"]["optimizer"] == pytest.approx(WEIGHTS_8B, rel=0.01)
    assert "an analytic estimate" in caplog.text and 'pip install "jax[tpu]"' in caplog.text
    assert not planner.plan(configure(), "v5e-4")["fits"]


def test_autofit_for_a_tpu_without_the_compiler_leaves_a_margin(configure, no_libtpu):
    result = autofit.autofit(configure(), "v5p:2x1x1")
    assert result["memory_by"] == "estimate"
    assert result["peak_bytes_per_device"] <= 0.9 * result["limit_bytes_per_device"]


@pytest.mark.parametrize("sizes", [{"fsdp": -1}, {"fsdp": -1, "tensor": 2}, {"data": 4, "fsdp": -1}, {"fsdp": 8}])
def test_an_estimate_lays_the_mesh_over_slices_as_real_devices_get_it(sizes, no_libtpu, monkeypatch):
    def shape(lay_out):
        try:
            return dict(lay_out().mesh.shape)
        except UserError as error:
            return str(error)

    def hybrid_mesh(within, across, *_, **__):
        return np.reshape(jax.devices(), np.multiply(within, across))

    monkeypatch.setattr("jax.experimental.mesh_utils.create_hybrid_device_mesh", hybrid_mesh)
    devices = [types.SimpleNamespace(platform="tpu", slice_index=index // 4) for index in range(8)]
    assert shape(lambda: find_topology("2xv5e-4").layout(sizes)) == shape(lambda: make_layout(sizes, devices))


def test_a_t4s_plan_counts_bfloat16_at_the_float32_rate_and_says_so(configure):
    half, brain = (planner.plan(configure(model__dtype=dtype), "t4-8") for dtype in ("float16", "auto"))
    assert brain["estimate"]["compute_seconds"] == pytest.approx(half["estimate"]["compute_seconds"] * 65 / 8.1)
    assert "model.dtype=float16" in brain["notes"][0] and not half["notes"]
    assert half["attention"] == "blockwise" and planner.plan(configure(), "l4-8")["attention"] == "triton"
