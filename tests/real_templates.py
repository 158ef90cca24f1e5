"""The chat templates that TRL ships, with a tiny tokenizer that has their control tokens."""

import json
import re
from pathlib import Path

import tokenizers
import trl
from tiny_tokenizer import write_tokenizer

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
_CONTROL = r"<[|｜][^<>\s'\"{}]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{3,}\]|</?s>|</assistant>"
EOS = "<|endoftext|>"  # as in a base model, whose template ends its turns with another token


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def write_with_template(folder, source):
    write_tokenizer(folder, source)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<s>", *sorted(set(re.findall(_CONTROL, source)))])
    backend.add_tokens([tag for tag in ("<think>", "</think>", "<tool_response>", "</tool_response>") if tag in source])
    backend.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"bos_token": "<s>", "eos_token": EOS, "pad_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
