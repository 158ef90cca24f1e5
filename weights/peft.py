"""Adapters in PEFT's format: `adapter_config.json`, and `adapter_model.safetensors`."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..inputs.tokenizer.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES, Tokenizer
from ..layers.architecture import Architecture
from ..layers.decoder import Decoder
from ..layers.lora import Lora, rows_name
from ..layers.parameters import specs
from .derived import FLOAT32
from .family import Family, Fields
from .hub import Repository, write_json
from .mapping import Index, Link, Weights, links
from .peft_ends import ROWS, End, alpha_for, take_ends
from .safetensors_io import ADAPTER_FILES, LazyTensor, open_file, write_file

CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
# Each of these changes what an adapter computes, or the base that it belongs to.
_UNSUPPORTED = (
    "use_dora", "lora_bias", "use_qalora", "layer_replication", "alora_invocation_tokens", "arrow_config", "use_bdlora",
    "loftq_config",
)  # fmt: skip
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Where PEFT keeps one pair of factors."""

    module: str
    link: Link  # of the weight that they adapt
    parameter: str = ""  # of transformers 5's module for all of a layer's experts

    @property
    def group(self) -> tuple[str, ...]:
        return tuple(name.removesuffix(".weight") for name in self.link.names)

    def b_link(self, rank: int) -> Link:
        """B's rows are fused as the weight's are."""
        names = tuple(f"{module}.lora_b" for module in self.group)
        shapes = tuple((*shape[:-1], rank) for shape in self.link.shapes)
        return dataclasses.replace(self.link, names=names, shapes=shapes, transposed=False)


def _slots(family: Family, arch: Architecture, parameters: set[str]) -> Iterator[_Slot]:
    """`parameters` are the experts' that are adapted. With both, PEFT wraps the module twice."""
    for link in links(family, arch):
        if link.names[0].startswith("blocks.") and link.tensor.endswith(".weight") and len(link.shapes[0]) == 2:
            yield _Slot(link.tensor.removesuffix(".weight"), link)
        experts, _, which = link.names[0].rpartition(".experts.")
        if len(link.at) == 2 and link.at[1] == 0 and which != "up.weight" and arch.experts:
            parameter = "gate_up_proj" if which == "gate.weight" else "down_proj"
            names = link.names + ((f"{experts}.experts.up.weight",) if which == "gate.weight" else ())
            shapes = ((arch.experts.count, *link.shapes[0]),) * len(names)
            module = re.sub(r"(\.\d+\.).*", r"\1mlp.experts", link.tensor)
            module += ".base_layer" if parameter == "gate_up_proj" and len(parameters) == 2 else ""
            if parameter in parameters:
                yield _Slot(module, Link(module, names, link.at[:1], shapes, 1, False), parameter)


def default_groups(family: Family, arch: Architecture) -> list[tuple[str, ...]]:
    """The blocks' dense layers, in the groups that transformers holds as one matrix."""
    fused = [slot.group for slot in _slots(family, arch, {"gate_up_proj", "down_proj"}) if len(slot.link.at) == 1]
    matrices = [name.removesuffix(".weight") for name, spec in specs(Decoder(arch)).items() if spec.is_matrix]
    alone = [(name,) for name in matrices if name.startswith("blocks.") and not any(name in each for each in fused)]
    return list(dict.fromkeys(fused + alone))


@dataclasses.dataclass(frozen=True)
class _Held:
    """`Weights` in memory, and large ones that are made when they are first read."""

    arrays: Mapping[str, np.ndarray]
    lazy: Mapping[str, Callable[[], np.ndarray]]

    def dtype(self, name: str) -> np.dtype:
        return FLOAT32

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        return np.array((self.lazy[name]() if name in self.lazy else self.arrays[name])[index], dtype)


