"""From a config's `lora`, `quant` and `prune` sections to the weights that each applies to."""

import dataclasses
import functools
import re
from collections.abc import Callable, Container

import jax
import numpy as np

from ..configs.base import LoraConfig, PruneConfig, QuantConfig
from ..errors import UserError, check_choice
from ..kernels.quant_formats import Format
from ..layers import sparse
from ..layers.lora import Lora, rows_name
from ..layers.rounded import LARGEST
from ..layers.weight_plan import WeightPlan
from .derived import Derived, matrix_of
from .mapping import ADDED_HEADS, Index, Weights, links
from .peft import default_groups
from .sources import ModelSource

_GATES = "router,shared_gate"  # small, and a slight change in them changes which experts run


def select(source: ModelSource, patterns: str, key: str = "") -> list[str]:
    """The weights that one of the comma-separated regular expressions matches, in whole parts of a dotted name.

    Our names count, and the checkpoint's. With `key`, a pattern that matches nothing is an error.
    """
    names, chosen = _names(source), set()
    for pattern, search in _searches(patterns, key).items():
        found = {name for name, aliases in names.items() if any(map(search, aliases))}
        if key and not found:
            raise _no_match(key, pattern, source, "applies to all layers alike,")
        chosen |= found
    return [name for name in names if name in chosen]


def _searches(patterns: str, key: str) -> dict[str, Callable[[str], object]]:
    searches: dict[str, Callable[[str], object]] = {}
    for pattern in filter(None, map(str.strip, patterns.split(","))):
        try:
            searches[pattern] = re.compile(rf"(^|\.)(?:{pattern})($|\.)").search
        except re.error as error:
            raise UserError(f"{key}: {pattern!r} is no regular expression ({error}).") from None
    return searches


def _no_match(key: str, pattern: str, source: ModelSource, layers: str) -> UserError:
    known = dict.fromkeys(re.sub(r"^blocks\.\d+\.|\.\w+$", "", name) for name in source.specs)
    return UserError(
        f"{key}: {pattern!r} matches no weight of {source.name}. A pattern {layers} and may use the checkpoint's names"
        f" or these: {', '.join(known)}."
    )


def _names(source: ModelSource) -> dict[str, set[str]]:
    """Each weight's names, without the numbers of layers and experts, which are stacked and cannot be told apart."""
    names = {name: {name} for name in source.specs}
    for link in links(source.family, source.arch):
        for name in link.names:
            names[name].add(link.tensor)
    return {name: {re.sub(r"\.\d+\.", ".N.", each) for each in aliases} for name, aliases in names.items()}


def _matrices(source: ModelSource, patterns: str, key: str) -> list[str]:
    """Of the blocks. Without patterns, all but the routers."""
    chosen = select(source, patterns or "blocks", key)
    spared = [] if patterns else select(source, _GATES)
    names = [name for name in chosen if name.startswith("blocks.") and source.specs[name].is_matrix]
    if outside := [name for name in chosen if source.specs[name].is_matrix and name not in names]:
        raise UserError(f"{key} matches {outside[0]}, and applies only to the dense layers in the blocks.")
    if not names:
        raise UserError(f"{key}: {patterns!r} matches no dense layer.")
    return [name for name in names if name not in spared]


def _unskipped(quant: QuantConfig, source: ModelSource) -> list[str]:
    # The default names modules that many models lack.
    skipped = select(source, quant.skip, "" if quant.skip == QuantConfig.skip else "quant.skip")
    return [name for name, spec in source.specs.items() if spec.is_matrix and name not in (*skipped, "score.weight")]


def _added_heads(source: ModelSource) -> set[str]:
    """A reward or vision head may be new, and so trains in full under an adapter."""
    return {f"{module}.weight" for module in ADDED_HEADS.values()} & source.specs.keys()


def make_format(quant: QuantConfig, kind: str) -> Format:
    return Format(kind, quant.block, quant.nested, quant.int8_activations)


def choose_formats(quant: QuantConfig, source: ModelSource) -> dict[str, Format]:
    """By `quant.weights`, or where that is none, as the source was stored or tuned."""
    if quant.weights == "none":
        change = {"int8_activations": True} if quant.int8_activations else {}
        return {name: dataclasses.replace(format, **change) for name, format in source.formats.items()}  # type: ignore[arg-type]
    return dict.fromkeys(_unskipped(quant, source), make_format(quant, quant.weights))


