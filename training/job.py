"""Gets a job ready. The cheap checks come first, and no weights are put on a device."""

import dataclasses
import logging
import re
import time
from collections.abc import Callable, Sequence

import jax
from ml_collections import ConfigDict

from .. import hosts, runtime
from ..configs.loading import plain
from ..errors import UserError, check_choice
from ..inputs.sampling import sample_texts
from ..inputs.sources import has_eval
from ..inputs.tokenizer import Tokenizer
from ..inputs.tokenizer_training import train_tokenizer
from ..layers.forms import describe_formats
from ..sharding import Layout, make_layout
from ..weights.hub import Unreachable
from ..weights.selection import select, with_factors
from ..weights.sources import Source, is_ours, open_preset, open_source
from ..weights.tokenizer_files import find_tokenizer, open_tokenizer, own_tokenizer
from .chips import GPUS, TPUS
from .disk import check_room, checkpoint_needs, download_needs, repositories
from .feed import Feed, make_feeds
from .memory import check_fit
from .models import Models, build_program, models_for, open_model
from .new_tokens import add_tokens, make_room, with_untrained_tokens
from .objective import Objective, make_objective, warn_of_unused_keys
from .program import Program
from .rewards import Rewards
from .rollouts import Rollouts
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
    feeds: dict[str, Feed]  # by config key: data.train, and data.eval where there are held-out rows
    steps: int | None  # None where a stream's end decides
    schedule: Callable[[int], float]
    deadline: float | None  # by time.monotonic
    watched: list[str]  # the weights that get histograms
    rollouts: Rollouts | None = None


def deadline_from_now(config: ConfigDict) -> float | None:
    return time.monotonic() + _seconds(config.train.time_limit) if config.train.time_limit else None


def check_held_out_data(config: ConfigDict) -> None:
    if not has_eval(config.data) and (config.eval.only or "eval_" in config.checkpoint.best):
        raise UserError(f"{'eval.only' if config.eval.only else 'checkpoint.best'} needs data.eval or data.eval_share.")


def prepare(config: ConfigDict, devices: Sequence[jax.Device] | None = None) -> Job:
    deadline = deadline_from_now(config)
    check_held_out_data(config)
    folder, layout = RunFolder(config), _make_layout(config, devices or runtime.devices())
    if config.eval.only and folder.has_trained and not folder.step:
        raise UserError(f"eval.only: the run {folder.path} has no checkpoint. For its source, use a new run_dir.")
    objective = make_objective(config)
    models, tokenizer = _reopen(objective, folder) if folder.step else _open_or_explain(config, objective, layout)
    _, source, reference = models
    program = build_program(folder.with_its_arithmetic(config), layout, models, folder.began_adapted(source))
    warn_of_unused_keys(objective, config)
    if config.lora.rank and source.repository is None:
        raise UserError("An adapter needs a base with weights. Set model.source, or lora.rank=0 to train the preset.")
    if not config.eval.only:
        check_fit(program)
    elif reference is source and config.objective.name == "dpo":
        log.warning("The model is its own reference, so its rewards are zero. See objective.reference.")

    if reference and reference is not source and not folder.step:
        _check_same_tokens(f"objective.{objective.reference_key}", reference, tokenizer)
    # Access is checked before the data, whose examples may take minutes to count.
    sources = [source, reference, *folder.reward_models.values()]
    downloads = download_needs(sources)
    # Each host asks the hub for itself, and one that gets no answer takes the commit in its cache.
    hosts.check_same({f"the commit of {each.name}": each.folder.name for each in repositories(sources) if each.remote})
    feeds, steps = make_feeds(config, tokenizer, program, folder.data)
    check_room(downloads + checkpoint_needs(config, program, folder.path, steps))
    if not config.eval.only:
        check_fit(program, feeds["data.train"].shapes.fitted[-1].tokens)
    if config.lora.rank and not folder.step and not config.eval.only:
        # This is the first use of the weights, so it waits for the checks. The rows change nothing that a feed reads.
        marked = with_untrained_tokens(config.tokenizer, source, tokenizer)
        if marked is not source:
            source, reference = marked, marked if reference is source else reference
            program = build_program(config, layout, Models(objective, source, reference))
    schedule = make_schedule(config.optimizer, 1 if config.eval.only else steps)
    if program.policy.forms.pruned and steps and max(config.prune.start, config.prune.end) > steps:
        log.warning("The run ends at step %d, before pruning does (prune.start, prune.end).", steps)
    watched = with_factors(select(source, config.log.histograms, "log.histograms"), program.policy.forms.lora)
    watched = [name for name in watched if name in program.state_like.params]
    if config.log.histograms and not watched:
        raise UserError("log.histograms matches only frozen weights.")
    rewards = Rewards(config, layout, folder.reward_models) if objective.rewarded else None
    rollouts = Rollouts(config, source, tokenizer, program, rewards) if objective.group else None
    _announce(config, source, program, steps)
    return Job(
        config, folder, source, reference, tokenizer, program, feeds, steps, schedule, deadline, watched, rollouts
    )


