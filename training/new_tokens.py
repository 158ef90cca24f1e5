"""The tokens that a new run adds to its tokenizer, and the embedding rows that its models need for them."""

import dataclasses
import logging

from ..configs.base import TokenizerConfig
from ..errors import UserError
from ..inputs.tokenizer.tokenizer import Tokenizer
from ..sharding import Layout
from ..weights.model_source import ModelSource
from ..weights.tokenizer_files import optional_tokenizer
from ..weights.vocabulary import untrained_tokens

log = logging.getLogger(__name__)
_MAX_LISTED = 20  # tokens in one line of the log


def add_tokens(config: TokenizerConfig, source: ModelSource, tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with `tokenizer.add_tokens`, and with the control tokens of `tokenizer.chat_template`."""
    for token in config.add_tokens:
        if not isinstance(token, str) or not token.strip():
            raise UserError(f'tokenizer.add_tokens has {token!r}. Give a list of texts, such as ["<city>", "</city>"].')
    control_tokens = tokenizer.missing_control_tokens() if config.chat_template else []
    if control_tokens and (original := optional_tokenizer(dataclasses.replace(config, chat_template=""), source)):
        # The model has learned the tokens of its original template as plain text, as Llama 2 has [INST].
        control_tokens = [token for token in control_tokens if not original.template_writes(token)]
    if not control_tokens and not config.add_tokens:
        return tokenizer

    tokenizer = tokenizer.with_tokens([*config.add_tokens, *control_tokens])
    for key, tokens in (("add_tokens", config.add_tokens), ("chat_template", control_tokens)):
        if added := [token for token in tokens if token in tokenizer.new_tokens]:
            log.info("tokenizer.%s adds %d token(s) to the vocabulary: %s", key, len(added), _list_tokens(added))
    return tokenizer


def resize_embeddings(source: ModelSource, tokenizer: Tokenizer, layout: Layout) -> ModelSource:
    """Returns the model with a row for each new token, padded so that its vocabulary splits over the mesh as before."""
    if not tokenizer.new_tokens:
        return source
    old_size = source.arch.vocab_size
    if tokenizer.vocab_size > old_size:
        shards = old_size // layout.sharding((old_size,), ("vocab",)).shard_shape((old_size,))[0]
        padding = -tokenizer.vocab_size % shards
        source = source.with_vocabulary(tokenizer.vocab_size + padding)
        log.info("The vocabulary of %s grows from %d to %d rows.", source.name, old_size, source.arch.vocab_size)
    new_ids = {*tokenizer.new_tokens.values(), *range(old_size, tokenizer.vocab_size)}
    return dataclasses.replace(source, tokens_to_train=tuple(sorted(new_ids)))


def with_untrained_tokens(config: TokenizerConfig, source: ModelSource, tokenizer: Tokenizer) -> ModelSource:
    """Adds to `source.tokens_to_train` the special tokens that the run needs and that the model has never learned.

    An adapter trains the rows of those tokens. Finding them reads the model's weights.
    """
    needed = {
        index: token
        for token, index in tokenizer.added_tokens().items()
        if (index == tokenizer.eos_id or token in config.add_tokens or tokenizer.template_writes(token))
        and index < source.arch.vocab_size
        and index not in source.tokens_to_train
    }
    stored = source.unmodified or source
    untrained = untrained_tokens(stored.weights, stored.specs, sorted(needed))
    if not untrained:
        return source
    listed = _list_tokens([needed[index] for index in untrained])
    log.info("%s has never learned %s, so the adapter trains their rows.", source.name, listed)
    return dataclasses.replace(source, tokens_to_train=tuple(sorted([*source.tokens_to_train, *untrained])))


def _list_tokens(tokens: list[str]) -> str:
    return " ".join(tokens[:_MAX_LISTED]) + (" …" if len(tokens) > _MAX_LISTED else "")
