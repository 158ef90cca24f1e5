"""A run, an adapter and a batch job keep to the weights and the history that they had."""

import contextlib
import errno
import json
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from bucket import NAME, serve
from test_batch import Scripted
from tiny import script

import meshlm
from meshlm import hosts, storage
from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.serving.batch import BatchJob
from meshlm.serving.engine.config import EngineConfig
from meshlm.training.saving import shared_folder
from meshlm.training.saving.run_folder import RunFolder
from meshlm.weights import file_fingerprints
from meshlm.weights.checkpoints import Checkpoints, saved_steps
from meshlm.weights.selection import plan_weights
from meshlm.weights.sources import open_source
from meshlm.weights.tokenizer_files import source_tokenizer


def go_on(folder, source, *steps, scores=None, **settings):
    """Does to a run folder what training does, without compiling a step. Step N's weights are the source's plus N."""
    config = load_config(overrides={"run_dir": str(folder), "model.source": str(source), **settings})
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((run_folder := RunFolder(config)).release)
        opened = open_source(str(folder if run_folder.step else source))
        plan = plan_weights(
            opened, lora_config=config.lora, quant=config.quant, prune=config.prune, freeze="", decayed=""
        )
        run_folder.claim(opened, source_tokenizer(opened), {}, plan)
        specs = opened.specs
        if plan.lora:
            specs = plan.lora.specs(specs) | {name: specs[name] for name in plan.lora.whole}
        saver = cleanup.enter_context(contextlib.closing(Checkpoints(folder, config.checkpoint.keep)))
        for step in steps:
            params = {name: jnp.asarray(np.full(spec.shape, step, np.float32)) for name, spec in specs.items()}
            saver.save(step, {"score": scores[step], "ranked": True} if scores else {}, params=params)
    return folder


def step_in(source):
    return int(source.weights.read("norm.weight", (), np.dtype("float32"))[0])


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def base_run(llama, tmp_path_factory):
    return go_on(tmp_path_factory.mktemp("runs") / "a", llama, 1, 2, scores={1: 0.5, 2: 0.7})


@pytest.fixture
def a(base_run, tmp_path):
    """A run with the steps 1 and 2, of which the first is the best."""
    return shutil.copytree(base_run, tmp_path / "a")


@pytest.mark.parametrize(("spelling", "step"), [("", 2), ("@best", 1)])
def test_an_adapter_opens_and_resumes_after_its_base_has_gone_on(llama, a, tmp_path, spelling, step):
    adapter = go_on(tmp_path / "adapter", f"{a}{spelling}", 1, **{"lora.rank": 2})
    peft = meshlm.load(adapter).export(tmp_path / "peft", to="peft")
    go_on(a, llama, 3, 4)
    assert saved_steps(a) == [step, 3, 4]
    assert step_in(open_source(str(adapter))) == step_in(open_source(str(peft))) == step
    go_on(adapter, f"{a}{spelling}", **{"lora.rank": 2})
    assert step_in(open_source(str(adapter))) == step


