"""Gives an exported reward model a pad token with which transformers reads the score where we do.

We read it at the last token. transformers reads it at the last one that is not `pad_token_id`, even without padding.
So the pad token must be one that no sequence ends in, which rules out the common choice of EOS.
"""

from pathlib import Path

import tokenizers

from ..inputs.tokenizer.tokenizer import Tokenizer
from .hub import ids_in, read_json, write_json
from .sources import ModelSource


def choose_pad(source: ModelSource, tokenizer: Tokenizer | None, folder: Path) -> int | None:
    """The pad token's id. The tokenizer, which is saved in `folder`, is made to pad with it on the right."""
    ends: set[int | None] = set(ids_in(source.config, "eos_token_id"))
    named = [each for name in ("pad_token_id", "bos_token_id") for each in ids_in(source.config, name)]
    if tokenizer is None:
        return next((each for each in named if each not in ends and each >= 0), None)

    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = {index: text for text, index in backend.get_vocab().items() if index < source.arch.vocab_size}
    special = {index for index, token in backend.get_added_tokens_decoder().items() if token.special}
    ends |= {tokenizer.eos_id} | {each for each in special if texts.get(each, "") in (tokenizer.chat_template or "")}
    own = [*ids_in(source.config, "pad_token_id"), tokenizer.pad_id]

    def fitness(index: int) -> tuple[int, ...]:
        """Where EOS is the only special token, as in GPT-2, the longest piece stands in: no text spells it out."""
        if index not in special:
            return 0, len(texts[index]), -index
        return 1, *(index == each for each in own), "pad" in texts[index].lower(), -index

    pad = max(texts.keys() - ends, key=fitness)
    file = folder / "tokenizer_config.json"
    write_json(file, read_json(file) | {"pad_token": texts[pad], "padding_side": "right"})
    return pad
