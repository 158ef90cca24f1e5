"""A Hugging Face tokenizer folder or a SentencePiece model, read and written without transformers."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers, processors

from ..errors import UserError
from .chat import ChatTemplate, Message, compile_template
from .frames import FRAMES_FILE, FrameTokenizer
from .spm import read_model

_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
VOCABULARY_FILES = ("tokenizer.json", *_SENTENCEPIECE_FILES)  # a folder needs one, and the first wins
NO_TOKENIZER = "has no tokenizer.json, tokenizer.model or spiece.model."
SET_SOURCE = "Set tokenizer.source to a hub id or folder that has one, or to a SentencePiece .model file."
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    FRAMES_FILE,
    "config.json",  # older models, such as GPT-2, name their BOS and EOS only here
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NO_TOKEN = (None, "", True, False)  # add_bos_token, for one, is named like a token


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        config: Mapping[str, Any],
        templates: Mapping[str, str],
        sentencepiece: bytes | None = None,
        frames: FrameTokenizer | None = None,
    ):
        self.frames = frames  # of a video model, which goes wherever its text tokenizer does
        self._sentencepiece = sentencepiece  # the .model file, kept only to be saved again
        self._backend, self._config, self._templates = backend, dict(config), dict(templates)
        self.special_tokens = {name: _content(token) for name, token in _named_tokens(config).items()}
        self.bos_id, self.eos_id, self.pad_id = (self._id_of(name) for name in ("bos_token", "eos_token", "pad_token"))
        self.vocab_size: int = max(backend.get_vocab().values()) + 1  # not the count: ids may have gaps
        self.chat_template: str | None = templates.get("default")

    @property
    def backend(self) -> tokenizers.Tokenizer:
        return self._backend

    @classmethod
    def load(cls, folder: Path, chat_template: str = "") -> "Tokenizer":
        """Reads a local folder. `chat_template` is the path of a Jinja file to use in place of the folder's own."""
        folder = Path(folder)
        file = next((folder / name for name in VOCABULARY_FILES if (folder / name).is_file()), None)
        if file is None:
            raise UserError(f"{folder} {NO_TOKENIZER} {SET_SOURCE}")
        pieces = next((each.read_bytes() for name in _SENTENCEPIECE_FILES if (each := folder / name).is_file()), None)
        converted = file.name in _SENTENCEPIECE_FILES
        backend, named = read_model(file.read_bytes(), str(file)) if converted else (_read_backend(file), {})

        config, model = _read_json(folder / "tokenizer_config.json"), _read_json(folder / "config.json")
        if "added_tokens_decoder" not in config:  # in newer folders transformers ignores this older file
            config |= _read_json(folder / "special_tokens_map.json")
        if "tokenizer_class" not in config:
            for name in ("bos_token", "eos_token"):
                if isinstance(index := model.get(f"{name}_id"), int) and index >= 0:
                    config.setdefault(name, backend.id_to_token(index))
        config = named | config
        if converted:
            listed = config.get("added_tokens_decoder") or _older_added_tokens(folder, config)
            # Normalising a token would put the dummy prefix before it, and it would match only after a space.
            config["added_tokens_decoder"] = {index: token | {"normalized": False} for index, token in listed.items()}
            _add_tokens(backend, config)
            _add_ends(backend, config)
        else:
            _follow_class(backend, config, model.get("model_type"))
            _add_tokens(backend, config)
        frames = FrameTokenizer.load(folder / FRAMES_FILE) if (folder / FRAMES_FILE).is_file() else None
        return cls(backend, config, _read_templates(folder, config, chat_template), pieces, frames)

    @classmethod
    def from_sentencepiece(cls, data: bytes, name: str) -> "Tokenizer":
        """From the bytes of a `.model` file alone. `name` is for messages."""
        backend, config = read_model(data, name)
        _add_ends(backend, config)
        return cls(backend, config, {}, data)

    def save(self, folder: Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._backend.save(str(folder / "tokenizer.json"))
        for name in (*_SENTENCEPIECE_FILES, FRAMES_FILE):
            (folder / name).unlink(missing_ok=True)
        if self.frames:
            self.frames.save(folder / FRAMES_FILE)
        if self._sentencepiece:
            (folder / "tokenizer.model").write_bytes(self._sentencepiece)
        stale = ("chat_template", "auto_map", "add_bos_token", "add_eos_token", "add_prefix_space")
        config = {name: value for name, value in self._config.items() if name not in stale} | self.special_tokens
        # The generic class takes tokenizer.json as it is, in every version of transformers.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["model_input_names"] = ["input_ids", "attention_mask"]
        config["added_tokens_decoder"] = {
            index: {"content": token.content} | {flag: getattr(token, flag) for flag in _FLAGS}
            for index, token in sorted(self._backend.get_added_tokens_decoder().items())
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
        for file in _template_files(folder).values():
            file.unlink()
        for name, source in self._templates.items():
            file = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
            file.parent.mkdir(exist_ok=True)
            file.write_text(source, encoding="utf-8")

    def with_template(self, file: str) -> "Tokenizer":
        """This tokenizer with the chat template in a Jinja file; itself if `file` is empty."""
        templates = _read_override(file) if file else None
        return (
            Tokenizer(self._backend, self._config, templates, self._sentencepiece, self.frames) if templates else self
        )

    def with_frames(self, frames: FrameTokenizer) -> "Tokenizer":
        return Tokenizer(self._backend, self._config, self._templates, self._sentencepiece, frames)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_batch([text], add_special_tokens)[0]

    def encode_batch(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        """Text that begins with BOS does not get a second one."""
        results = []
        for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens):
            ids = encoding.ids
            doubled = ids[:2] == [self.bos_id] * 2 and encoding.sequence_ids[0] is None
            results.append(ids[1:] if doubled else ids)
        return results

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode([int(index) for index in ids], skip_special_tokens=skip_special_tokens)

    def template(self, tools: list[Any] | None = None, variables: Mapping[str, Any] | None = None) -> ChatTemplate:
        """The chat template for a conversation with these tools and template variables."""
        source = self._templates.get("tool_use" if tools and "tool_use" in self._templates else "default")
        if source is None:
            raise UserError("the tokenizer has no chat template. Set tokenizer.chat_template to a Jinja file.")
        # Llama 3.1 writes its tool instructions for an empty list too.
        return ChatTemplate(source, {**self.special_tokens, "tools": tools or None, **(variables or {})})

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        add_generation_prompt: bool = False,
        **template_kwargs: Any,
    ) -> str:
        """The conversation as text, special tokens included: encode it with `add_special_tokens=False`."""
        return self.template(tools, template_kwargs).render(messages, add_generation_prompt)

    def fingerprint(self) -> str:
        """A hash of the token-to-id map. Frames have no part in it: they change the id of no text."""
        return hashlib.sha256(json.dumps(sorted(self._backend.get_vocab().items())).encode()).hexdigest()[:16]

    def _id_of(self, name: str) -> int | None:
        return self._backend.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None


def _read_backend(file: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{file} is not a valid tokenizer: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    return backend


def _add_ends(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """A `.model` file does not say what goes around a text. The default is Llama's: BOS, and no EOS."""
    named = _named_tokens(config)
    ends = {
        name: _content(named[name])
        for name, default in (("bos_token", True), ("eos_token", False))
        if name in named and config.get(f"add_{name}", default)
    }
    single = [part for part in ("bos_token", "$A", "eos_token") if part in ends or part == "$A"]
    backend.post_processor = processors.TemplateProcessing(
        single=single,
        pair=single + [part.replace("$A", "$B") for part in single],
        special_tokens=[
            {"id": name, "ids": [backend.token_to_id(token)], "tokens": [token]} for name, token in ends.items()
        ],
    )


def _older_added_tokens(folder: Path, config: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """added_tokens.json, which lists the tokens beyond a `.model` file's, in the form of `added_tokens_decoder`."""
    special = {_content(token) for token in _special_tokens(config)}
    added = _read_json(folder / "added_tokens.json")
    return {index: {"content": token, "special": token in special} for token, index in added.items()}


def _follow_class(backend: tokenizers.Tokenizer, config: Mapping[str, Any], model_type: str | None) -> None:
    """For these classes transformers 5 keeps tokenizer.json's vocabulary, but splits text by the class's own rule."""
    name = (config.get("tokenizer_class") or "").removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    if name == "GPT2Tokenizer" and model_type in (None, "gpt2", "llama"):
        # This drops SmolLM2's split at digits, which changes the ids of white space before a number.
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif name == "LlamaTokenizer" and model_type in (None, "llama") and getattr(backend.model, "byte_fallback", False):
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _add_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Adds the tokens that the config lists, in the order in which transformers gives out ids."""
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens([_added_token(token) for _, token in listed])
    special = _special_tokens(config)
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([_added_token(token) for token in special if _content(token) not in known])


def _special_tokens(config: Mapping[str, Any]) -> list[Any]:
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    return [*_named_tokens(config).values(), *(extra if isinstance(extra, list) else [])]


def _named_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    extra = config.get("extra_special_tokens")
    entries = {**config, **(extra if isinstance(extra, dict) else {})}
    return {name: token for name, token in entries.items() if name.endswith("_token") and token not in _NO_TOKEN}


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _added_token(token: str | dict[str, Any]) -> tokenizers.AddedToken:
    flags = {"special": True} if isinstance(token, str) else {flag: token[flag] for flag in _FLAGS if flag in token}
    return tokenizers.AddedToken(_content(token), **flags)


def _read_templates(folder: Path, config: Mapping[str, Any], override: str) -> dict[str, str]:
    """Templates by name. The override wins over the folder's files, and they over tokenizer_config.json."""
    if override:
        return _read_override(override)
    if files := _template_files(folder):
        return {name: file.read_text(encoding="utf-8") for name, file in files.items()}
    stored = config.get("chat_template") or []
    if isinstance(stored, str):
        return {"default": stored}
    # A name becomes a file name on saving, so it must not lead out of the folder.
    return {Path(entry["name"]).name: entry["template"] for entry in stored}


def _read_override(file: str) -> dict[str, str]:
    try:
        source = Path(file).expanduser().read_text(encoding="utf-8-sig")
        compile_template(source)
    except (OSError, UnicodeDecodeError, UserError) as error:
        raise UserError(f"tokenizer.chat_template: cannot use {file}: {error}") from error
    return {"default": source}


def _template_files(folder: Path) -> dict[str, Path]:
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    default = folder / "chat_template.jinja"
    return {**files, "default": default} if default.is_file() else files


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error