def _check_same_tokens(key: str, second: Source, tokenizer: Tokenizer) -> None:
    if (theirs := own_tokenizer(second)) is None:
        log.warning("%s: %s has no tokenizer, and is trusted to use the model's.", key, second.name)
    elif theirs.with_tokens(list(tokenizer.new_tokens)).fingerprint() != tokenizer.fingerprint():
        raise UserError(f"{key}: {second.name} has another tokenizer than the model.")


def _reopen(objective: Objective, folder: RunFolder) -> tuple[Models, Tokenizer]:
    """The folder has all that is needed, even if the sources are gone."""
    source, saved = open_source(str(folder.path)), folder.path / "reference"
    reference = open_source(str(saved)) if is_ours(saved) else None
    if reference is None and objective.uses_reference:
        raise UserError(f"{saved} is missing, and the run cannot go on without its reference. Copy it back.")
    if (tokenizer := find_tokenizer(source.repository)) is None:
        raise UserError(f"The run {folder.path} has lost its tokenizer folder.")
    return Models(objective, source, reference), tokenizer


def open_models(config: ConfigDict, objective: Objective, layout: Layout) -> tuple[Models, Tokenizer]:
    """Opens the models of a new run without loading their weights, and opens or trains its tokenizer."""
    source = open_model(config)
    if config.tokenizer.train_vocab and not config.tokenizer.source and not config.model.source:
        tokenizer = train_tokenizer(sample_texts(config.data, TOKENIZER_BYTES), config.tokenizer.train_vocab)
        tokenizer = tokenizer.with_template(config.tokenizer.chat_template)
        log.info("Trained a tokenizer of %d pieces.", tokenizer.vocab_size)
        own = {"vocab_size": tokenizer.vocab_size, "bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
        source = open_preset(config.model.preset, own | dict(config.model.fields))
    else:
        tokenizer = open_tokenizer(config.tokenizer, source)
    tokenizer = add_tokens(config.tokenizer, source, objective.fit_tokenizer(tokenizer))
    models = models_for(config, objective, make_room(source, tokenizer, layout), tokenizer)
    if models.reference and models.reference is not models.source:
        models = models._replace(reference=make_room(models.reference, tokenizer, layout))
    return models, tokenizer


def _make_layout(config: ConfigDict, devices: Sequence[jax.Device]) -> Layout:
    """Returns the layout on these devices. With `train.emulate`, it makes the choices of that chip."""
    layout = make_layout(config.mesh, devices)
    if not (name := config.train.emulate):
        return layout
    check_choice("train.emulate", name, TPUS | GPUS)
    if not layout.on_cpu:
        raise UserError(f"train.emulate is for CPUs, and this job is on {layout.platform}. Leave it empty.")
    platform = "tpu" if name in TPUS else "gpu"
    return dataclasses.replace(layout, platform=platform, architecture=(TPUS | GPUS)[name].architecture, emulated=True)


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
        plain(config.objective.name),
        source.name,
        length,
        mesh.size,
        f"emulated {config.train.emulate}" if program.layout.emulated else program.layout.platform,
        axes,
        context.dtype,
        context.attention.kernel,
        context.remat,
    )
    if forms.lora:
        count = sum(each.size for each in program.state_like.params.values())
        log.info("The adapter has rank %d, alpha %g and %s weights.", forms.lora.rank, forms.lora.alpha, f"{count:,}")
    elif source.adapter and not config.eval.only:
        rank = source.adapter.lora.rank
        log.warning(
            "%s is an adapter, which is merged: all weights train. lora.rank=%d goes on with it.", source.name, rank
        )
    if forms.quantized:
        log.info("%s", describe_formats(forms.quantized, context))


def _open_or_explain(config: ConfigDict, objective: Objective, layout: Layout) -> tuple[Models, Tokenizer]:
    """Where a source is out of reach and the preset would not fit anyway, the error says both."""
    try:
        return open_models(config, objective, layout)
    except Unreachable as unreachable:
        if config.model.preset:
            preset = open_preset(config.model.preset, config.model.fields)
            try:
                check_fit(build_program(config, layout, models_for(config, objective, preset, None)))
            except Unreachable:
                raise unreachable from None
            except UserError as error:
                raise UserError(f"{unreachable}\nGoing by model.preset={preset.name}: {error}") from error
        raise
