"""The models that a config names, and the program for them. Training and the planner share these steps."""

import dataclasses
import logging
from typing import NamedTuple

from ml_collections import ConfigDict

from ..configs.loading import plain
from ..configs.presets import PRESETS
from ..errors import UserError, check_choice
from ..inputs.tokenizer import Tokenizer
from ..layers.forms import Forms
from ..sharding import Layout
from ..weights.hub import Unreachable
from ..weights.selection import choose_formats, choose_forms
from ..weights.sources import Source, open_preset, open_source
from .objective import Objective
from .program import Model, Program
from .rewards import reward_model_bytes
from .rollouts import size_rollouts

log = logging.getLogger(__name__)


class Models(NamedTuple):
    objective: Objective
    source: Source  # with the heads that the objective needs
    reference: Source | None  # or the teacher; `source` itself where the model is its own


def open_model(config: ConfigDict) -> Source:
    """Returns the model that `model.source` names, or else the preset with `model.fields`."""
    if not config.model.source and config.model.preset:
        trains = config.tokenizer.train_vocab and not config.tokenizer.source
        vocabulary = {"vocab_size": config.tokenizer.train_vocab} if trains else {}
        return open_preset(config.model.preset, vocabulary | dict(config.model.fields))
    if config.model.fields and not config.model.preset:
        raise UserError(
            "model.fields changes a preset. Set model.preset, or leave it empty to use model.source as it is."
        )
    source = open_source(config.model.source)
    # Beside a source, the preset and its fields only describe it, for a plan that cannot reach it.
    for field, value in plain(config.model.fields).items():
        if (own := source.config.get(field)) != value:
            has = f"has {own!r}" if field in source.config else "does not set it"
            raise UserError(
                f"model.fields sets {field} to {value!r}, but {source.name} {has}, and the fields change only a preset."
                " To train that model as it is, add --config.model.fields={}. To change it, edit config.json in a copy"
                " of its folder. To train the preset from random weights, leave model.source empty."
            )
    return source


def models_for(config: ConfigDict, objective: Objective, source: Source, tokenizer: Tokenizer | None) -> Models:
    """A plan has no tokenizer. It needs only sizes, so there a teacher's preset serves if that is out of reach."""
    if source.arch.scores and not objective.trains_scores:
        raise UserError(f"model.source: {source.name} is a reward model, which only objective.name=reward trains.")
    source, key = source.with_fields(objective.model_fields(source, tokenizer)), objective.reference_key
    if not objective.uses_reference or not config.objective[key]:
        return Models(objective, source, source if objective.uses_reference else None)
    try:
        second = open_source(config.objective[key], f"objective.{key}")
    except Unreachable as error:
        if tokenizer or key != "teacher" or not (preset := config.objective.teacher_preset):
            raise
        check_choice("objective.teacher_preset", preset, PRESETS)
        log.warning("%s\nGoing by objective.teacher_preset=%s instead.", error, preset)
        second = open_preset(preset)
    if second.arch.scores:
        raise UserError(f"objective.{key}: {second.name} is a reward model, and predicts no tokens.")
    return Models(objective, source, second)


def build_program(config: ConfigDict, layout: Layout, models: Models, began_adapted: bool | None = None) -> Program:
    """`began_adapted` is for a resumed run, whose source is its own folder."""
    (objective, source, reference), theirs = models, None
    forms = choose_forms(config, source)
    if reference and objective.reference_key == "teacher":
        formats = choose_formats(ConfigDict({**config.quant, "weights": config.objective.teacher_quant}), reference)
        merged = reference.adapter and config.objective.teacher_quant == "none"
        theirs = Model(reference.arch, Forms(quantized={} if merged else formats), config.objective.teacher_dtype)
    elif reference and config.objective.reference:
        formats = {} if reference.adapter else choose_formats(config.quant, reference)  # rounding would undo a merge
        theirs = Model(reference.arch, Forms(quantized=formats))
    elif reference:  # a new adapter changes nothing at first, so the reference does without it
        adapted = source.adapter is not None if began_adapted is None else began_adapted
        theirs = Model(source.arch, forms if adapted else dataclasses.replace(forms, lora=None))
    program = Program(config, layout, objective, Model(source.arch, forms), theirs)
    if objective.group:
        program.beside |= size_rollouts(config, program).bytes
    if objective.rewarded:
        program.beside |= reward_model_bytes(config, program)
    return program
