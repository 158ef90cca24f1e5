"""A run's folder: whose it is, and what it needs to be resumed.

config.json      the config, the format's version, and the data's fingerprints, counts and hub commits
metrics.jsonl    tensorboard/    completions.jsonl (samples of the rollouts)
checkpoints/     model/ (the architecture)    tokenizer/
reference/       the reference or teacher, or its log-probabilities
damaged/         checkpoints that could not be read
kept/            a file for each step that checkpoint.keep leaves alone
base/            an adapter's base, if that is a step of a run that could not be told to keep it
"""

import functools
import logging
import re
from typing import Any

from ... import hosts, storage
from ...configs.base import Config
from ...configs.loading import flatten, plain, with_values
from ...errors import UserError
from ...inputs.tokenizer.tokenizer import Tokenizer
from ...layers.weight_plan import WeightPlan
from ...weights import file_fingerprints
from ...weights.checkpoints import keep_step, saved_steps
from ...weights.hub import read_json
from ...weights.sources import ModelSource, is_ours
from ..objective import make_objective
from ..rl.rewards import reward_model_names
from . import function_fingerprints, reward_pins, source_fingerprints
from .data_record import DataRecord
from .shared_folder import PROBE_PREFIX, check_shared

log = logging.getLogger(__name__)

# Keys that change how or for how long a run goes on, and not which run it is. Data is compared by its tokens.
MAY_CHANGE = re.compile(
    r"run_dir|platform|(mesh|log|wandb|checkpoint|eval|serve|sampling)\..*|optimizer\.offload|quant\.kv_cache|prune\.format"
    r"|train\.(steps|epochs|microbatch_tokens|shapes|pipeline_rows|max_skipped|time_limit|emulate|callbacks)"
    r"|model\.(dtype|attention|matmul|tiles|block_q|block_k|remat|offload|head_chunk|mlp_chunk)"
    r"|data\.(train|eval)(_split)?"
    r"|data\.(share_prefixes|stream_bytes|encoding|max_row_bytes|shuffle_tokens|ignore_columns)"
)
_BEFORE_A_RUN = ("plan.json", storage.LOCK_FILE, ".config.json.partial")  # from a plan, or a job killed as it began
# What a run that was begun by version 0.1 goes on with. Adafactor's state has other shapes under today's defaults.
_FIRST_ADAFACTOR = {"multiply_by_parameter_scale": True, "min_dim_size_to_factor": 128}


