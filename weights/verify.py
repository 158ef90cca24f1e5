"""Compares our logits with those of transformers, in float32 on the CPU. Each side holds the whole model in turn.

A reward model has one logit at each position, its score.
"""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..configs.loading import load_config
from ..errors import UserError
from ..layers.attention import attend_in_rows
from ..layers.context import make_context
from ..layers.decoder import Decoder
from ..layers.parameters import Params, abstract, bind
from ..sharding import make_layout
from .sources import ModelSource, open_source

TOKENS = 128
TOLERANCE = 1e-4  # as a share of the largest logit, or of 1 if that is more


@dataclasses.dataclass(frozen=True)
class Comparison:
    difference: float  # the largest, over all logits
    tolerance: float
    rounding: float  # the part of the tolerance that a 16-bit dtype accounts for

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance  # false for NaN

    def __str__(self) -> str:
        share = f", of which {self.rounding:.2e} is from rounding the weights" if self.rounding else ""
        return (
            f"The largest difference from transformers' logits is {self.difference:.2e};"
            f" the tolerance is {self.tolerance:.2e}{share}."
        )


def check_verifiable(source: ModelSource, exports_hf: bool) -> None:
    """Raises now, so that a long conversion does not end in a check that cannot be made."""
    if source.arch.vision_codes:
        raise UserError(f"--verify has nothing to compare with: transformers has no vision head, as {source.name} has.")
    model_class = source.family.class_for(source.arch)
    if source.edits and not exports_hf:
        raise UserError("--verify compares pruned or quantized weights with their export. Add --to=hf --output=DIR.")
    if (source.ours or source.adapter) and not exports_hf:
        raise UserError(
            f"--verify needs a Hugging Face folder on one side, and {source.name} is a run, an adapter or converted."
            " Verify an export of it, with --to=hf --output=DIR."
        )
    try:
        importlib.import_module("torch")
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise UserError(f"--verify needs two more packages ({error}). Run `pip install torch transformers`.") from error
    if not hasattr(transformers, model_class):
        raise UserError(
            f"--verify has nothing to compare with: transformers {transformers.__version__} has no class for the"
            f" family {source.family.model_type}. Convert without --verify."
        )


def verify(
    source: ModelSource,
    output: Path | None = None,
    dtype: str = "auto",
    length: int = TOKENS,
    tolerance: float = TOLERANCE,
) -> Comparison:
    """Compares `source` with `output`, which was made from it in `dtype`; without one, our reading of it with theirs.

    A 16-bit dtype widens the tolerance by just as much as rounding the source's weights moves our own logits. A fixed
    allowance that covered every model would hide real faults.
    """
    converted = open_source(str(output)) if output else source
    ours, theirs = (converted, source) if converted.ours else (source, converted)
    assert theirs.repository is not None
    tokens = np.random.default_rng(0).integers(source.arch.vocab_size, size=(1, min(length, source.arch.max_positions)))
    logits, rounding = _our_logits(ours, tokens), 0.0
    if output and dtype in ("bfloat16", "float16"):
        exact = logits if ours is source else _our_logits(source, tokens)
        rounding = float(np.abs(_our_logits(source, tokens, dtype) - exact).max())
    expected = _their_logits(theirs.repository.folder, tokens, source.arch.scores)
    allowed = tolerance * max(1.0, float(np.abs(logits).max())) + rounding
    return Comparison(float(np.abs(logits - expected).max()), allowed, rounding)


def _our_logits(source: ModelSource, tokens: np.ndarray, stored_as: str = "float32") -> np.ndarray:
    config = load_config(overrides={"model.dtype": "float32"})
    model, layout = Decoder(source.arch), make_layout(config.mesh.to_dict(), jax.local_devices(backend="cpu")[:1])
    context = make_context(config.model, source.arch, layout)
    length = tokens.shape[1]

    def forward(params: Params, tokens: jax.Array) -> jax.Array:
        bound = bind(model, jax.tree.map(lambda weight: weight.astype(jnp.float32), params))
        position = jnp.arange(length)[None]
        attend = attend_in_rows(position, jnp.full_like(position, length), source.arch, context)
        rope_length = jnp.full_like(position, source.arch.rope_length(length))
        hidden = bound(tokens, position, rope_length, attend, context).hidden
        return bound.reward(hidden)[..., None] if source.arch.scores else bound.output_head().logits(hidden)

    return np.asarray(jax.jit(forward)(source.load(abstract(model, layout, stored_as)), tokens))


def _their_logits(folder: Path, tokens: np.ndarray, scores: bool) -> np.ndarray:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
    try:
        loaded: Any = auto.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # its checks of a config raise many kinds
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"--verify: transformers cannot load {folder} ({type(error).__name__}: {cause}).") from error
    model, report = loaded
    if missing := report["missing_keys"]:  # it has filled them with random values
        raise UserError(f"--verify: transformers finds no {min(missing)} in {folder}.")
    with torch.no_grad():
        if scores:  # its own forward pass would keep only the last
            return model.score(model.eval().base_model(torch.tensor(tokens), use_cache=False)[0]).numpy()
        return model.eval()(torch.tensor(tokens), use_cache=False).logits.numpy()
