"""The weights as the engine holds them: plain, quantized or sparse, with any adapters beside them."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import UserError, check_choice
from ...kernels.quant_formats import Format
from ...layers import sparse
from ...layers.dense import LeftOperand
from ...layers.lora import Adapted, rows_name
from ...layers.parameters import Params, Spec, abstract
from ...layers.quantized import Quantized, QuantizedLeftOperand
from ...layers.token_rows import TokenRows
from ...layers.weight import is_weight
from ...sharding import Layout
from ...weights.selection import choose_formats, prunable, pruned_source
from ...weights.sources import ModelSource, open_source
from .config import EngineConfig

log = logging.getLogger(__name__)


class EngineWeights(Protocol):
    @property
    def formats(self) -> Mapping[str, Format]: ...

    @property
    def numbers(self) -> Mapping[str, int]:
        """The adapters' tags, by name."""

    @property
    def adapters(self) -> Mapping[str, ModelSource]:
        """The adapters that requests may name."""

    def load(self, like: Params, layout: Layout, dtype: jnp.dtype, layers: range | None = None) -> Params: ...


def for_decoding(weight: Any, name: str, spec: Spec, layout: Layout) -> Any:
    """A CPU multiplies a few tokens fastest with the weights as the left operand."""
    if layout.platform != "cpu" or not spec.is_matrix or ".experts." in name:
        return weight
    if isinstance(weight, Quantized) and layout.mesh.size == 1 and not weight.format.int8_activations:
        return QuantizedLeftOperand.of(weight)
    return weight if is_weight(weight) else LeftOperand(weight)


class ServedWeights:
    """An adapter that is served alone is merged as it loads, unless its base is quantized or sparse."""

    def __init__(self, config: EngineConfig, source: ModelSource):
        self._source = pruned_source(config.prune, source)
        self._specs = source.specs
        self.formats = choose_formats(config.quant, source)
        self.numbers = {"": 0} | {name: number for number, name in enumerate(config.serve.adapters, 1)}
        base = source.adapter.base if source.adapter else source
        self.adapters = {name: _open(name, path, base) for name, path in config.serve.adapters.items()}
        self._adapters = {self.numbers[name]: adapter for name, adapter in self.adapters.items()}
        for other in self._adapters.values():
            if other.formats and other.formats != self.formats:
                kind = next(iter(other.formats.values())).kind
                log.warning(
                    "%s was trained on a base in %s, which this one is not. See quant.weights.", other.name, kind
                )
        if source.adapter and (self.formats or self._adapters or config.prune.format != "none"):
            if source.adapter.lora.whole and self._adapters:
                raise UserError(f"{source.name} replaces whole weights, so serve.adapters cannot share its base.")
            self._adapters[0] = source
        if self.adapters and source.adapter and base.resized_from:
            raise UserError(f"{source.name} adds tokens, so serve.adapters cannot share its base. Serve it alone.")
        if self._adapters and self._source is not source:
            raise UserError("Prune the base with convert.py before serving adapters beside it.")

        check_choice("prune.format", config.prune.format, ("none", *sparse.FORMATS))
        targets = [] if config.prune.format == "none" else prunable(config.prune, source)
        self._sparse = dict.fromkeys(targets, config.prune.format)
        if both := self._sparse.keys() & self.formats.keys():
            raise UserError(f"{min(both)} cannot be both sparse and quantized. Change prune.targets or quant.skip.")

    def load(self, like: Params, layout: Layout, dtype: jnp.dtype, layers: range | None = None) -> Params:
        """`layers` takes that part of each weight's leading axis. Adapters are held in `dtype`."""
        params = {}
        for name, each in like.items():  # one at a time, since rearranging a weight copies it
            load = self._source.load_apart if 0 in self._adapters else self._source.load
            weight = load({name: each}, layers=layers)[name]
            if name in self._sparse:
                weight = jax.device_put(sparse.Sparse.of(np.asarray(weight), self._sparse[name]), layout.sharding())
            weight = for_decoding(weight, name, self._specs[name], layout)
            params[name] = self._with_rows(name, self._adapted(name, weight, layout, dtype, layers), layout, dtype)
        return params

    def _with_rows(self, name: str, weight: object, layout: Layout, dtype: jnp.dtype) -> object:
        values: list[jax.Array] = []
        ids: tuple[int, ...] = ()
        owners: tuple[int, ...] = ()
        for number, source in self._adapters.items():
            assert source.adapter is not None
            if own := source.token_rows.get(name):
                spec = source.adapter.lora.specs(self._specs)[rows_name(name)]
                values += source.load_apart(abstract({rows_name(name): spec}, layout, dtype)).values()
                ids, owners = ids + own, owners + (number,) * len(own)
        return TokenRows(weight, jnp.concatenate(values), ids, owners) if ids else weight

    def _adapted(self, name: str, weight: object, layout: Layout, dtype: jnp.dtype, layers: range | None) -> object:
        a, b = [], []
        owners: tuple[int, ...] = ()
        for number, source in self._adapters.items():
            assert source.adapter is not None
            lora = source.adapter.lora
            if names := lora.factors.get(name):
                every = lora.specs(self._specs)
                like = abstract({each: every[each] for each in names}, layout, dtype)
                factors = source.load_apart(like, layers=layers)
                a.append(factors[names[0]])
                b.append(lora.scale * factors[names[1]])
                owners += (number,) * lora.rank
        return Adapted(weight, jnp.concatenate(a, -2), jnp.concatenate(b, -1), owners=owners) if owners else weight


def _open(name: str, path: str, base: ModelSource) -> ModelSource:
    key = f"serve.adapters.{name}"
    source = open_source(path, key, base)
    if not name or source.adapter is None:
        raise UserError(f"{key}: {path} is not an adapter. Give NAME=SOURCE, with a LoRA run or a PEFT folder.")
    if source.adapter.lora.whole:
        raise UserError(f"{key} replaces {source.adapter.lora.whole[0]}, and so cannot share the base. Serve it alone.")
    if source.arch.vocab_size != base.arch.vocab_size or source.arch.tied != base.arch.tied:
        change = "adds tokens" if source.arch.tied == base.arch.tied else "unties the head"
        raise UserError(f"{key} {change}, and so cannot share the base. Serve it alone, with --model={path}.")
    if source.adapter.base_name not in (base.name, base.identity, base.identity.partition("@")[0]):
        log.warning("%s was trained on %s, and is served over %s.", key, source.adapter.base_name, base.identity)
    return source
