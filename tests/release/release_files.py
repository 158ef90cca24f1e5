"""Opens the files that make_fixtures.py made with version 0.1, and runs today's scripts on them."""

import datetime
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
STORED = json.loads((HERE / "stored.json").read_text(encoding="utf-8"))
DOCUMENTED = json.loads((HERE / "documented.json").read_text(encoding="utf-8"))


def unpack(folder):
    """Unpacks the archive into `folder`, with the times that a copy such as `cp -p` would have kept.

    Version 0.1 did not record a run's date, so a resume reads it from the time of the run's tokenizer files.
    """
    noon = datetime.datetime.fromisoformat(f"{STORED['date']}T12:00").timestamp()  # in this machine's time zone
    with tarfile.open(HERE / "folders.tar.xz") as archive:
        for entry in archive:
            file = folder / entry.name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(archive.extractfile(entry).read())
            os.utime(file, (noon, noon))


def as_flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def run_python(*arguments, checkout=ROOT):
    """Runs Python in the current folder, where `meshlm` is `checkout`, and returns what it printed."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_lines(file):
    """Returns the objects of a JSON Lines file."""
    return [json.loads(line) for line in Path(file).read_text().splitlines()]
