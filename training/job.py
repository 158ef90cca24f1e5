"""Gets a job ready. The cheap checks come first, and the weights are not touched."""

import dataclasses
import logging
import re
import time
from collections.abc import Callable, Sequence

import jax
from ml_collections import ConfigDict

from .. import runtime
from ..configs.loading import plain
from ..configs.presets import PRESETS
from ..errors import UserError, check_choice
from ..inputs.sampling import sample_texts
from ..inputs.tokenizer import Tokenizer
from ..inputs.tokenizer_training import train_tokenizer
from ..layers.forms import Forms, describe_formats
from ..sharding import Layout, make_layout
from ..weights.hub import Unreachable
from ..weights.selection import choose_formats, choose_forms, select, with_factors
from ..weights.sources import Source, is_ours, open_preset, open_source
from ..weights.tokenizer_files import find_tokenizer, open_tokenizer, own_tokenizer
from .feed import Feed, make_feeds
from .memory import check_fit
from .objective import make_objective, warn_of_unused_keys
from .program import Model, Program
from .rewards import Rewards, reward_model_bytes
from .rollouts import Rollouts, size_rollouts
from .run_folder import RunFolder
from .schedules import make_schedule

log = logging.getLogger(__name__)
TOKENIZER_BYTES = 8_000_000  # of text, that a tokenizer is trained on


@dataclasses.dataclass(frozen=True)
class Job:
    config: ConfigDict
    folder: RunFolder
    source: Source
    reference: Source | None
    tokenizer: Tokenizer
    program: Program
    feeds: dict[str, Feed]  # by config key: data.train, and data.eval where it is set
    steps: int | None  # None where a stream's end decides
    schedule: Callable[[int], float]
    deadline: float | None  # by time.monotonic
    watched: list[str]  # the weights that get histograms
    rollouts: Rollouts | None = None


def prepare(config: ConfigDict, devices: Sequence[jax.Device] | None = None) -> Job:
    deadline = time.monotonic() + _seconds(config.train.time_limit) if config.train.time_limit else None
    if not config.data.eval and (config.eval.only or "eval_" in config.checkpoint.best):
        raise UserError(f"{'eval.only' if config.eval.only else 'checkpoint.best'} needs data.eval.")
    folder, layout = RunFolder(config), make_layout(config.mesh, devices or runtime.devices())
    if config.eval.only and folder.has_trained and not folder.step:
        raise UserError(f"eval.only: the run {folder.path} has no checkpoint. For its source, use a new run_dir.")
    source, reference, tokenizer = _reopen(config, folder) if folder.step else _open(config, layout)
    program = build_program(config, layout, source, reference, folder.began_adapted(source))
    warn_of_unused_keys(program.objective, config)
    if config.lora.rank and source.repository is None:
        raise UserError("An adapter needs a base with weights. Set model.source, or lora.rank=0 to train the preset.")
    if not config.eval.only:
        check_fit(program)
    elif reference is source and config.objective.name == "dpo":
        log.warning("The model is its own reference, so its rewards are zero. See objective.reference.")

    if reference and reference is not source and not folder.step:
        _check_same_tokens(f"objective.{_second_model(config)}", reference, tokenizer)
    feeds, steps = make_feeds(config, tokenizer, program)
    if not config.eval.only:
        check_fit(program, feeds["data.train"].shapes.fitted[-1].tokens)
    schedule = make_schedule(config.optimizer, 1 if config.eval.only else steps)
    if program.policy.forms.pruned and steps and max(config.prune.start, config.prune.end) > steps:
        log.warning("The run ends at step %d, before pruning does (prune.start, prune.end).", steps)
    watched = with_factors(select(source, config.log.histograms, "log.histograms"), program.policy.forms.lora)
    watched = [name for name in watched if name in program.state_like.params]
    if config.log.histograms and not watched:
        raise UserError("log.histograms matches only frozen weights.")
    rollouts = None
    if program.objective.group:
        rewards = Rewards(config, layout) if "rewards" in program.objective.keys else None
        rollouts = Rollouts(config, source, tokenizer, program, rewards)
    _announce(config, source, program, steps)
    return Job(
        config, folder, source, reference, tokenizer, program, feeds, steps, schedule, deadline, watched, rollouts
    )


def _check_same_tokens(key: str, second: Source, tokenizer: Tokenizer) -> None:
    if (theirs := own_tokenizer(second)) is None:
        log.warning("%s: %s has no tokenizer, and is trusted to use the model's.", key, second.name)
    elif theirs.fingerprint() != tokenizer.fingerprint():
        raise UserError(f"{key}: {second.name} has another tokenizer than the model.")


def _reopen(config: ConfigDict, folder: RunFolder) -> tuple[Source, Source | None, Tokenizer]:
    """The folder has all that is needed, even if the sources are gone."""
    source, saved = open_source(str(folder.path)), folder.path / "reference"
    reference = open_source(str(saved)) if is_ours(saved) else None
    if reference is None and make_objective(config).uses_reference:
        raise UserError(f"{saved} is missing, and the run cannot go on without its reference. Copy it back.")
    if (tokenizer := find_tokenizer(source.repository)) is None:
        raise UserError(f"The run {folder.path} has lost its tokenizer folder.")
    return source, reference, tokenizer


