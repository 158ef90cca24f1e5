"""A wheel and a git install, outside the checkout, where PyTorch, transformers and TensorFlow are absent."""

import json
import os
import shutil
import site
import subprocess
import sys

import pytest
from tiny import ROOT

pytestmark = pytest.mark.slow
ABSENT = ("torch", "transformers", "tensorflow", "trl", "peft", "triton")


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit."""
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"]):
        call("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_runs_the_demo_serves_it_and_exports_it(repository, llama, tmp_path, kind):
    """Its environment has links to this one's packages, in place of a second download."""
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    (packages,), bin = (tmp_path / "env").glob("lib/*/site-packages"), tmp_path / "env" / "bin"
    for entry in os.scandir(site.getsitepackages()[0]):
        if entry.name.split("-")[0] not in (*ABSENT, "meshlm") and not entry.name.endswith(".pth"):
            (packages / entry.name).symlink_to(entry.path)
    pip, source = [bin / "python", "-m", "pip", "--quiet"], f"git+{repository.as_uri()}"
    if kind == "wheel":
        call(*pip, "wheel", "--no-deps", "--no-build-isolation", repository, cwd=tmp_path)
        (source,) = tmp_path.glob("meshlm-*.whl")
    call(*pip, "install", "--no-deps", "--no-build-isolation", source, cwd=tmp_path)
    needs = next(packages.glob("meshlm-*/METADATA")).read_text().splitlines()
    always = [line for line in needs if line.startswith("Requires-Dist") and "extra ==" not in line]
    assert always and not [line for line in always if line.split()[1].split(">")[0] in ABSENT]

    short = [f"--model={llama}", "--config.train.steps=2", "--config.train.shapes=1", "--config.eval.steps=1"]
    assert "meshlm-serve chat" in call(bin / "meshlm-train", "--config=smol_dpo", *short, cwd=tmp_path)
    (tmp_path / "in.jsonl").write_text('{"prompt": "The", "max_tokens": 3, "ignore_eos": true}\n')
    call(bin / "meshlm-serve", "batch", "--model=runs/smol_dpo", "--input=in.jsonl", "--output=out.jsonl", cwd=tmp_path)
    assert len(json.loads((tmp_path / "out.jsonl").read_text())["token_ids"]) == 3
    call(bin / "meshlm-convert", "--model=runs/smol_dpo", "--to=hf", "--output=export", cwd=tmp_path)
    assert str(packages) in call(
        bin / "python", "-c", "import meshlm; meshlm.load('export'); print(meshlm)", cwd=tmp_path
    )
