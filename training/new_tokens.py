"""The tokens that a new run adds to its tokenizer, and the rows that its models need for them."""

import dataclasses
import logging

from ..configs.base import TokenizerConfig
from ..errors import UserError
from ..inputs.tokenizer.tokenizer import Tokenizer
from ..sharding import Layout
from ..weights.sources import ModelSource
from ..weights.tokenizer_files import optional_tokenizer
from ..weights.vocabulary import untrained_tokens

log = logging.getLogger(__name__)


def add_tokens(config: TokenizerConfig, source: ModelSource, tokenizer: Tokenizer) -> Tokenizer:
    """Adds `tokenizer.add_tokens`, and the control tokens of `tokenizer.chat_template`."""
    if bad := [each for each in config.add_tokens if not isinstance(each, str) or not each.strip()]:
        raise UserError(f'tokenizer.add_tokens has {bad[0]!r}. Give a list of texts, such as ["<city>", "</city>"].')
    control = tokenizer.missing_control_tokens() if config.chat_template else []
    if control and (own := optional_tokenizer(dataclasses.replace(config, chat_template=""), source)):
        # The model has learned these as plain text, as Llama 2 has [INST].
        control = [token for token in control if not own.template_writes(token)]
    if not control and not config.add_tokens:
        return tokenizer
    tokenizer = tokenizer.with_tokens([*config.add_tokens, *control])
    for key, tokens in (("add_tokens", config.add_tokens), ("chat_template", control)):
        if added := [token for token in tokens if token in tokenizer.new_tokens]:
            log.info("tokenizer.%s adds %d token(s) to the vocabulary: %s", key, len(added), _some(added))
    return tokenizer


def make_room(source: ModelSource, tokenizer: Tokenizer, layout: Layout) -> ModelSource:
    """Returns the model with a row for each new token. Its vocabulary splits over the mesh as it did before."""
    if not tokenizer.new_tokens:
        return source
    before = source.arch.vocab_size
    if tokenizer.vocab_size > before:
        shards = before // layout.sharding((before,), ("vocab",)).shard_shape((before,))[0]
        source = source.with_vocabulary(tokenizer.vocab_size + -tokenizer.vocab_size % shards)
        log.info("The vocabulary of %s grows from %d to %d rows.", source.name, before, source.arch.vocab_size)
    new = {*tokenizer.new_tokens.values(), *range(before, tokenizer.vocab_size)}
    return dataclasses.replace(source, tokens_to_train=tuple(sorted(new)))


def with_untrained_tokens(config: TokenizerConfig, source: ModelSource, tokenizer: Tokenizer) -> ModelSource:
    """Marks for an adapter the tokens that the run needs and that the model has never learned. This reads weights."""
    needed = {
        index: token
        for token, index in tokenizer.added_tokens().items()
        if (index == tokenizer.eos_id or token in config.add_tokens or tokenizer.template_writes(token))
        and index < source.arch.vocab_size
        and index not in source.tokens_to_train
    }
    stored = source.without_heads or source
    if not (found := untrained_tokens(stored.weights, stored.specs, sorted(needed))):
        return source
    log.info(
        "%s has never learned %s, so the adapter trains their rows.", source.name, _some([needed[i] for i in found])
    )
    return dataclasses.replace(source, tokens_to_train=tuple(sorted([*source.tokens_to_train, *found])))


def _some(tokens: list[str]) -> str:
    return " ".join(tokens[:20]) + (" …" if len(tokens) > 20 else "")
