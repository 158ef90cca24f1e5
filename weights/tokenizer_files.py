"""Finds the tokenizer that goes with a source."""

from .. import storage
from ..configs.base import TokenizerConfig
from ..errors import UserError
from ..inputs.tokenizer.tokenizer import NO_TOKENIZER, SET_SOURCE, TOKENIZER_FILES, VOCABULARY_FILES, Tokenizer
from .hub import Repository, locate
from .sources import ModelSource, is_ours

# Without a listing, further templates are found only under the names that transformers documents.
_TEMPLATE_NAMES = ("default", "tool_use", "rag")
_FILE_NAMES = list(dict.fromkeys(file.replace("*", name) for file in TOKENIZER_FILES for name in _TEMPLATE_NAMES))


def find_tokenizer(repository: Repository | None, chat_template: str = "") -> Tokenizer | None:
    if repository is None:
        return None
    repository.fetch(_FILE_NAMES)
    folder = repository.folder / "tokenizer" if is_ours(repository.folder) else repository.folder
    found = any((folder / name).exists() for name in VOCABULARY_FILES)
    return Tokenizer.load(storage.local(folder), chat_template) if found else None


def named_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """The one that `tokenizer.source` names. `config` is the `tokenizer` section."""
    if config.source.endswith(".model") and not (file := storage.path(config.source, "tokenizer.source")).is_dir():
        if not file.exists():
            raise UserError(f"tokenizer.source: there is no file {config.source}.")
        return Tokenizer.from_sentencepiece(file.read_bytes(), config.source).with_template(config.chat_template)
    if (tokenizer := find_tokenizer(locate(config.source, "tokenizer.source"), config.chat_template)) is None:
        raise UserError(f"tokenizer.source: {config.source} {NO_TOKENIZER}")
    return tokenizer


def optional_tokenizer(config: TokenizerConfig, source: ModelSource) -> Tokenizer | None:
    """The tokenizer that the config's `tokenizer` section asks for; None if it names none and the model has none."""
    if not config.source:
        return own_tokenizer(source, config.chat_template)
    named = named_tokenizer(config)
    own = own_tokenizer(source) if source.ours or source.arch.vision_codes else None
    if own and source.ours and own.extends(named):  # the run began with that tokenizer, and added tokens to it
        return own.with_template(config.chat_template)
    # To a model that has learned video, another frame tokenizer's codes would mean nothing.
    return named.with_frames(own.frames) if own and own.frames else named


def own_tokenizer(source: ModelSource, chat_template: str = "") -> Tokenizer | None:
    """Returns a source's tokenizer. An adapter without one has its base's, under any template of its own."""
    tokenizer = find_tokenizer(source.repository, chat_template)
    if tokenizer or source.adapter is None or source.repository is None:
        return tokenizer
    own_template = source.repository.folder / "chat_template.jinja"
    return own_tokenizer(source.adapter.base, chat_template or (str(own_template) if own_template.is_file() else ""))


def adapter_tokenizer(config: TokenizerConfig, source: ModelSource) -> Tokenizer:
    """Returns the tokenizer of an adapter in `serve.adapters`.

    The config's `tokenizer` section is written for the served model. It applies to an adapter too, unless that was
    trained under another chat template than its base has.
    """
    assert source.adapter is not None
    if (config.source or config.chat_template) and (own := own_tokenizer(source)) and own.chat_template:
        base = own_tokenizer(source.adapter.base)
        if base is None or base.chat_template != own.chat_template:
            return own
    return open_tokenizer(config, source)


def open_tokenizer(config: TokenizerConfig, source: ModelSource) -> Tokenizer:
    if (tokenizer := optional_tokenizer(config, source)) is None:
        raise UserError(f"{source.name} {NO_TOKENIZER} {SET_SOURCE}")
    return tokenizer
