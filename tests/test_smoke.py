"""The smoke tests of end_to_end/, on virtual CPU devices. They make their own checks."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def smoke(name, scratch, *arguments):
    command = [sys.executable, "-m", f"end_to_end.{name}", f"--scratch={scratch}", "--timeout=300", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["smoke_sft", "smoke_dpo", "smoke_pretrain", "gpu_smoke"])
def test_a_model_goes_from_import_to_serving(name, tmp_path):
    """The GPU's runs what smoke_moe does."""
    result = smoke(name, tmp_path, "--cpu_devices=2")  # more only take longer to compile
    assert result.returncode == 0 and "Passed" in result.stdout, result.stdout + result.stderr
    assert not list(tmp_path.iterdir())


def test_a_stage_that_fails_shows_its_log_and_keeps_its_files(tmp_path):
    (tmp_path / "empty").mkdir()
    result = smoke("smoke_sft", tmp_path, f"--model={tmp_path / 'empty'}")  # on the devices that it finds itself
    assert result.returncode == 1 and "cpu device(s)" in result.stdout
    assert "config.json" in result.stderr and "In the stage import" in result.stderr
    assert "Traceback" not in result.stderr and list(tmp_path.glob("*/import.log"))
