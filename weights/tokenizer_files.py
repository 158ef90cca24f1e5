"""Finds the tokenizer that goes with a source."""

from .. import storage
from ..configs.base import TokenizerConfig
from ..errors import UserError
from ..inputs.tokenizer.tokenizer import NO_TOKENIZER, SET_SOURCE, TOKENIZER_FILES, VOCABULARY_FILES, Tokenizer
from .hub import Repository, locate
from .meshlm_folders import is_meshlm_folder
from .model_source import ModelSource

# Without a listing, further templates are found only under the names that transformers documents.
_TEMPLATE_NAMES = ("default", "tool_use", "rag")
_FILE_NAMES = list(dict.fromkeys(file.replace("*", name) for file in TOKENIZER_FILES for name in _TEMPLATE_NAMES))


def find_tokenizer(repository: Repository | None, chat_template: str = "") -> Tokenizer | None:
    """Returns the tokenizer among a repository's files, or None if it has none."""
    if repository is None:
        return None
    repository.fetch(_FILE_NAMES)
    folder = repository.folder / "tokenizer" if is_meshlm_folder(repository.folder) else repository.folder
    found = any((folder / name).exists() for name in VOCABULARY_FILES)
    return Tokenizer.load(storage.local_copy(folder), chat_template) if found else None


def named_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """Returns the tokenizer that `tokenizer.source` names: a SentencePiece file, a folder or a hub id."""
    if config.source.endswith(".model"):
        file = storage.path(config.source, "tokenizer.source")
        if not file.exists():
            raise UserError(f"tokenizer.source: there is no file {config.source}.")
        if not file.is_dir():
            return Tokenizer.from_sentencepiece(file.read_bytes(), config.source).with_template(config.chat_template)
    tokenizer = find_tokenizer(locate(config.source, "tokenizer.source"), config.chat_template)
    if tokenizer is None:
        raise UserError(f"tokenizer.source: {config.source} {NO_TOKENIZER}")
    return tokenizer


def source_tokenizer(source: ModelSource, chat_template: str = "") -> Tokenizer | None:
    """Returns a source's tokenizer. An adapter without one has its base's, with any template of the adapter."""
    tokenizer = find_tokenizer(source.repository, chat_template)
    if tokenizer or source.adapter is None or source.repository is None:
        return tokenizer
    adapter_template = source.repository.folder / "chat_template.jinja"
    if not chat_template and adapter_template.is_file():
        chat_template = str(adapter_template)
    return source_tokenizer(source.adapter.base, chat_template)


def optional_tokenizer(config: TokenizerConfig, source: ModelSource) -> Tokenizer | None:
    """Returns the tokenizer that the config names, or else the source's, or None if there is neither."""
    if not config.source:
        return source_tokenizer(source, config.chat_template)
    named = named_tokenizer(config)
    saved = source_tokenizer(source) if source.is_meshlm_folder or source.arch.vision_codes else None
    if saved and source.is_meshlm_folder and saved.extends(named):  # the run began with it, and added tokens
        return saved.with_template(config.chat_template)
    # To a model that has learned video, another frame tokenizer's codes would mean nothing.
    if saved and saved.frame_tokenizer_json:
        return named.with_frame_tokenizer(saved.frame_tokenizer_json)
    return named


def open_tokenizer(config: TokenizerConfig, source: ModelSource) -> Tokenizer:
    """Returns the tokenizer that the config names, or else the source's. It is an error if there is neither."""
    tokenizer = optional_tokenizer(config, source)
    if tokenizer is None:
        raise UserError(f"{source.name} {NO_TOKENIZER} {SET_SOURCE}")
    return tokenizer


def adapter_tokenizer(config: TokenizerConfig, source: ModelSource) -> Tokenizer:
    """Returns the tokenizer of an adapter in `serve.adapters`.

    The config's `tokenizer` section is written for the served model. It applies to an adapter too, unless that was
    trained under another chat template than its base has.
    """
    assert source.adapter is not None
    saved = source_tokenizer(source) if config.source or config.chat_template else None
    if saved and saved.chat_template:
        base_tokenizer = source_tokenizer(source.adapter.base)
        if base_tokenizer is None or base_tokenizer.chat_template != saved.chat_template:
            return saved
    return open_tokenizer(config, source)
