"""A conversion as the config describes it: what is read, and which writer gets it."""

import functools
from collections.abc import Mapping
from pathlib import Path

from ..configs.base import PruneConfig, QuantConfig, TokenizerConfig
from ..errors import UserError
from ..kernels.quant_formats import Format
from .converted import export_orbax
from .derived import rounded
from .export import export_hf, export_peft
from .selection import choose_formats, pruned_source
from .sources import ModelSource, open_source
from .tokenizer_files import optional_tokenizer

KINDS = ("hf", "orbax", "peft")
SHARD_BYTES = 5 * 10**9


def open_for(
    name: str, quant: QuantConfig, prune: PruneConfig, *, to: str, dtype: str
) -> tuple[ModelSource, Mapping[str, Format]]:
    """The source, pruned if the config says so, and the formats that its weights are to have."""
    source = pruned_source(prune, open_source(name))
    formats = choose_formats(quant, source) if quant.weights != "none" or not source.adapter else {}
    if to == "peft" and (formats or source.edits or dtype != "auto"):
        raise UserError("--to=peft writes the adapter as it is, so it takes no dtype, quant or prune setting.")
    if prune.format != "none":
        raise UserError(
            "prune.format is how serve.py holds a pruned model. Files hold its zeros, so leave the key out."
        )
    return source, formats


def as_quantized(quant: QuantConfig, source: ModelSource, formats: Mapping[str, Format]) -> ModelSource:
    """With the values that `quant.weights` gives it."""
    edit = functools.partial(rounded, specs=source.specs, formats=formats)
    return source if quant.weights == "none" else source.edited(edit)


def write(
    source: ModelSource,
    formats: Mapping[str, Format],
    quant: QuantConfig,
    tokenizer_config: TokenizerConfig,
    *,
    to: str,
    output: Path,
    dtype: str,
    shard_bytes: int = SHARD_BYTES,
) -> bool:
    """Returns whether there was a tokenizer to write too."""
    tokenizer = optional_tokenizer(tokenizer_config, source)
    if to == "hf":
        export_hf(as_quantized(quant, source, formats), tokenizer, output, dtype, shard_bytes)
    elif to == "orbax":
        export_orbax(source, tokenizer, output, dtype, formats)
    else:
        export_peft(source, tokenizer, output)
    return tokenizer is not None
