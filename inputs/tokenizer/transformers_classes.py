"""Applies what transformers 5's tokenizer classes change in a `tokenizer.json`, so that both give the same ids.

Such a class keeps the file's vocabulary, but splits text by its own rule, under the settings in tokenizer_config.json.
"""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from .sentencepiece_model import piece_decoder

_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_MODELS_WITHOUT_CLASS = ("mistral", "mixtral", "phi3")  # for these, the class that a folder names is ignored
_DEFAULT_CLASSES = {
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gpt2", "phi", "dbrx"), "GPT2Tokenizer"),
    "mpt": "GPTNeoXTokenizer",
    "cohere": "CohereTokenizer",
}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def class_name(config: Mapping[str, Any], model_type: str | None) -> str:
    """Returns the class that AutoTokenizer chooses, without "Fast", or "" where it takes the file as it is."""
    named = (config.get("tokenizer_class") or "").removesuffix("Fast")
    if named in _GENERIC_CLASSES or model_type in _MODELS_WITHOUT_CLASS:
        return ""
    return named if named and model_type != "qwen2" else _DEFAULT_CLASSES.get(model_type or "", "")


def apply_class_rules(backend: tokenizers.Tokenizer, config: Mapping[str, Any], name: str) -> None:
    """Gives `backend` the rule of the class `name`, unless its vocabulary is of another kind than the class expects."""
    if name == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=llama_prefix(config), split=False)
        backend.decoder = piece_decoder(strips_space=llama_prefix(config) != "never")
    if not isinstance(backend.decoder, decoders.ByteLevel):
        return
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(config.get("add_prefix_space")), use_regex=name != "Qwen2Tokenizer"
    )
    if name in ("GPT2Tokenizer", "CodeGenTokenizer"):
        # This drops SmolLM2's split at digits, which changes the ids of white space before a number.
        backend.normalizer, backend.pre_tokenizer = None, to_bytes
    elif name == "GPTNeoXTokenizer":
        backend.normalizer, backend.pre_tokenizer, backend.post_processor = normalizers.NFC(), to_bytes, None
    elif name == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([words, to_bytes])
    elif name == "CohereTokenizer":
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([digits, to_bytes])


def llama_prefix(config: Mapping[str, Any]) -> str:
    """Returns which stretches between special tokens get a space before them: "never", "first" or "always"."""
    if config.get("add_prefix_space") is False:
        return "never"
    return "always" if config.get("legacy") else "first"


def is_qwen2(backend: tokenizers.Tokenizer) -> bool:
    """Returns whether transformers' Qwen2Tokenizer, with its default settings, gives the same ids as `backend`."""
    stored = json.loads(backend.to_str())
    steps = (stored["pre_tokenizer"] or {}).get("pretokenizers", [])
    return (
        stored["normalizer"] == {"type": "NFC"}
        and [step["type"] for step in steps] == ["Split", "ByteLevel"]
        and steps[0]["pattern"] == {"Regex": _QWEN2_WORDS}
        and not (steps[1]["add_prefix_space"] or steps[1]["use_regex"] or stored["model"].get("ignore_merges"))
        and backend.token_to_id("<|endoftext|>") is not None
    )