def choose_lora(config: LoraConfig, source: ModelSource) -> Lora | None:
    if not config.rank:
        return None
    if source.adapter:
        lora = source.adapter.lora
        if config.rank != lora.rank:
            raise UserError(
                f"lora.rank is {config.rank}, but {source.name} is an adapter of rank {lora.rank}. Use that to go on"
                " training it, or merge it first with convert.py."
            )
        asked, defaults = _new_lora(config, source), LoraConfig()
        agrees = {
            "alpha": asked.alpha == lora.alpha,
            "stabilized": asked.stabilized == lora.stabilized,
            "targets": asked.factors.keys() == lora.factors.keys(),
            "train": set(asked.whole) == set(lora.whole),
        }
        if key := next(
            (key for key, same in agrees.items() if not same and getattr(config, key) != getattr(defaults, key)), None
        ):
            raise UserError(f"lora.{key} differs from the adapter {source.name}'s. Leave it at its default to go on.")
        whole = [name for name in lora.whole if name in source.specs] + sorted(_added_heads(source) - set(lora.whole))
        return dataclasses.replace(lora, dropout=config.dropout, whole=tuple(whole), tokens=_tokens(source, whole))
    return _new_lora(config, source)


def _new_lora(config: LoraConfig, source: ModelSource) -> Lora:
    whole = set(select(source, config.train, "lora.train")) | _added_heads(source)
    whole |= {name for link in links(source.family, source.arch) if whole & set(link.names) for name in link.names}
    targets = {name.removesuffix(".weight") for name in _matrices(source, config.targets, "lora.targets")}
    groups = [group for group in default_groups(source.family, source.arch) if targets & set(group)]
    groups = [group for group in groups if f"{group[0]}.weight" not in whole]
    if not groups:
        raise UserError("lora.train covers every layer of lora.targets. For full training, set lora.rank=0.")
    return Lora(
        groups=tuple(groups),
        rank=config.rank,
        alpha=config.alpha,
        stabilized=config.stabilized,
        dropout=config.dropout,
        whole=tuple(sorted(whole)),
        tokens=_tokens(source, whole),
    )


