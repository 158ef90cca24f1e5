"""gs:// paths, against a stand-in server. The clients run in other processes, which know only that server."""

import json

import numpy as np
import pytest
from bucket import NAME, serve
from tiny import column, flags, our_logits, random_tokens, run, script

pytestmark = pytest.mark.slow
URL = f"gs://{NAME}"

LEASES = f"""
import time
import pytest
from meshlm import storage
from meshlm.training.saving import folder_lock
folder_lock.LEASE_SECONDS = 1.5
folder = storage.path("{URL}/run", "run_dir")
first = folder_lock.lock(folder)
with pytest.raises(folder_lock.LockTaken):
    folder_lock.lock(folder)
first.release()

began = time.monotonic()
frozen = folder_lock.lock(folder)
assert time.monotonic() - began < 1  # a released lock is free at once
frozen._released.set()  # its renewals end, as if it were killed or suspended
heir = folder_lock.lock(folder)
assert time.monotonic() - began > 1.5 and heir.is_held() and not frozen.is_held()
frozen.release()
assert (folder / folder_lock.LOCK_FILE).exists()
"""

READING = f"""
import pytest
from meshlm.errors import UserError
from meshlm.inputs.sources import DataSource
from meshlm.weights.sources import open_source
def read_records(source):
    return [record for _, record in DataSource(source, "data.train", "train").records()]
def texts(source):
    return "".join(record.values["text"] for record in read_records("{URL}/" + source))
assert texts("data/a.jsonl") == "a"
assert texts("data") == texts("data/") == texts("data/**") == "abc"
assert texts("data/*.jsonl") == "ab"
with pytest.raises(UserError, match="no data files"):
    texts("dat")
with pytest.raises(UserError, match="gs://another cannot be opened"):
    read_records("gs://another/a.jsonl")
with pytest.raises(UserError, match="there is no folder"):
    open_source("{URL}/model")
"""


@pytest.fixture
def bucket():
    with serve() as bucket:
        yield bucket


def test_a_lease_keeps_others_out_until_its_holder_falls_silent(bucket):
    script("-c", LEASES, **bucket.environment)


def test_files_folders_and_globs_are_read(bucket):
    for name in ("a.jsonl", "b.jsonl", "more/c.jsonl", ".hidden/d.jsonl", "README.txt"):
        bucket.put(f"data/{name}", json.dumps({"text": name[-7]}).encode())
    script("-c", READING, **bucket.environment)


def test_a_run_in_a_bucket_resumes_past_damage_and_converts(bucket, settings, llama, pairs, tmp_path):
    settings |= {"train.steps": 6, "checkpoint.every": 2}
    unbroken = run(settings)
    for file in llama.iterdir():
        bucket.put(f"model/{file.name}", file.read_bytes())
    bucket.put("pairs.jsonl", pairs.read_bytes())
    remote = settings | {"run_dir": f"{URL}/run", "model.source": f"{URL}/model", "data.train": f"{URL}/pairs.jsonl"}
    script("train.py", *flags(remote | {"train.steps": 4}), **bucket.environment)

    bucket.put("run/checkpoints/4/optimizer/manifest.ocdbt", b"garbled")
    bucket.put("run/checkpoints/5/params/_METADATA", b"{}")  # as if killed while saving
    output = script("train.py", *flags(remote), **bucket.environment)
    assert "step 4 is damaged" in output and "Resuming from step 2" in output
    assert bucket.objects["run/damaged/4/optimizer/manifest.ocdbt"][0] == b"garbled"
    assert {name.split("/")[2] for name in bucket.objects if name.startswith("run/checkpoints/")} == {"4", "6"}
    assert "run/.lock" not in bucket.objects and any(name.startswith("run/tensorboard/") for name in bucket.objects)
    lines = [json.loads(line) for line in bucket.objects["run/metrics.jsonl"][0].splitlines()]
    np.testing.assert_allclose(column(lines), column(unbroken), atol=1e-6)

    script("convert.py", f"--model={URL}/run", f"--output={tmp_path / 'hf'}", **bucket.environment)
    assert (tmp_path / "hf" / "tokenizer.json").exists()
    tokens = random_tokens()
    np.testing.assert_allclose(our_logits(tmp_path / "hf", tokens), our_logits(settings["run_dir"], tokens), atol=1e-5)
