import pytest
from tiny_tokenizer import write_tokenizer

from meshlm.inputs.tokenizer.tokenizer import Tokenizer
from meshlm.serving.engine.detokenizer import Detokenizer
from meshlm.serving.engine.request import RequestOutput, Sampling, eos_ids


@pytest.mark.parametrize(
    ("text", "fields", "wanted", "reason"),
    [
        ("naïve 🙂 日本<|im_end|>more", {}, "naïve 🙂 日本", "stop"),
        ("a<|endoftext|>b", {}, "a", "stop"),
        ("a<|im_start|>b<|im_end|>c", {"ignore_eos": True, "max_tokens": 5}, "abc", "length"),
        ("the sky is green and blue", {"stop": ("is gray", "n and b")}, "the sky is gree", "stop"),
        ("the sky is<|im_end|>", {"stop": (" is blue",)}, "the sky is", "stop"),
        ("a<|im_start|>b", {"stop": ("<|im_start|>",)}, "a", "stop"),
        ("a🙂", {"max_tokens": 3}, "a", "length"),
        ("a<|im_start|>b", {"stop_token_ids": (1,)}, "a", "stop"),
    ],
)
def test_streamed_text_is_whole_characters_and_ends_where_it_should(tmp_path, text, fields, wanted, reason):
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path))
    detokenizer = Detokenizer(
        tokenizer, tokenizer.encode("Say é"), Sampling(**fields), eos_ids({"eos_token_id": [0, 2]}, tokenizer), 99
    )
    pieces = []
    for token in tokenizer.encode(text):
        detokenizer.push(token, output := RequestOutput(0))
        pieces.append(output.text)
        if output.finish_reason:
            break
    assert ("".join(pieces), output.finish_reason) == (wanted, reason)
