"""`--rehearse`: finds out on a laptop whether a job will run to its end on a slice.

The models' sources, the memory, the data and the disk are checked at full size. Then train.py itself runs the job with
small models on a few CPU devices, is stopped, and resumes, and convert.py exports the result.
"""

import logging
import math
import os
import re
import signal
import sys
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import storage
from ..configs.base import Config
from ..errors import UserError
from ..inputs.survey import Survey, survey
from ..training import memory
from ..training.batches import check_largest_id
from ..training.datasets import make_loaders
from ..training.job import check_settings
from ..training.models import open_models
from ..training.objective import make_objective
from ..training.program_builder import build_program
from ..training.rl.rewards import open_reward_models
from ..training.saving import disk
from ..training.saving.data_record import DataRecord
from ..training.saving.disk import DiskNeed, format_bytes
from ..training.saving.run_folder import RunFolder
from ..training.schedules import make_schedule
from ..weights.checkpoints import saved_steps
from ..weights.sources import open_source
from . import small_job
from .checklist import Checklist
from .planner import make_plan, open_sources
from .processes import Processes, cluster_flags, launch
from .topologies import Topology, find_topology

log = logging.getLogger(__name__)
TPU_BOOT_DISK = 80 * 2**30  # every Cloud TPU VM has 100 GiB, of which this leaves 20 to the system and the packages


