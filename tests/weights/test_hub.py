"""Models come from a mirror of the hub that serves files by name and no listings."""

import json
import shutil
import threading

import numpy as np
import peft
import pytest
import torch
from bucket import NAME, serve
from hub_mirror import Mirror
from huggingface_hub import constants
from safetensors.torch import load_file
from tiny import flags, script, their_model

from meshlm.configs.loading import load_config
from meshlm.serving.torch_backend import load_torch_backend
from meshlm.weights.hub import Unreachable, locate
from meshlm.weights.sources import open_source
from meshlm.weights.tokenizer_files import find_tokenizer, source_tokenizer
from meshlm.weights.weight_files import open_tensors, pending_download_bytes

GATED = 401, {"X-Error-Code": "GatedRepo"}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """This process and the scripts that it starts use the mirror, with an empty cache."""
    with Mirror() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()
    assert not [path for _, path in server.requests if path.startswith("/api/models")], "a listing was asked for"


@pytest.fixture(scope="module")
def sharded(llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("hub") / "sharded")
    (folder / "model.safetensors").unlink()
    their_model(llama).save_pretrained(folder, max_shard_size="60KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return folder


def shard_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def assert_has_weights_of(source, llama):
    actual = open_tensors(locate(source, "model"), lambda name: False)
    expected = load_file(llama / "model.safetensors")
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(actual[name].read(), tensor.numpy())


@pytest.mark.parametrize("layout", ["one file", "shards", "one .bin", ".bin shards"])
def test_weights_are_fetched_by_name(mirror, llama, sharded, tmp_path, layout):
    folder = shutil.copytree(sharded if "shards" in layout else llama, tmp_path / "model")
    if ".bin" in layout:
        for file in folder.glob("model*"):
            renamed = folder / ("pytorch_" + file.name.replace(".safetensors", ".bin"))
            if file.suffix == ".json":
                renamed.write_text(file.read_text().replace('"model-', '"pytorch_model-').replace("safetensors", "bin"))
            else:
                torch.save(load_file(file), renamed)
            file.unlink()
    (folder / "consolidated.safetensors").write_text("another format of the same weights")
    mirror.publish("some/model", folder)
    assert_has_weights_of("some/model", llama)
    assert "consolidated.safetensors" not in mirror.downloads()


def test_shards_are_downloaded_side_by_side(mirror, llama, sharded):
    barrier = threading.Barrier(2, timeout=10)

    def wait_for_the_other(method, name):
        if method == "GET" and name.startswith(("model-00001", "model-00002")):
            barrier.wait()

    mirror.publish("some/model", sharded)
    mirror.intercept = wait_for_the_other
    assert_has_weights_of("some/model", llama)
    assert not barrier.broken


def test_a_repository_of_only_a_tokenizer_gives_its_templates(mirror, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("config.json", "model*"))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("with tools")
    (folder / "chat_template.jinja").write_text("plain")
    mirror.publish("some/tokenizer", folder)
    tokenizer, messages = find_tokenizer(locate("some/tokenizer", "tokenizer")), [{"role": "user", "content": "Hi"}]
    assert tokenizer.template().render(messages, False) == "plain"
    assert tokenizer.template([{"name": "tool"}]).render(messages, False) == "with tools"


def test_a_peft_adapter_and_its_base_are_fetched_by_name(mirror, llama, tmp_path):
    model = peft.get_peft_model(their_model(llama), peft.LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "some/base"}))
    mirror.publish("some/adapter", tmp_path / "adapter")
    commit = mirror.publish("some/base", llama)
    source = open_source("some/adapter")
    assert source.adapter.base.identity == f"some/base@{commit}"
    assert source_tokenizer(source).chat_template
    assert pending_download_bytes(source.repository) == 0
    assert pending_download_bytes(source.adapter.base.repository) == shard_bytes(llama)


def test_the_torch_backend_fetches_by_name(mirror, sharded):
    mirror.publish("some/model", sharded)
    load_torch_backend(load_config(overrides={"model.source": "some/model", "serve.backend": "torch"}))


