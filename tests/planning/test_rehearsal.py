"""`--rehearse`, as a user runs it, and the small job that it makes."""

import json
import shutil
from pathlib import Path

import pytest
import trl
from recipe_data import write_like
from tiny import flags, script, write_model
from tiny_tokenizer import write_tokenizer

from meshlm.configs.loading import load_config
from meshlm.configs.presets import PRESETS
from meshlm.errors import UserError
from meshlm.planning.full_size_checks import FullSizeChecks
from meshlm.planning.small_model import small_fields
from meshlm.planning.topologies import find_topology
from meshlm.weights.family import read_architecture
from meshlm.weights.sources import open_preset

CHECKS = ("Config", "Memory", "Models", "Run folder", "Data", "Disk", "Train", "Resume", "Export")


def verdicts(output):
    screen = output.partition("Rehearsal for")[2]
    return {line[10:21].strip(): line[:10].strip() for line in screen.splitlines() if line[10:21].strip() in CHECKS}


def rehearse(recipe, slice_name, settings, fails=False):
    return script(
        "train.py", f"--config=configs/{recipe}.py", f"--rehearse={slice_name}", *flags(settings), fails=fails
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "slice_name", "changes", "mesh"),
    [
        ("llama8b_dpo", "v6e-16", {}, "fsdp=4"),
        ("llama405b_pretrain", "v5p-512", {"data.max_length": 256, "train.batch_size": 4}, "fsdp=2 tensor=2"),
        ("llama8b_128k", "v5p-32", {"data.max_length": 4096, "train.batch_size": 2}, "context=2"),
        ("mixtral_sft", "v5p-16", {}, "expert=2"),
        ("llama8b_sft", "2xv5e-16", {"mesh.stage": 2}, "data=2 stage=2 fsdp=2"),
        pytest.param("llama8b_grpo", "v5p-16", {}, "fsdp=4", marks=pytest.mark.exhaustive),
        pytest.param("llama8b_qlora", "h100-16", {}, "fsdp=4", marks=pytest.mark.exhaustive),
        pytest.param("llama8b_distill", "v5p-16", {}, "fsdp=4", marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_recipe_is_rehearsed_on_two_processes_in_bfloat16(recipe, slice_name, changes, mesh, llama, tmp_path):
    shipped, model = load_config(recipe), tmp_path / "model"
    if recipe == "mixtral_sft":
        write_model(model, "mixtral", num_local_experts=8)
    else:
        shutil.copytree(llama, model)
    if recipe == "llama8b_dpo":
        write_tokenizer(model, (Path(trl.__file__).parent / "chat_templates" / "llama3_1.jinja").read_text(), True)
    settings = {
        "run_dir": tmp_path / "run",
        "model.source" if shipped.model.source else "tokenizer.source": model,
        "data.train": write_like(shipped.data.train, tmp_path / "train.parquet"),
        **({"objective.teacher": model} if shipped.objective.teacher else {}),
        **({} if shipped.model.source else {"model.fields.vocab_size": 384}),
    }
    output = rehearse(recipe, slice_name, settings | changes)
    assert verdicts(output) == dict.fromkeys(CHECKS, "pass") and output.count("The job would run.") == 1
    assert f"A small model on 2 process(es), {mesh}," in output
    kernel = "triton" if slice_name.startswith("h100") else "flash"
    assert f"in bfloat16, with {kernel} attention" in " ".join(output.partition("pass    Train")[2].split())
    assert "data.train: 256 rows, 0 cut, 0 dropped" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_bad_last_row_and_a_run_folder_on_the_boot_disk_are_both_named(llama, tmp_path):
    data = write_like("HuggingFaceH4/ultrafeedback_binarized", tmp_path / "pairs.jsonl")
    with data.open("a") as file:
        print(json.dumps({"prompt": "What", "chosen": "blue"}), file=file)
    output = rehearse("llama8b_dpo", "v6e-16", {"model.source": llama, "data.train": data}, fails=True)
    failed = dict.fromkeys(("Run folder", "Data", "Train"), "FAIL")
    assert verdicts(output) == dict.fromkeys(CHECKS, "pass") | failed | {"Resume": "not run", "Export": "not run"}
    screen = " ".join(output.partition("Rehearsal for")[2].split())
    assert f"FAIL Data {data}, line 257:" in screen and "gs://BUCKET/PATH" in screen
    assert "The job would not run" in screen


@pytest.mark.slow
def test_a_mistake_that_only_the_real_script_finds_fails_the_rehearsal(llama, pairs, tmp_path):
    settings = {"run_dir": tmp_path, "model.source": llama, "data.train": pairs, "log.histograms": "no_such_weight"}
    output = rehearse("llama8b_dpo", "v6e-8", settings, fails=True)
    assert [name for name, verdict in verdicts(output).items() if verdict == "FAIL"] == ["Train"]
    assert "FAIL    Train      log.histograms" in output


def test_the_8b_recipe_is_refused_a_tpu_vms_own_disk_and_a_slice_that_is_too_small(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def checks(slice_name, **changes):
        overrides = {"model.source": "", "tokenizer.source": str(llama), "train.steps": 478} | changes
        return FullSizeChecks(load_config("llama8b_dpo", overrides), find_topology(slice_name))

    with pytest.raises(UserError, match=r"305\.2 GB on a TPU VM's boot disk.*3 checkpoint\(s\) of 96\.4 GB.*gs://"):
        checks("v6e-8").check_disk()
    assert "305.2 GB in run_dir" in checks("v6e-8", run_dir="/mnt/shared/dpo").check_disk()
    with pytest.raises(UserError, match=r"of 16\.9 GB a device"):
        checks("v5e-4").check_memory()


def test_held_out_data_that_the_job_needs_is_not_made_up():
    config = load_config("llama8b_dpo", {"model.source": "", "checkpoint.best": "eval_loss"})
    with pytest.raises(UserError, match=r"checkpoint\.best needs data\.eval"):
        FullSizeChecks(config, find_topology("v6e-8")).check_config()


def test_every_preset_shrinks_and_keeps_its_kinds_of_layer():
    def kinds(arch):
        layers = range(arch.num_layers)
        return {(arch.windows[n % len(arch.windows)], bool(arch.experts_in(n))) for n in layers}, set(arch.ropes)

    for name in PRESETS:
        source = open_preset(name)
        small = read_architecture(source.config | small_fields(source), name)[1]
        assert (small.hidden_size, small.num_heads, small.head_dim) == (64, 4, 16), name
        assert small.num_layers <= 6 and small.mlp_size <= 256 and (not small.experts or small.experts.count <= 8), name
        assert small.vocab_size == source.arch.vocab_size and kinds(small) == kinds(source.arch), name
        assert (small.num_kv_heads < small.num_heads) == (source.arch.num_kv_heads < source.arch.num_heads), name