def open_adapter(repository: Repository, config: Fields) -> dict[str, LazyTensor]:
    """Returns the adapter's tensors by the base's names, after refusing settings that we would not compute alike."""
    config.choice("peft_type", ["LORA"])
    config.choice("bias", ["none"], "none")
    for name in _UNSUPPORTED:
        if config.values.get(name):
            raise UserError(f"{config.place}: {name} is not supported.")
    if str(config.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise UserError(f"{config.place}: init_lora_weights changes the base. Have PEFT convert it to a plain LoRA.")
    if not (files := next(filter(None, (repository.fetch([name]) for name in ADAPTER_FILES)), None)):
        raise UserError(f"{repository.name} has no {ADAPTER_FILES[0]}.")
    return {name.removeprefix(_PREFIX): each for name, each in open_file(files[0]).items()}


def vocab_size(
    repository: Repository, config: Fields, tensors: Mapping[str, LazyTensor], family: Family, base: Architecture
) -> int:
    """Returns the number of tokens in the adapter's model. PEFT grows the base to hold the adapter's tokenizer."""
    ends = [end for end in take_ends(dict(tensors), config, *_end_modules(family, base).values(), tied=False) if end]
    if shown := next(filter(None, (end.vocab_size for end in ends)), None):
        return shown
    files = repository.fetch([name for name in TOKENIZER_FILES if "*" not in name])
    tokens = Tokenizer.load(repository.folder).vocab_size if any(each.name in VOCABULARY_FILES for each in files) else 0
    return max(base.vocab_size, tokens, *(index + 1 for end in ends for index in end.ids))


def _end_modules(family: Family, arch: Architecture) -> dict[str, str]:
    """Returns transformers' modules for our embed.weight and head.weight, in that order."""
    tensors = {link.names[0]: link.tensor for link in links(family, arch.body)}
    return {name: tensors[name].removesuffix(".weight") for name in ("embed.weight", "head.weight")}


def _read_ends(
    ends: Mapping[str, End], arch: Architecture, base: Callable[[str], np.ndarray], place: str
) -> tuple[dict[str, Callable[[], np.ndarray]], dict[str, End]]:
    """Returns readers of the weights that the adapter replaces whole, and the ends in which it replaces only rows."""
    whole: dict[str, Callable[[], np.ndarray]] = {}
    for name, end in ends.items():
        if not end.fits(arch.vocab_size, arch.hidden_size) or (end.bias and not arch.head_bias):
            raise UserError(
                f"{place}: its tensors for {name} do not fit {arch.vocab_size} tokens of width {arch.hidden_size}."
                " Check base_model_name_or_path."
            )
        if end.replaces_all:
            whole[name] = functools.cache(functools.partial(end.matrix, functools.partial(base, name)))
        if end.bias:
            whole["head.bias"] = end.bias.read
    return whole, {name: end for name, end in ends.items() if end.rows and name not in whole}


def read_peft(
    config: Fields, tensors: dict[str, LazyTensor], family: Family, arch: Architecture, base: Callable[[], Weights]
) -> tuple[Architecture, Lora, Weights]:
    """Layers with a lower rank, or none, are filled up with zeros, and a scale of their own goes into their B.

    Factors on the embedding or the head are merged into it. `base` gives the base's weights, if that needs them.
    """
    place, base_is_tied = config.place.removesuffix(f"/{CONFIG}"), arch.tied
    embed, head = take_ends(tensors, config, *_end_modules(family, arch).values(), tied=arch.tied)
    ends = {"embed.weight": embed}
    if head and not arch.scores:
        arch, ends = dataclasses.replace(arch, tied=False), ends | {"head.weight": head}
    lazy, with_rows = _read_ends(
        ends, arch, lambda name: base().read("embed.weight" if base_is_tied else name, (), FLOAT32), place
    )

    named = " ".join(config.get("target_parameters", []))
    found = [
        (slot, tensors.pop(f"{slot.module}.lora_A.weight").read(), tensors.pop(f"{slot.module}.lora_B.weight").read())
        for slot in _slots(family, arch, {each for each in ("gate_up_proj", "down_proj") if each in named})
        if {f"{slot.module}.lora_{factor}.weight" for factor in "AB"} <= tensors.keys()
    ]
    whole = [link for link in links(family, arch) if link.tensor in tensors]
    if unknown := sorted(tensors.keys() - {link.tensor for link in whole}):
        raise UserError(f"{place}: {unknown[0]} is neither a weight of the base nor a factor for its blocks' layers.")
    if not found:
        raise UserError(f"{place} has no LoRA factors.")

    def rank_of(slot: _Slot, a: np.ndarray) -> int:
        return len(a) // math.prod(slot.link.shapes[0][:-2])

    lora = Lora(
        groups=tuple(dict.fromkeys(slot.group for slot, *_ in found)),
        rank=max(rank_of(slot, a) for slot, a, _ in found),
        alpha=config.get("lora_alpha", 8),
        stabilized=bool(config.get("use_rslora", False)),
        whole=tuple(dict.fromkeys([*lazy, *(name for link in whole for name in link.names)])),
        tokens=tuple((name, end.ids) for name, end in with_rows.items()),
    )
    ours = specs(Decoder(arch))
    every = lora.specs(ours) | {name: ours[name] for name in lora.whole if name not in lazy}
    arrays = {name: np.zeros(spec.shape, np.float32) for name, spec in every.items()}
    for slot, a, b in found:
        rank, (*experts, _, inputs) = rank_of(slot, a), slot.link.shapes[0]
        count, out = math.prod(experts), sum(shape[-2] for shape in slot.link.shapes)
        if (a.shape, b.shape) != ((count * rank, inputs), (out, count * rank)):
            raise UserError(f"{place}: the factors of {slot.module}, {b.shape} × {a.shape}, do not fit the base.")
        name = f"{slot.module.removesuffix('.base_layer')}.{slot.parameter}".rstrip(".")
        scale = dataclasses.replace(lora, rank=rank, alpha=alpha_for(config, name)).scale / lora.scale
        arrays[f"{slot.group[0]}.lora_a"][slot.link.at][..., :rank, :] = a.reshape(*experts, rank, inputs)
        b, link = np.moveaxis(b.reshape(out, rank, count), -1, 0).astype(np.float32), slot.b_link(rank)
        for each in link.names:
            arrays[each][link.at][..., :rank] = scale * link.split(b, each)
    for link in (link for link in links(family, arch) if link.names[0] in arrays):
        if link.tensor not in tensors or tensors[link.tensor].shape != link.shape:
            raise UserError(f"{place} must have {link.tensor} as {list(link.shape)}, as it replaces others like it.")
        for name in link.names:
            arrays[name][link.at] = link.split(tensors[link.tensor].read(), name)
    arrays |= {rows_name(name): end.rows.read() for name, end in with_rows.items() if end.rows}
    return arch, lora, _Held(arrays, lazy)


def write_peft(folder: Path, lora: Lora, weights: Weights, family: Family, arch: Architecture, base: str) -> None:
    # Experts go in transformers 5's form, unless the adapter came in the older one, with an A each for gate and up.
    apart = any(len(group) == 1 and re.search(r"\.experts\.(gate|up)$", group[0]) for group in lora.groups)
    candidates = [] if apart else _slots(family, arch, {"gate_up_proj", "down_proj"})
    parameters = {slot.parameter for slot in candidates if slot.parameter and slot.group in lora.groups}
    slots = [slot for slot in _slots(family, arch, parameters) if slot.group in lora.groups]
    slots = [slot for slot in slots if apart or len(slot.link.at) == 1]
    if missing := set(lora.groups) - {slot.group for slot in slots}:
        raise UserError(f"PEFT has no form for {min(missing)[0]} in this family. Merge the adapter with --to=hf.")

    # transformers 5 has other names for these than its checkpoints do, and PEFT saves no part of a module.
    partly = [name for name in specs(Decoder(arch)) if name not in lora.whole and _sibling(name) in lora.whole]
    routed = [name for name in (*lora.whole, *lora.factors) if ".router." in name]
    if unfit := [*map(_sibling, partly), *routed, *(name for name in lora.whole if ".experts." in name)]:
        raise UserError(f"PEFT cannot load an adapter that trains {unfit[0]} this way. Merge it with --to=hf.")

    arrays = {}
    for slot in slots:
        at, out = tuple(slice(each, each + 1) for each in slot.link.at), sum(shape[-2] for shape in slot.link.shapes)
        a, b = weights.read(f"{slot.group[0]}.lora_a", at, FLOAT32), slot.b_link(lora.rank).join(weights, FLOAT32)
        arrays[f"{slot.module}.lora_A.weight"] = a.reshape(-1, a.shape[-1])
        arrays[f"{slot.module}.lora_B.weight"] = np.moveaxis(b.reshape(-1, out, lora.rank), 0, -1).reshape(out, -1)
    modules = _end_modules(family, arch)
    arrays |= {f"{modules[name]}.{ROWS}": weights.read(rows_name(name), (), FLOAT32) for name, _ in lora.tokens}
    tensors = {name: LazyTensor(array.shape, FLOAT32, array.view) for name, array in arrays.items()}
    whole = []
    for link in links(family, dataclasses.replace(arch, tied=False)):
        link = (
            dataclasses.replace(link, names=("embed.weight",)) if arch.tied and link.names == ("head.weight",) else link
        )
        if link.names[0] in lora.whole:
            tensors[link.tensor] = LazyTensor(link.shape, FLOAT32, functools.partial(link.join, weights, FLOAT32))
            whole.append(link.tensor.rpartition(".")[0])
    write_file(folder / ADAPTER_FILES[0], {_PREFIX + name: tensor for name, tensor in tensors.items()})

    name, _, revision = base.rpartition("@") if re.search("@[0-9a-f]{40}$", base) else (base, "", None)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if arch.scores else "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.stabilized,
        "fan_in_fan_out": any(slot.link.transposed for slot in slots),
        "target_modules": sorted({_within_layer(slot.module) for slot in slots if not slot.parameter}),
        "modules_to_save": sorted(set(whole)) or None,
    }
    if lora.tokens:
        config["trainable_token_indices"] = {modules[name]: list(ids) for name, ids in lora.tokens}
    if parameters:
        config["target_parameters"] = [f"mlp.experts.{each}" for each in sorted(parameters, reverse=True)]
    write_json(folder / CONFIG, config)


def _sibling(name: str) -> str:
    """A module's bias for its weight, and its weight for its bias."""
    module, _, kind = name.rpartition(".")
    return f"{module}.{'bias' if kind == 'weight' else 'weight'}"


def _within_layer(module: str) -> str:
    return re.split(r"\.\d+\.", module)[-1]