@pytest.mark.parametrize("failure", ["offline", "down", "gated"])
def test_a_full_cache_needs_no_hub_and_a_partial_one_says_why(mirror, llama, sharded, monkeypatch, failure):
    commit = mirror.publish("some/model", sharded)
    mirror.publish("some/other", sharded)
    assert source_tokenizer(open_source("some/model")) and source_tokenizer(open_source("some/other"))
    assert_has_weights_of("some/model", llama)
    mirror.intercept = lambda method, name: GATED if failure == "gated" else (503, {})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    for name in ("some/model", f"some/model@{commit}"):
        source = open_source(name)
        assert source_tokenizer(source).chat_template and pending_download_bytes(source.repository) == 0
        assert_has_weights_of(name, llama)
    with pytest.raises(Unreachable, match=r"cached copy of some/other is not complete.*HF_TOKEN"):
        pending_download_bytes(open_source("some/other").repository)


def test_a_refused_file_does_not_pass_for_a_missing_one(mirror, llama):
    mirror.publish("some/model", llama)
    mirror.intercept = lambda method, name: (403, {}) if name == "chat_template.jinja" else None
    with pytest.raises(Unreachable, match="HTTP 403"):
        source_tokenizer(open_source("some/model"))


def test_pending_bytes_are_found_without_downloading_weights(mirror, llama, sharded):
    mirror.publish("some/model", sharded)
    repository = locate("some/model", "model")
    assert pending_download_bytes(repository) == shard_bytes(sharded)
    assert not [name for name in mirror.downloads() if name.endswith(".safetensors")]
    (first,) = repository.fetch([min(sharded.glob("*.safetensors")).name])
    assert pending_download_bytes(repository) == shard_bytes(sharded) - first.stat().st_size
    assert_has_weights_of("some/model", llama)
    mirror.publish("some/model", sharded)  # a new commit of the same weights
    assert pending_download_bytes(locate("some/model", "model")) == 0
    assert pending_download_bytes(locate(str(sharded), "model")) == 0


@pytest.mark.parametrize(
    "refused, answer, message",
    [
        ("", GATED, r"some/model is gated.*HF_TOKEN"),
        ("", (404, {}), r"did not give some/model \(HTTP 404\). Check the name"),
        ("model", GATED, r"some/model is gated.*HF_TOKEN"),
        ("model-00002", GATED, r"some/model is gated.*HF_TOKEN"),
        ("model-00002", (404, {}), "lists model-00002.*Use a complete copy"),
        ("model", (404, {}), "has no weights"),
    ],
)
def test_gated_or_missing_weights_are_named_before_any_download(mirror, sharded, refused, answer, message):
    mirror.publish("some/model", sharded)
    mirror.intercept = lambda method, name: answer if name.startswith(refused) else None
    with pytest.raises(Unreachable, match=message):
        pending_download_bytes(locate("some/model", "model"))


@pytest.mark.slow
def test_pending_bytes_of_a_folder_in_a_bucket(sharded):
    code = f"""
from meshlm.weights.hub import locate
from meshlm.weights.weight_files import fetch_weights, pending_download_bytes
repository = locate("gs://{NAME}/model", "model.source")
assert pending_download_bytes(repository) == {shard_bytes(sharded)}
assert not list(repository.folder.glob("*.safetensors"))
assert sum(file.stat().st_size for file in fetch_weights(repository)) == {shard_bytes(sharded)}
assert pending_download_bytes(repository) == 0
"""
    with serve() as bucket:
        for file in sharded.iterdir():
            bucket.put(f"model/{file.name}", file.read_bytes())
        script("-c", code, **bucket.environment)


@pytest.mark.slow
def test_training_takes_all_files_from_one_commit_while_the_branch_moves(mirror, sharded, settings, tmp_path):
    ruined = shutil.copytree(sharded, tmp_path / "ruined")
    for file in ruined.iterdir():
        file.write_text("not what the first commit held")
    commit = mirror.publish("some/model", sharded)

    def move_the_branch(method, name):
        if (method, name) == ("GET", "config.json"):
            mirror.publish("some/model", ruined)

    mirror.intercept = move_the_branch
    script("train.py", *flags(settings | {"model.source": "some/model", "train.steps": 1}))
    assert mirror.branches["some/model"] != commit
    (snapshot,) = (tmp_path / "cache" / "models--some--model" / "snapshots").iterdir()
    assert snapshot.name == commit and shard_bytes(snapshot) == shard_bytes(sharded)
