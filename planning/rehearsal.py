"""`--rehearse`: finds out on a laptop whether a job will run to its end on a slice.

The models' sources, the memory, the data and the disk are checked at full size (`full_size_checks.py`). Then train.py
itself runs the job with small models on a few CPU devices, is stopped, and resumes, and convert.py exports the result
(`trial_run.py`).
"""

import signal
import sys
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..configs.base import Config
from ..errors import UserError
from .checklist import Checklist
from .full_size_checks import FullSizeChecks
from .topologies import find_topology
from .trial_run import TrialRun

# What no rehearsal can find out.
_LIMITS = (
    "The speed, and the memory that is really used.",
    "The compiled kernels, and the links between devices. Here kernels were interpreted.",
    "Whether the real weights learn, and whether your own functions cope with their answers.",
    "Whether the hosts have your credentials, your data, a shared run_dir and the disk that is listed above."
    " The job checks these before its first step.",
)


def rehearse(config: Config, slice_name: str, recipe: str, overrides: Mapping[str, Any]) -> bool:
    """Runs every check, prints the results, and returns whether the job would run.

    `config` is `recipe` with `overrides`, from which the child processes load it again.
    """
    topology = find_topology(slice_name)
    if config.eval.only:
        raise UserError("--rehearse is for a job that trains. Leave out eval.only.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that no child or folder stays behind

    checks = Checklist()
    full_size = FullSizeChecks(config, topology)
    checks.run("Config", full_size.check_config)
    checks.run("Memory", full_size.check_memory, needs=["Config"])
    checks.run("Models", full_size.check_models, needs=["Config"])
    checks.run("Run folder", full_size.check_run_folder, needs=["Config"])
    checks.run("Data", full_size.check_data, needs=["Models"])
    checks.run("Disk", full_size.check_disk, needs=["Models"])
    with tempfile.TemporaryDirectory(prefix="meshlm-rehearsal-") as folder:
        trial = TrialRun(config, topology, recipe=recipe, overrides=overrides, folder=Path(folder))
        checks.run("Train", lambda: trial.train_and_stop(full_size.models, full_size.program), needs=["Models"])
        checks.run("Resume", trial.resume, needs=["Train"])
        checks.run("Export", lambda: trial.export(full_size.models.source), needs=["Resume"])

    print(f"\nRehearsal for {topology.name}: {topology.device_count} device(s) on {topology.hosts} host(s)\n{checks}")
    print("Only the hardware can show:")
    for limit in (*_LIMITS, *trial.limits):
        print(textwrap.fill(limit, 120, initial_indent="  - ", subsequent_indent="    "))
    print(f"The job would not run: see {', '.join(checks.failed)}." if checks.failed else "The job would run.")
    return not checks.failed