def rehearse(config: Config, slice_name: str, recipe: str, overrides: Mapping[str, Any]) -> bool:
    """Runs every check, prints the results, and returns whether the job would run.

    `config` is `recipe` with `overrides`, from which the child processes load it again.
    """
    topology = find_topology(slice_name)
    if config.eval.only:
        raise UserError("--rehearse is for a job that trains. Leave out eval.only.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that no child or folder stays behind
    checks = Checklist()
    with tempfile.TemporaryDirectory(prefix="meshlm-rehearsal-") as folder:
        job = Rehearsal(config, topology, recipe, overrides, Path(folder))
        checks.run("Config", job.check_config)
        checks.run("Memory", job.check_memory, needs=["Config"])
        checks.run("Models", job.check_models, needs=["Config"])
        checks.run("Run folder", job.check_run_folder, needs=["Config"])
        checks.run("Data", job.check_data, needs=["Models"])
        checks.run("Disk", job.check_disk, needs=["Models"])
        checks.run("Train", job.train_and_stop, needs=["Models"])
        checks.run("Resume", job.resume, needs=["Train"])
        checks.run("Export", job.export, needs=["Resume"])

    print(f"\nRehearsal for {topology.name}: {topology.device_count} device(s) on {topology.hosts} host(s)\n{checks}")
    print("Only the hardware can show:")
    for limit in job.limits():
        print(textwrap.fill(limit, 120, initial_indent="  - ", subsequent_indent="    "))
    print(f"The job would not run: see {', '.join(checks.failed)}." if checks.failed else "The job would run.")
    return not checks.failed


class Rehearsal:
    """Each check returns what it found, or raises `UserError`, and keeps what the later ones need."""

    def __init__(self, config: Config, topology: Topology, recipe: str, overrides: Mapping[str, Any], folder: Path):
        self.config, self.topology, self.folder = config, topology, folder
        self.recipe, self.overrides = recipe, overrides
        self.steps: int | None = config.train.steps or None
        self.run_folder: RunFolder | None = None
        self.small: small_job.SmallJob | None = None

    def check_config(self) -> str:
        """Builds the program of full size. A preset stands in for a model that is out of reach."""
        check_settings(self.config)
        self.layout = self.topology.layout(self.config.mesh.to_dict())
        self.models = open_sources(self.config)
        self.program = build_program(self.config, self.layout, self.models)
        context = self.program.context
        return (
            f"{_describe_mesh(self.layout.mesh.shape)}, in {context.dtype}, with {context.attention.kernel} attention"
            f" and remat={context.remat}."
        )

    def check_memory(self) -> str:
        plan = make_plan(self.program, self.topology, self.models.source.name, self.config.data.max_length)
        parts = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in plan["bytes_per_device"].items() if size)
        found = (
            f"{format_bytes(plan['peak_bytes_per_device'])} of {format_bytes(plan['limit_bytes_per_device'])} a device,"
            f" {'by the compiler' if plan['memory_by'] == 'compiler' else 'by an analytic estimate'}: {parts}."
        )
        if not plan["fits"]:
            raise UserError(f"{found}\n{memory.advice(self.program)}")
        return found

    def check_models(self) -> str:
        """Opens the real sources and the tokenizer, and asks for the weights without downloading them."""
        self.models, self.tokenizer = open_models(self.config, make_objective(self.config), self.layout)
        self.program = build_program(self.config, self.layout, self.models)
        reward_models = open_reward_models(self.config.objective.rewards) if self.models.objective.rewarded else []
        self.sources = [self.models.source, self.models.reference, *reward_models]
        self.downloads = disk.download_needs(self.sources, as_new_host=True)
        names = ", ".join(each.name for each in disk.repositories(self.sources))
        weights = f"The weights of {names} are within reach" if names else "The weights start at random"
        return f"{weights}, and the tokenizer has {self.tokenizer.vocab_size:,} ids."

    def check_run_folder(self) -> str:
        self.run_folder = folder = RunFolder(self.config)  # this writes nothing
        if self.topology.hosts > 1 and self._run_is_on_boot_disk():
            raise UserError(
                f"run_dir is the relative path {folder.path}, which each of the {self.topology.hosts} TPU VMs has on"
                " a disk of its own. Set run_dir to gs://BUCKET/PATH, or to an absolute path on a shared file system."
            )
        return f"{folder.path} " + (
            f"holds step {folder.step} of this run." if folder.step else "is free for a new run."
        )

    def check_data(self) -> str:
        """Reads every row. Ctrl-C gives that up, and the other checks go on."""
        surveys: dict[str, Survey] = {}

        def read_all(member: Any) -> int:
            key = member.source.key
            if key not in surveys:
                surveys[key] = survey(member)
                check_largest_id(key, surveys[key].largest_id, self.program.vocab_size)
            return surveys[key].examples

        try:
            record = self.run_folder.data if self.run_folder else DataRecord()
            loaders = make_loaders(self.config, self.tokenizer, self.program, record, count_examples=read_all)
            self.steps = loaders["data.train"].sampler.steps
            for member in (member for loader in loaders.values() for member in loader.sampler.mixture.members):
                read_all(member)
        except KeyboardInterrupt:
            raise UserError("The reading was interrupted, so a later row may be bad.") from None
        make_schedule(self.config.optimizer, self.steps)
        if self.run_folder:
            self.run_folder.check_data({key: loader.sampler.fingerprint() for key, loader in loaders.items()})

        mixture, train = loaders["data.train"].sampler.mixture.with_sizes(read_all), self.config.train
        self.steps = self.steps or math.ceil((mixture.length(train.epochs) or 0) / train.batch_size)
        lines = [f"{key}: {found}." for key, found in surveys.items()]
        return "\n".join([*lines, f"{self.steps:,} steps with batches of {train.batch_size:,}."])

    def check_disk(self) -> str:
        """Only a TPU VM's boot disk has a known size. The job itself checks any other before its first step."""
        run = storage.path(self.config.run_dir, "run_dir")
        checkpoints = disk.checkpoint_needs(
            self.config.checkpoint, self.program, run, self.config.train.start_step, self.steps
        )
        on_boot_disk: list[DiskNeed] = []
        moved = [name for name in ("HF_HUB_CACHE", "HF_HOME") if os.environ.get(name)]
        if self.topology.platform == "tpu" and not moved:
            on_boot_disk += self.downloads
        if self._run_is_on_boot_disk():
            on_boot_disk += checkpoints
        disk.check_total(on_boot_disk, TPU_BOOT_DISK, "a TPU VM's boot disk")
        places = {"on each host": self.downloads, "in run_dir": checkpoints}
        lines = [
            f"{format_bytes(sum(need.bytes for need in needs))} {place}: {', '.join(map(str, needs))}."
            for place, needs in places.items()
            if needs
        ]
        if self.downloads and moved:
            lines.append(f"{moved[0]} is set here, and is taken to name a large enough disk on every host too.")
        return "\n".join(lines) or "The job downloads and saves no weights."

    def train_and_stop(self) -> str:
        self.small = small = small_job.make_small_job(
            recipe=self.recipe,
            overrides=self.overrides,
            config=self.config,
            models=self.models,
            program=self.program,
            topology=self.topology,
            folder=self.folder,
        )
        mesh = _describe_mesh(small_job.small_mesh(self.layout.mesh.shape))
        batch = f"batches of {small.overrides['train.batch_size']} up to {small.overrides['data.max_length']:,} tokens"
        setting = f"A small model on {small.hosts} process(es), {mesh}, {batch}"
        log.info("%s.", setting)
        with self._launch_training() as hosts:
            hosts.wait_for(lambda: any("step" in line for line in hosts.metrics()))
            log.info("The first step is done. Stopping the job with SIGTERM.")
            hosts.terminate_one()
            hosts.wait_for_exit(128 + signal.SIGTERM)
            lines = _checked_metrics(hosts)
            # The job's own account of what it ran, such as "in bfloat16, with flash attention".
            arithmetic = re.findall(r"device\(s\).*, (in \w+, with \w+ attention)", hosts.output())[0]
        self.stopped_at = saved_steps(self.folder / "run")[-1]
        held_out = "".join(f" held-out loss {line['eval_loss']:.3f}," for line in lines[:1] if "eval_loss" in line)
        first_loss = next(line["loss"] for line in lines if "step" in line)
        saved = f"saved at step {self.stopped_at} on SIGTERM"
        return f"{setting}, {arithmetic}:{held_out} first loss {first_loss:.3f}, {saved}."

    def resume(self) -> str:
        last = self.stopped_at + 1
        with self._launch_training(f"--config.train.steps={last}") as hosts:
            hosts.wait_for_exit()
            lines = _checked_metrics(hosts)
        if (taken := [line["step"] for line in lines if "step" in line]) != [last]:
            raise UserError(f"The run was to go on with step {last}, but it took the steps {taken}.")
        evaluated = ", evaluated" if "eval_loss" in lines[-1] else ""
        return f"Took step {last}{evaluated} and saved."

    def export(self) -> str:
        assert self.small is not None
        source, output = self.models.source, self.folder / "export"
        kind = "orbax" if source.arch.scores and source.family.classifier == "" else "hf"
        arguments = [f"--model={self.folder / 'run'}", f"--to={kind}", f"--output={output}"]
        with launch("convert.py", [arguments], self.small.environment(), self.folder) as process:
            process.wait_for_exit()
        _ = open_source(str(output)).weights  # this holds the names and shapes against config.json
        return f"convert.py --to={kind} wrote a model that opens."

    def limits(self) -> list[str]:
        """Returns what the rehearsal cannot find out."""
        limits = [
            "The speed, and the memory that is really used.",
            "The compiled kernels, and the links between devices. Here kernels were interpreted.",
            "Whether the real weights learn, and whether your own functions cope with their answers.",
            "Whether the hosts have your credentials, your data, a shared run_dir and the disk that is listed above."
            " The job checks these before its first step.",
        ]
        if self.small and self.models.objective.group:
            limits.append(f"Answers of full length. The small model's ended after {small_job.ANSWER_TOKENS} tokens.")
        if self.small and self.small.plain_kernels:
            limits.append("Triton's kernels. Triton is not installed here, so plain JAX stood in for them.")
        return limits

    def _launch_training(self, *more: str) -> Any:
        assert self.small is not None
        arguments = [[f"--config={small_job.__file__}", *own, *more] for own in cluster_flags(self.small.hosts)]
        return launch("train.py", arguments, self.small.environment(), self.folder)

    def _run_is_on_boot_disk(self) -> bool:
        """On a TPU VM, a path that starts from the checkout or the home folder is on the VM's own disk."""
        run_dir = self.config.run_dir
        return self.topology.platform == "tpu" and not storage.is_remote(run_dir) and not os.path.isabs(run_dir)


def _checked_metrics(hosts: Processes) -> list[dict[str, Any]]:
    """Returns the lines of metrics. The display writes null for a loss that is not finite."""
    lines = hosts.metrics()
    if bad := [line["step"] for line in lines if "step" in line and line["loss"] is None]:
        raise UserError(f"The loss of step {bad[0]} is not finite.")
    return lines


def _describe_mesh(shape: Mapping[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in shape.items() if size > 1) or "one device"
