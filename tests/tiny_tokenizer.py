"""A small byte-level BPE tokenizer for tests, written without a download."""

import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

CHATML = (
    "{% for message in messages %}"
    "{% if loop.first and message['role'] != 'system' %}{{ '<|im_start|>system\nBe kind.<|im_end|>\n' }}{% endif %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2: BOS, turn start, EOS and pad
VOCAB_SIZE = 384
# Each becomes one token, and so does each of its beginnings. Ġ is a space and Ċ a line break.
_WORDS = "ĊĊ system user assistant Be Ġkind Ġthe Ġand Ġis Ġof Ġto Ġin Ġblue Ġsky Ġgreen What The ing er es on at en or"


def write_tokenizer(folder: Path, chat_template: str | None = CHATML, add_bos: bool = False) -> Path:
    """Writes VOCAB_SIZE ids with pad = EOS. With `add_bos`, plain text gets a BOS, as with Llama."""
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    for word in [*_WORDS.split(), *(f"Ġ{first}{second}" for first in "abcdfghlmnprstw" for second in "aeiou")]:
        for length in range(2, len(word) + 1):
            if word[:length] not in tokens and len(tokens) < VOCAB_SIZE:
                tokens.append(word[:length])
                merges.append((word[: length - 1], word[length - 1]))
    backend = tokenizers.Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    if add_bos:
        bos = SPECIAL_TOKENS[0]
        backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 0)])

    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|im_end|>",
        "chat_template": chat_template,
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    return folder