def _tokens(source: ModelSource, whole: Container[str]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((name, ids) for name, ids in source.token_rows.items() if name not in whole)


def plan_weights(
    source: ModelSource, *, lora_config: LoraConfig, quant: QuantConfig, prune: PruneConfig, freeze: str, decayed: str
) -> WeightPlan:
    """Decides which of a model's weights are trained, adapted, quantized, pruned and decayed in a training run.

    `freeze` and `decayed` are the patterns `train.freeze` and `optimizer.decayed`.
    """
    lora = choose_lora(lora_config, source)
    frozen, frozen_layers = choose_frozen(freeze, source)
    if lora and freeze:
        raise UserError("Under an adapter all is frozen but lora.targets and lora.train. Leave train.freeze empty.")
    if source.tokens_to_train and (stuck := frozen & source.token_rows.keys()):
        raise UserError(f"train.freeze holds {min(stuck)}, so the new tokens could not be learned. Leave it out there.")
    frozen = frozenset(source.specs.keys() - set(lora.whole)) if lora else frozen
    if quant.weights != "none" and not lora:
        raise UserError(
            f"quant.weights={quant.weights} holds weights that cannot train. Add an adapter with lora.rank, or train"
            f" float weights for that format with quant.train_for={quant.weights}."
        )
    quantized = {name: format for name, format in choose_formats(quant, source).items() if lora and name in frozen}
    rounded: dict[str, str | Format] = {}
    if quant.train_bits != "none":
        check_choice("quant.train_bits", quant.train_bits, ["none", *LARGEST])
        # The head's normalizer and its target's logit are two products, which must not be rounded apart.
        rounded = {name: quant.train_bits for name in _unskipped(quant, source) if name.startswith("blocks.")}
    if quant.train_for != "none":
        if rounded or lora:
            raise UserError(
                "quant.train_for goes with neither quant.train_bits nor lora.rank. For QLoRA, set quant.weights."
            )
        rounded = dict.fromkeys(_unskipped(quant, source), make_format(quant, quant.train_for))
    if rounded and quantized:
        raise UserError(
            "quant.train_bits rounds float weights, and these are held quantized. Set one of the two to none."
        )
    pruned = choose_pruned(prune, source)
    if pruned and lora:
        raise UserError(
            "An adapter would fill in what pruning removes. Prune the base with convert.py, then tune that."
        )
    return WeightPlan(
        lora=lora,
        frozen=frozen,
        quantized=quantized,
        rounded=rounded,
        pruned=tuple(name for name in pruned if name not in frozen),
        frozen_layers=frozen_layers,
        decayed=frozenset(with_factors(select(source, decayed, "optimizer.decayed"), lora)) if decayed else None,
    )


def with_factors(names: list[str], lora: Lora | None) -> list[str]:
    """The names, and those of the factors and rows that adapt them."""
    own: dict[str, tuple[str, ...]] = {}
    if lora:
        own = {**lora.factors, **{name: (rows_name(name),) for name, _ in lora.tokens}}
    return list(dict.fromkeys([*names, *(each for name in names for each in own.get(name, ()))]))


def choose_frozen(patterns: str, source: ModelSource) -> tuple[frozenset[str], dict[str, np.ndarray]]:
    """The weights that are frozen whole, and masks for those that are in some layers. Here patterns may name layers."""
    if not patterns:
        return frozenset(), {}
    searches = _searches(patterns, "train.freeze")
    masks: dict[str, np.ndarray] = {}
    unmatched = set(searches)
    for link in links(source.family, source.arch):
        for name in link.names:
            shape, (_, run, *module) = source.specs[name].shape, name.split(".")
            ours = f"layers.{source.arch.runs[int(run)][link.at[0]]}.{'.'.join(module)}" if link.at else name
            found = {pattern for pattern, search in searches.items() if search(ours) or search(link.tensor)}
            stack = [size if axis < len(link.at) else 1 for axis, size in enumerate(shape)]
            masks.setdefault(name, np.zeros(stack, bool))[link.at] = bool(found)
            unmatched -= found
    if unmatched:
        raise _no_match("train.freeze", min(unmatched), source, "may name layers, as in layers.[0-3],")
    if len(frozen := frozenset(name for name, mask in masks.items() if mask.all())) == len(masks):
        raise UserError("train.freeze leaves no weight to train.")
    return frozen, {name: mask for name, mask in masks.items() if mask.any() and name not in frozen}


def prune_settings(config: PruneConfig) -> tuple[float, tuple[int, int] | None]:
    """The final share of zeros, and N:M."""
    if not config.pattern:
        return config.sparsity, None
    match = re.fullmatch(r"(\d+):(\d+)", config.pattern)
    if not match or not 0 < int(match[1]) < int(match[2]):
        raise UserError(f"prune.pattern is {config.pattern!r}; write N:M, such as 2:4, to keep N of every M weights.")
    share = 1 - int(match[1]) / int(match[2])
    if config.sparsity and abs(config.sparsity - share) > 1e-6:
        raise UserError(f"prune.pattern={config.pattern} is a sparsity of {share:g}. Leave prune.sparsity at 0.")
    return share, (int(match[1]), int(match[2]))


def choose_pruned(config: PruneConfig, source: ModelSource) -> list[str]:
    share, pattern = prune_settings(config)
    names = prunable(config, source) if share else []
    for name in names:
        if pattern and (inputs := source.specs[name].shape[-1]) % pattern[1]:
            raise UserError(
                f"prune.pattern={config.pattern}: {pattern[1]} does not divide the {inputs} inputs of {name}."
            )
    return names


def prunable(config: PruneConfig, source: ModelSource) -> list[str]:
    return _matrices(source, config.targets, "prune.targets")


def pruned_source(config: PruneConfig, source: ModelSource) -> ModelSource:
    """The source with its weights pruned at one stroke, as they are read."""
    if not (names := choose_pruned(config, source)):
        return source
    share, pattern = prune_settings(config)
    cut = jax.jit(functools.partial(sparse.prune, share=share, pattern=pattern))

    def edit(weights: Weights) -> Weights:
        def matrix(name: str, at: Index) -> np.ndarray:
            return np.asarray(cut(matrix_of(weights, name, at)))

        return Derived(weights, {name: source.specs[name] for name in names}, matrix, stored_as=None)

    return source.edited(edit)