class RunFolder:
    def __init__(self, config: Config):
        """Refuses a folder that holds anything but this run. Nothing is left in it before `claim`."""
        if not config.run_dir:
            raise UserError("run_dir is empty; it must be the path of a folder, or gs://BUCKET/PATH.")
        self.path, self._config = storage.path(config.run_dir, "run_dir"), config
        self._saved: dict[str, Any] = {}
        self._lock: storage.FileLock | storage.Lease | None = None
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run_dir: {self.path} is a file; it must be a folder.")
        if hosts.count() > 1 and not config.eval.only:  # evaluating a run needs no write access
            check_shared(self.path)
        self._places = source_fingerprints.find_places(flatten(config))
        self._code: dict[str, Any] = function_fingerprints.fingerprints(config.to_dict())
        self.step = max(saved_steps(self.path), default=0)  # the latest checkpoint's
        if is_ours(self.path):
            metrics = self.path / "metrics.jsonl"
            if saved_steps(self.path) or (
                metrics.exists() and b'"step"' in metrics.read_bytes()
            ):  # else there is nothing to lose
                self._saved = read_json(self.path / "config.json")
                self._check_config()
                self._check_code()
                self._check_reward_models()
        elif not all(file.name in _BEFORE_A_RUN or PROBE_PREFIX in file.name for file in storage.children(self.path)):
            raise UserError(f"run_dir: {self.path} holds files that are not a run's. Choose an empty or new folder.")
        self.data = DataRecord(self._saved, self.path)

    def claim(
        self,
        source: ModelSource,
        tokenizer: Tokenizer,
        fingerprints: dict[str, str],
        weight_plan: WeightPlan | None = None,
    ) -> None:
        """All hosts call this. The first takes the lock, and writes."""
        before, weight_plan = self.check_data(fingerprints), weight_plan or WeightPlan()
        if hosts.count() > 1 and self._config.eval.only:
            check_shared(self.path)
        settings = {
            key: value for key, value in flatten(plain(self._config)).items() if key not in source_fingerprints.KEYS
        }
        examples = {f"the examples of {key}": value for key, value in fingerprints.items()}
        steps = {"the latest checkpoint": self.step, "the step of model.source": source.step}
        versions = {f"the version of {key}": reward_pins.version(each) for key, each in self.reward_models.items()}
        hosts.check_same(settings | examples | steps | versions | {"the date": self.data.date})
        if not self.step:
            files = [source_fingerprints.files_of(key, path) for key, path in self._places.items()]
            files += [source.adapter.base.files] if source.adapter and weight_plan.lora else []
            files += [reward_pins.files_of(each) for each in self.reward_models.values()]
            file_fingerprints.read_together(file for each in files for file in each.values())
        hosts.on_first(lambda: self._take(source, tokenizer, before | fingerprints, weight_plan))

    def check_data(self, fingerprints: dict[str, str]) -> dict[str, str]:
        """Refuses other data than the run had, and returns the fingerprints that it knew."""
        before = self._saved.get("fingerprints", fingerprints)
        for key, fingerprint in fingerprints.items():
            if before.get(key, fingerprint) != fingerprint:
                error = self._another_run(f"{key} gives other examples than it had")
                if not self.data.is_first_version(key):
                    raise error
                raise UserError(
                    f"{error} If the data is as it was, this version reads it differently (see CHANGELOG.md): go on"
                    f" from the run's weights, with --model={self.path} and a new run_dir."
                )
            if key not in before and self._config.objective.precompute_reference:
                raise self._another_run(f"{key} was not there when the reference scored the data")
        return before

    @property
    def has_trained(self) -> bool:
        return bool(self._saved)

    @functools.cached_property
    def reward_models(self) -> dict[str, ModelSource]:
        """The reward models by key. They are opened once, so that those which judge are those which are recorded."""
        names = reward_model_names(self._config.objective.rewards) if make_objective(self._config).rewarded else {}
        return {key: reward_pins.open_pinned(key, name, self._pins.get(key)) for key, name in names.items()}

    @property
    def settings(self) -> dict[str, Any]:
        """The config as it is stored and shown: as JSON, with functions by name, and without secrets."""
        return plain(self._config)

    def with_its_arithmetic(self, config: Config) -> Config:
        """Returns the config to compile. A run of version 0.1 keeps its Adafactor, and stays without dropout."""
        if not self._has_first_arithmetic:
            return config
        changes: dict[str, Any] = {"model.dropout": "off"}
        if config.optimizer.name == "adafactor":
            changes["optimizer.arguments"] = _FIRST_ADAFACTOR | dict(config.optimizer.arguments)
        return with_values(config, changes)

    @property
    def _has_first_arithmetic(self) -> bool:
        return bool(self.step) and self._saved.get("first_arithmetic", True)

    @property
    def _pins(self) -> dict[str, reward_pins.Pin]:
        return self._saved.get("reward_models", {}) if self.step else {}

    def began_adapted(self, source: ModelSource) -> bool:
        """Whether the run's first step started from an adapter, and not from its bare base."""
        return self._saved.get("began_adapted", False) if self.step else source.adapter is not None

    def check_claim(self) -> None:
        if self._lock and not self._lock.held():
            raise UserError(f"run_dir: another job took over {self.path} while this one was cut off from it.")

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def _take(
        self, source: ModelSource, tokenizer: Tokenizer, fingerprints: dict[str, str], weight_plan: WeightPlan
    ) -> None:
        if storage.is_remote(self.path) and (self.path / storage.LOCK_FILE).exists():
            log.info("Waiting up to %d s to see whether the last job in %s is alive.", storage.LEASE_SECONDS, self.path)
        try:
            self._lock = storage.lock(self.path)
        except storage.Taken:
            raise UserError(f"run_dir: another job is running in {self.path}.") from None
        except OSError as error:
            cause = error.strerror or error
            raise UserError(f"run_dir: {self.path} cannot be written ({cause}). Choose another folder.") from error
        if max(saved_steps(self.path), default=0) != self.step:
            raise UserError(f"run_dir: another job has just saved in {self.path}. Run the command again.")
        self._keep_history()
        earlier = self._saved["paths"] if self.step else {}
        paths = {key: source_fingerprints.make_entry(key, path, earlier.get(key)) for key, path in self._places.items()}
        settings = {
            "fingerprints": fingerprints,
            **self.data.as_json(),
            "paths": earlier | paths,
            "code": self._code,
            "began_adapted": self.began_adapted(source),
            "first_arithmetic": self._has_first_arithmetic,
            "reward_models": {
                key: reward_pins.make_pin(each, self._pins.get(key)) for key, each in self.reward_models.items()
            },
        }
        source.describe_in(self.path, plain(self._config) | settings, weight_plan.quantized, weight_plan.lora)
        if not self.step:
            if self._saved:
                log.warning("This run stopped before its first checkpoint, and starts again.")
            for name in ("tokenizer", "reference"):
                storage.remove(self.path / name)
            with storage.filling(self.path / "tokenizer") as folder:
                tokenizer.save(folder)

    def _keep_history(self) -> None:
        """Keeps the checkpoints so far if checkpoint.keep is lower than it was, which may be a forgotten flag."""
        if not self.step:
            return
        then, now = self._saved["checkpoint"]["keep"], self._config.checkpoint.keep
        if now and not 0 < then <= now:
            for step in saved_steps(self.path):
                keep_step(self.path, step, f"This step was saved under checkpoint.keep={then}.")
            log.warning(
                "checkpoint.keep was %d and is now %d. The checkpoints so far stay; remove their files in %s to let"
                " them be deleted.",
                then,
                now,
                self.path / "kept",
            )

    def _check_code(self) -> None:
        for key, then in self._saved.get("code", {}).items():  # older runs know functions by name only
            if then is None:  # the user has turned the comparison off
                self._code[key] = None
            if (now := self._code.get(key, then)) == then or MAY_CHANGE.fullmatch(key):
                continue
            if function_fingerprints.comparable(then, now):
                raise UserError(
                    f"{self._another_run(f'the code of {key} has changed, or a value that it reads')} If the change"
                    f' only fixes a fault, remove that entry under "code" in {self.path / "config.json"} to go on,'
                    " or set it to null to stop comparing it."
                )
            log.warning("%s is compared by name only, since Python has or had no source for it.", key)

    def _check_reward_models(self) -> None:
        for key, pin in self._pins.items():
            if difference := reward_pins.difference(key, self.reward_models[key], pin):
                raise self._another_run(difference)

    def _check_config(self) -> None:
        if "fingerprints" not in self._saved:
            raise UserError(f"run_dir: {self.path} is a converted model. Give it as model.source, with a new run_dir.")
        now = flatten(plain(self._config))
        then = flatten(plain(Config())) | flatten(plain(self._saved))  # newer keys had their defaults
        if self._pins:  # reward models are then known by their files, whatever they are called
            for settings in (then, now):
                settings["objective.rewards"] = reward_pins.without_sources(settings["objective.rewards"])
        fixed = ("sampling.max_tokens", "sampling.temperature") if make_objective(self._config).group else ()
        was = self._saved["paths"]
        places = {key: path for key, path in self._places.items() if key in was}
        same_files = {
            key for key, path in places.items() if source_fingerprints.matches(key, path, was[key])
        }  # maybe moved
        same_place = same_files | {key for key, path in places.items() if str(path) == was[key]["path"]}
        changed = [
            f"{key} was {then.get(key)!r} and is now {value!r}"
            for key, value in now.items()
            if value != then.get(key) and key not in same_place and (key in fixed or not MAY_CHANGE.fullmatch(key))
        ]
        changed += [f"the files of {key} have changed" for key in sorted(same_place - same_files)]
        if (then["model.dtype"] == "float16") != (now["model.dtype"] == "float16"):  # its state has a loss scale
            changed.append(f"model.dtype was {then['model.dtype']!r} and is now {now['model.dtype']!r}")
        if then["checkpoint.best"] not in ("", now["checkpoint.best"]) and not now["eval.only"]:  # or it would be lost
            changed.append(f"checkpoint.best was {then['checkpoint.best']!r} and is now {now['checkpoint.best']!r}")
        if changed:
            raise self._another_run("; ".join(changed))

    def _another_run(self, difference: str) -> UserError:
        return UserError(
            f"run_dir: {self.path} holds a different run: {difference}."
            " Undo the change to resume that run, or set run_dir to a new folder."
        )