def _open(config: ConfigDict, layout: Layout) -> tuple[Source, Source | None, Tokenizer]:
    source = _open_or_explain(config, layout)
    if config.tokenizer.train_vocab and not config.tokenizer.source and not config.model.source:
        tokenizer = train_tokenizer(sample_texts(config.data, TOKENIZER_BYTES), config.tokenizer.train_vocab)
        tokenizer = tokenizer.with_template(config.tokenizer.chat_template)
        log.info("Trained a tokenizer of %d pieces.", tokenizer.vocab_size)
        own = {"vocab_size": tokenizer.vocab_size, "bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
        source = open_preset(config.model.preset, own | dict(config.model.fields))
    else:
        try:
            tokenizer = open_tokenizer(config.tokenizer, source)
        except UserError:
            _check_fits(config, layout, source)  # which is the larger obstacle
            raise
    tokenizer = make_objective(config).fit_tokenizer(tokenizer)
    source = with_heads(config, source, tokenizer)
    return source, open_reference(config, source), tokenizer


def with_heads(config: ConfigDict, source: Source, tokenizer: Tokenizer | None) -> Source:
    """The model as the objective needs it. A plan has no tokenizer."""
    if source.arch.scores and config.objective.name != "reward":
        raise UserError(f"model.source: {source.name} is a reward model, which only objective.name=reward trains.")
    return source.with_fields(make_objective(config).model_fields(source, tokenizer))


def _seconds(text: str) -> float:
    number = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(
        "".join(rf"(?:{number}\s*{unit}\s*)?" for unit in ("d", "h", "m(?:in)?", "s")), text.strip().lower()
    )
    if not match or not any(match.groups()):
        raise UserError(f"train.time_limit is {text!r}; write days, hours, minutes and seconds, such as 2h30m or 45s.")
    return sum(float(count or 0) * unit for count, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def _announce(config: ConfigDict, source: Source, program: Program, steps: int | None) -> None:
    context, forms, mesh = program.context, program.policy.forms, program.layout.mesh
    length = "evaluation" if config.eval.only else "to the end of the data" if steps is None else f"{steps} steps"
    axes = "".join(f" {axis}={size}" for axis, size in mesh.shape.items() if size > 1)
    log.info(
        "%s on %s: %s on %d %s device(s)%s, in %s, with %s attention and remat=%s.",
        *(plain(config.objective.name), source.name, length, mesh.size, program.layout.platform, axes),
        *(context.dtype, context.attention.kernel, context.remat),
    )
    if forms.lora:
        count = sum(each.size for each in program.state_like.params.values())
        log.info("The adapter has rank %d, alpha %g and %s weights.", forms.lora.rank, forms.lora.alpha, f"{count:,}")
    if forms.quantized:
        log.info("%s", describe_formats(forms.quantized, context))


def open_model(config: ConfigDict) -> Source:
    if not config.model.source and config.model.preset:
        trains = config.tokenizer.train_vocab and not config.tokenizer.source
        vocabulary = {"vocab_size": config.tokenizer.train_vocab} if trains else {}
        return open_preset(config.model.preset, vocabulary | dict(config.model.fields))
    if config.model.fields and not config.model.preset:
        raise UserError(
            "model.fields changes a preset. Set model.preset, or leave it empty to use model.source as it is."
        )
    return open_source(config.model.source)


def open_reference(config: ConfigDict, source: Source, plans: bool = False) -> Source | None:
    """Or the teacher. A plan needs only its sizes, so there its preset serves if it is out of reach."""
    if not make_objective(config).uses_reference:
        return None
    if not config.objective[key := _second_model(config)]:
        return source
    try:
        second = open_source(config.objective[key], f"objective.{key}")
    except Unreachable as error:
        if not (plans and key == "teacher" and (preset := config.objective.teacher_preset)):
            raise
        check_choice("objective.teacher_preset", preset, PRESETS)
        log.warning("%s\nGoing by objective.teacher_preset=%s instead.", error, preset)
        return open_preset(preset)
    if second.arch.scores:
        raise UserError(f"objective.{key}: {second.name} is a reward model, and predicts no tokens.")
    return second


def build_program(
    config: ConfigDict, layout: Layout, source: Source, reference: Source | None, began_adapted: bool | None = None
) -> Program:
    """`began_adapted` is for a resumed run, whose source is its own folder."""
    forms, theirs = choose_forms(config, source), None
    if reference and _second_model(config) == "teacher":
        formats = choose_formats(ConfigDict({**config.quant, "weights": config.objective.teacher_quant}), reference)
        merged = reference.adapter and config.objective.teacher_quant == "none"
        theirs = Model(reference.arch, Forms(quantized={} if merged else formats), config.objective.teacher_dtype)
    elif reference and config.objective.reference:
        formats = {} if reference.adapter else choose_formats(config.quant, reference)  # rounding would undo a merge
        theirs = Model(reference.arch, Forms(quantized=formats))
    elif reference:  # a new adapter changes nothing at first, so the reference does without it
        adapted = source.adapter is not None if began_adapted is None else began_adapted
        theirs = Model(source.arch, forms if adapted else dataclasses.replace(forms, lora=None))
    program = Program(config, layout, Model(source.arch, forms), theirs)
    if program.objective.group:
        program.beside = size_rollouts(config, program).bytes
        program.beside |= reward_model_bytes(config, program) if "rewards" in program.objective.keys else {}
    return program


def _second_model(config: ConfigDict) -> str:
    """The key in `objective` that names it."""
    return "teacher" if "teacher" in make_objective(config).keys else "reference"


def _check_fits(config: ConfigDict, layout: Layout, source: Source) -> None:
    source = with_heads(config, source, None)
    check_fit(build_program(config, layout, source, open_reference(config, source, plans=True)))


def _open_or_explain(config: ConfigDict, layout: Layout) -> Source:
    """Where the source is out of reach and its preset would not fit anyway, says both."""
    try:
        return open_model(config)
    except Unreachable as unreachable:
        if config.model.preset:
            preset = open_preset(config.model.preset, config.model.fields)
            try:
                _check_fits(config, layout, preset)
            except UserError as error:
                raise UserError(f"{unreachable}\nGoing by model.preset={preset.name}: {error}") from error
        raise