def test_an_adapter_copies_a_base_that_it_cannot_tell_to_keep_its_step(a, tmp_path, monkeypatch):
    def read_only(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("meshlm.weights.folder_description.keep_step", read_only)
    adapter = go_on(tmp_path / "adapter", a, 1, **{"lora.rank": 2})
    shutil.rmtree(a)
    assert step_in(open_source(str(adapter))) == 2

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(UserError, match="peft could not be written: File too large"):
            meshlm.load(adapter).export(tmp_path / "peft", to="peft")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [adapter]


def test_a_lower_keep_deletes_nothing_that_the_earlier_one_kept(llama, a):
    go_on(a, llama, 3, **{"checkpoint.keep": 0})
    go_on(a, llama, 4, 5)
    go_on(a, llama, 6)  # by now config.json has the default too
    assert saved_steps(a) == [1, 2, 3, 5, 6]


def test_a_batch_job_on_the_best_step_is_another_job_once_that_has_moved(llama, a, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "The"}\n')

    def job():
        config = load_config(overrides={"model.source": f"{a}@best"})
        return BatchJob(
            tmp_path / "in.jsonl", tmp_path / "out.jsonl", EngineConfig.of(config), data=config.data, seed=config.seed
        )

    with job() as first:
        first.run(Scripted(source_tokenizer(open_source(str(llama)))))
    go_on(a, llama, 3, scores={3: 0.6})
    with job() as again:
        assert again.done == 1
    go_on(a, llama, 4, scores={4: 0.1})
    with pytest.raises(UserError, match="was not written for this input, model and settings"):
        job()


def change_a_byte(file, at):
    """Changes it in place, and sets the time of modification back."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(at)
        byte = stream.read(1)[0]
        stream.seek(at)
        stream.write(bytes([byte ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_any_changed_byte_of_the_base_is_refused_by_its_adapter_and_on_resume(llama, tmp_path, monkeypatch):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "more.safetensors").write_bytes(bytes(2**21))
    monkeypatch.setattr(file_fingerprints, "SETTLED_SECONDS", 0)
    adapter = go_on(tmp_path / "adapter", base, 1, **{"lora.rank": 2})
    with monkeypatch.context() as patch:  # in a new process, files that have not been touched are not read
        patch.setattr(file_fingerprints, "_known", {})
        patch.setattr(file_fingerprints, "_crc32c", pytest.fail)
        go_on(adapter, base, **{"lora.rank": 2})
    shutil.copytree(base.rename(tmp_path / "old"), base)  # a copy is the same base
    go_on(adapter, base, **{"lora.rank": 2})

    sampled = file_fingerprints.sampled_fingerprint(base)
    change_a_byte(base / "more.safetensors", 100_000)
    assert file_fingerprints.sampled_fingerprint(base) == sampled
    for stand_in in (None, open_source(str(base))):  # as serve.adapters gives it
        with pytest.raises(UserError, match="whose files have changed"):
            open_source(str(adapter), base=stand_in)
    with pytest.raises(UserError, match=r"the files of model\.source have changed"):
        go_on(adapter, base, **{"lora.rank": 2})


def test_the_fingerprints_of_the_release_are_accepted_and_then_replaced(a, tmp_path):
    def as_released(config):
        config |= {"base": str(a), "base_mark": file_fingerprints.sampled_fingerprint(a)}
        config["paths"] = {"model.source": {"path": str(a), "mark": file_fingerprints.sampled_fingerprint(a)}}
        del config["code"]

    edit_config(adapter := go_on(tmp_path / "adapter", a, 1, **{"lora.rank": 2}), as_released)
    assert step_in(open_source(str(adapter))) == 2
    go_on(adapter, a, **{"lora.rank": 2})
    assert json.loads((adapter / "config.json").read_text())["base"] == f"{a}@2"


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_run_stays_as_version_0_1_began_it_through_later_resumes(llama, tmp_path, has_checkpoint):
    """Without a checkpoint its training starts again, as today's. Held-out data that is added later is today's too."""
    folder = go_on(tmp_path / "run", llama, *[1] * has_checkpoint)
    (folder / "metrics.jsonl").write_text('{"step": 1}\n')
    config = load_config(overrides={"run_dir": str(folder), "model.source": str(llama)})
    assert RunFolder(config).identity.config_to_compile().model.dropout == "auto"

    def as_released(saved):
        del saved["begun_by_version_0_1"]
        saved["fingerprints"] = {"data.train": "a"}

    edit_config(folder, as_released)
    source = open_source(str(llama))
    for step in (2, 3):
        run_folder = RunFolder(config)
        assert run_folder.identity.config_to_compile().model.dropout == ("off" if has_checkpoint else "auto")
        assert run_folder.data.is_from_version_0_1("data.train")
        assert not run_folder.data.is_from_version_0_1("data.eval")
        run_folder.claim(source, source_tokenizer(source), {"data.train": "a", "data.eval": "b"})
        run_folder.release()
        go_on(folder, llama, step)


def test_keys_that_a_recipe_adds_may_change_their_order_and_nothing_else(llama, tmp_path):
    def resume(*steps, **added):
        added = {name.replace("_", ".", 1): value for name, value in added.items()}
        go_on(tmp_path, llama, *steps, added_keys=list(added), **added)

    resume(1, objective_gamma=0.5, sampling_top=3)
    resume(sampling_top=3, objective_gamma=0.5)
    with pytest.raises(UserError, match=r"objective\.gamma was 0\.5 and is now 0\.6"):
        resume(objective_gamma=0.6, sampling_top=3)
    with pytest.raises(UserError, match=r"sampling\.top was 3 and is now 4"):
        resume(objective_gamma=0.5, sampling_top=4)
    with pytest.raises(UserError, match=r"no longer adds the key sampling\.top"):
        resume(objective_gamma=0.5)
    with pytest.raises(UserError, match=r"did not have the added key objective\.delta"):
        resume(objective_gamma=0.5, sampling_top=3, objective_delta=1)


def test_callbacks_may_change_on_a_resume_even_if_they_are_callable(llama, tmp_path):
    class One(meshlm.Callback):
        def __call__(self):
            return 1

    class Two(meshlm.Callback):
        def __call__(self):
            return 2

    go_on(tmp_path, llama, 1, **{"train.callbacks": [One()]})
    go_on(tmp_path, llama, **{"train.callbacks": [Two()]})
    go_on(tmp_path, llama)


def test_a_file_has_the_checksum_that_cloud_storage_gives_it(tmp_path):
    (tmp_path / "file").write_bytes(b"123456789")
    assert (
        file_fingerprints.fingerprint({"": tmp_path / "file"})[""]["crc32c"] == "4waSgw=="
    )  # E3069283, the check value of CRC-32C


IN_A_BUCKET = f"""
import pathlib, sys, pytest
from meshlm import storage
from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.training.saving.run_folder import RunFolder
from meshlm.weights.selection import plan_weights
from meshlm.weights.sources import open_source
from meshlm.weights.tokenizer_files import source_tokenizer
config = load_config(overrides={{"run_dir": sys.argv[1], "model.source": "gs://{NAME}/model", "lora.rank": 2}})
source = open_source(config.model.source)
plan = plan_weights(source, lora_config=config.lora, quant=config.quant, prune=config.prune, freeze="", decayed="")
RunFolder(config).claim(source, source_tokenizer(source), {{}}, plan)
pathlib.Path(sys.argv[1], "checkpoints", "1").mkdir(parents=True)
file = storage.path(config.model.source, "") / "model.safetensors"
storage.write(file, data := file.read_bytes())  # uploaded again, and the same
RunFolder(config), open_source(sys.argv[1])
storage.write(file, data[:-1] + bytes([data[-1] ^ 1]))
with pytest.raises(UserError, match="the files of model.source have changed"):
    RunFolder(config)
with pytest.raises(UserError, match="whose files have changed"):
    open_source(sys.argv[1])
"""


@pytest.mark.slow
def test_a_base_that_changes_in_a_bucket_is_refused(llama, tmp_path):
    with serve() as bucket:
        for file in llama.iterdir():
            bucket.put(f"model/{file.name}", file.read_bytes())
        script("-c", IN_A_BUCKET, tmp_path / "adapter", **bucket.environment)


def test_the_reference_is_written_while_the_first_steps_run(settings, tmp_path):
    with meshlm.Trainer(settings | {"checkpoint.last": True}) as trainer:
        trainer._open()._checkpointing._saver._reference.wait()
        assert saved_steps(tmp_path / "run" / "reference") == [0] and not saved_steps(tmp_path / "run")


def on_two_hosts(monkeypatch, act):
    """Runs `act(index)` in two threads that stand for hosts, and returns each one's result or error."""
    host, barrier, values = threading.local(), threading.Barrier(2, timeout=20), [None, None]

    def gather(value):
        values[host.index] = json.loads(json.dumps(value))
        barrier.wait()
        gathered = list(values)
        barrier.wait()
        return gathered

    def main(index):
        host.index = index
        return act(index)

    for name, fake in {"count": lambda: 2, "index": lambda: host.index, "gather": gather}.items():
        monkeypatch.setattr(hosts, name, fake)
    monkeypatch.setattr(shared_folder, "WAIT_SECONDS", 0.1)
    with ThreadPoolExecutor(2) as pool:
        return [each.exception() or each.result() for each in [pool.submit(main, index) for index in range(2)]]


def open_folders(monkeypatch, llama, *folders):
    configs = [load_config(overrides={"run_dir": str(each), "model.source": str(llama)}) for each in folders]
    return on_two_hosts(monkeypatch, lambda index: RunFolder(configs[index]))


def test_hosts_with_their_own_copies_of_a_run_folder_are_refused_at_once(llama, a, tmp_path, monkeypatch):
    stale, before = shutil.copytree(a, tmp_path / "stale"), set(tmp_path.rglob("*"))
    for folders in ((a, stale), (tmp_path / "new" / "0", tmp_path / "other")):
        for error in open_folders(monkeypatch, llama, *folders):
            assert isinstance(error, UserError) and "process 1 cannot see" in str(error) and "gs://" in str(error)
    for shared in (a, tmp_path / "new" / "run"):
        assert all(isinstance(each, RunFolder) for each in open_folders(monkeypatch, llama, shared, shared))
    assert set(tmp_path.rglob("*")) == before


def test_every_host_must_be_able_to_write_in_the_run_folder(llama, a, monkeypatch):
    def write(file, data, real=storage.write):
        if hosts.index() == 1:
            raise OSError(errno.EROFS, "Read-only file system")
        real(file, data)

    monkeypatch.setattr(storage, "write", write)
    for error in open_folders(monkeypatch, llama, a, a):
        assert f"process 1 cannot write in {a} (Read-only file system)" in str(error)


def test_hosts_divide_the_reading_of_a_base(llama, monkeypatch):
    files, read, real = file_fingerprints.matching_files(llama), [], file_fingerprints._crc32c
    monkeypatch.setattr(file_fingerprints, "SETTLED_SECONDS", 0)
    monkeypatch.setattr(file_fingerprints, "_known", {})
    monkeypatch.setattr(file_fingerprints, "_crc32c", lambda file: read.append(file) or real(file))
    first, second = on_two_hosts(
        monkeypatch, lambda _: file_fingerprints.read_together(files.values()) or file_fingerprints.fingerprint(files)
    )
    assert first == second and sorted(read) == sorted(files.values())
