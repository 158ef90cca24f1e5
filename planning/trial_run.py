"""The second half of a rehearsal: train.py and convert.py run the job with small models, as child processes."""

import logging
import re
import signal
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ..configs.base import Config
from ..errors import UserError
from ..training.models import JobModels
from ..training.program import Program
from ..weights.checkpoints import saved_steps
from ..weights.model_source import ModelSource
from ..weights.sources import open_source
from . import small_job
from .processes import Processes, cluster_flags, launch
from .topologies import Topology, describe_mesh

log = logging.getLogger(__name__)


class TrialRun:
    """Its three stages run in order, in the temporary `folder`. Each returns what it found, or raises `UserError`."""

    def __init__(self, config: Config, topology: Topology, recipe: str, overrides: Mapping[str, Any], folder: Path):
        """`config` is `recipe` with `overrides`."""
        self._config = config
        self._topology = topology
        self._recipe = recipe
        self._overrides = overrides
        self._folder = folder
        self._job: small_job.SmallJob | None = None  # `train_and_stop` makes it
        self.limits: list[str] = []  # what this job's trial leaves untried

    def train_and_stop(self, models: JobModels, program: Program) -> str:
        """Shrinks the job of these full-size models, trains it, and stops it with SIGTERM after its first step."""
        job = small_job.make_small_job(
            recipe=self._recipe,
            overrides=self._overrides,
            config=self._config,
            models=models,
            program=program,
            topology=self._topology,
            folder=self._folder,
        )
        self._job = job
        if program.objective.group:
            self.limits.append(
                f"Answers of full length. The small model's ended after {small_job.ANSWER_TOKENS} tokens."
            )
        if job.plain_kernels:
            self.limits.append("Triton's kernels. Triton is not installed here, so plain JAX stood in for them.")

        mesh = describe_mesh(small_job.small_mesh(program.layout.mesh.shape))
        batch = f"batches of {job.overrides['train.batch_size']} up to {job.overrides['data.max_length']:,} tokens"
        setting = f"A small model on {job.hosts} process(es), {mesh}, {batch}"
        log.info("%s.", setting)
        with self._launch_training() as hosts:
            hosts.wait_for(lambda: any("step" in line for line in hosts.metrics()))
            log.info("The first step is done. Stopping the job with SIGTERM.")
            hosts.terminate_one()
            hosts.wait_for_exit(128 + signal.SIGTERM)
            lines = _checked_metrics(hosts)
            # The job logs what it ran, such as "in bfloat16, with flash attention".
            arithmetic = re.findall(r"device\(s\).*, (in \w+, with \w+ attention)", hosts.output())[0]

        held_out = f" held-out loss {lines[0]['eval_loss']:.3f}," if "eval_loss" in lines[0] else ""
        first_loss = next(line["loss"] for line in lines if "step" in line)
        saved = f"saved at step {self._saved_step()} on SIGTERM"
        return f"{setting}, {arithmetic}:{held_out} first loss {first_loss:.3f}, {saved}."

    def resume(self) -> str:
        """Resumes the stopped run for one last step."""
        last_step = self._saved_step() + 1
        with self._launch_training(f"--config.train.steps={last_step}") as hosts:
            hosts.wait_for_exit()
            lines = _checked_metrics(hosts)
        steps = [line["step"] for line in lines if "step" in line]
        if steps != [last_step]:
            raise UserError(f"The run was to go on with step {last_step}, but it took the steps {steps}.")
        evaluated = ", evaluated" if "eval_loss" in lines[-1] else ""
        return f"Took step {last_step}{evaluated} and saved."

    def export(self, source: ModelSource) -> str:
        """Exports the run, and opens the result. `source` is the full-size model."""
        assert self._job is not None
        # A model that transformers has no class for, such as some families' reward models, has no Hugging Face format.
        lacks_hf_class = source.architecture_changes or (source.arch.scores and source.family.classifier == "")
        target = "orbax" if lacks_hf_class else "hf"
        output = self._folder / "export"
        arguments = [f"--model={self._folder / 'run'}", f"--to={target}", f"--output={output}"]
        with launch("convert.py", [arguments], self._job.environment(), self._folder) as process:
            process.wait_for_exit()
        _ = open_source(str(output)).weights  # this checks the tensors' names and shapes against config.json
        return f"convert.py --to={target} wrote a model that opens."

    def _launch_training(self, *extra_flags: str) -> AbstractContextManager[Processes]:
        assert self._job is not None
        arguments = [
            [f"--config={small_job.__file__}", *flags, *extra_flags] for flags in cluster_flags(self._job.hosts)
        ]
        return launch("train.py", arguments, self._job.environment(), self._folder)

    def _saved_step(self) -> int:
        return saved_steps(self._folder / "run")[-1]


def _checked_metrics(hosts: Processes) -> list[dict[str, Any]]:
    """Returns the lines of metrics, and refuses a loss that is not finite, for which the display writes null."""
    lines = hosts.metrics()
    for line in lines:
        if "step" in line and line["loss"] is None:
            raise UserError(f"The loss of step {line['step']} is not finite.")
    return lines
