import io
import json
import random
from pathlib import Path

import jax
import pytest
import sentencepiece
from transformers import AutoTokenizer

from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.inputs.tokenizer.tokenizer import Tokenizer
from meshlm.inputs.tokenizer.training import train_tokenizer
from meshlm.serving.engine.detokenizer import Detokenizer
from meshlm.serving.engine.request import RequestOutput, Sampling
from meshlm.training.job import prepare
from meshlm.training.run import train
from meshlm.weights.export import export_hf
from meshlm.weights.sources import open_source
from meshlm.weights.tokenizer_files import named_tokenizer, open_tokenizer

STORIES = (Path(__file__).parents[2] / "configs/data/stories.txt").read_text()
PARTS = [
    "The", " river", " ", "  ", "\n", "\r\n", "\t", "12", "é", "e\u0301", "e\u0323\u0302", "空", "ｶﾞ", "🙂", "ﬁ", "\x00",
    "👩\u200d👧", "\u00a0", "\u1112\u1161\u11ab", "\u0628\u0651\u064e", "हिन्दी", "<0x41>", "<mine>", "\ufeff",
]  # fmt: skip
TEXTS = ["".join(random.Random(seed).choices(PARTS, k=seed % 9)) for seed in range(300)]
IDENTITY = dict(normalization_rule_name="identity", remove_extra_whitespaces=False)
KINDS = {
    "nfkc": {},
    "nfkc with bytes": dict(byte_fallback=True, user_defined_symbols=["<mine>"]),
    "identity": dict(IDENTITY, add_dummy_prefix=False, split_by_whitespace=False),
    "identity with bytes": dict(IDENTITY, byte_fallback=True),
}


def write_spm(file, **options):
    model, lines = io.BytesIO(), [*STORIES[:10000].splitlines(), "é 空 ệ ガ 한"]
    options |= dict(vocab_size=500, hard_vocab_limit=False, character_coverage=1.0, num_threads=1, minloglevel=2)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options)
    file.write_bytes(model.getvalue())
    return file


def named(source, template=""):
    overrides = {"tokenizer.source": str(source), "tokenizer.chat_template": str(template)}
    return named_tokenizer(load_config(overrides=overrides).tokenizer)


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize("kind", KINDS)
def test_ids_equal_the_librarys_here_and_in_transformers(tmp_path, model_type, kind, caplog):
    file = write_spm(tmp_path / "my.model", model_type=model_type, **KINDS[kind])
    library, ours = sentencepiece.SentencePieceProcessor(str(file)), named(file)
    ours.save(tmp_path / "out")
    theirs, again = AutoTokenizer.from_pretrained(tmp_path / "out"), Tokenizer.load(tmp_path / "out")
    for text in [*TEXTS, *STORIES[-3000:].splitlines()]:
        ids = library.encode(text, add_bos=True)
        assert ours.encode(text) == again.encode(text) == theirs.encode(text) == ids, text
        if library.unk_id() not in ids:
            assert ours.decode(ids, skip_special_tokens=True) == library.decode(ids), text
    again.save(tmp_path / "out")
    assert (tmp_path / "out/tokenizer.model").read_bytes() == file.read_bytes()
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == (1, 2, len(library))
    assert not caplog.records


@pytest.mark.parametrize("name", ["tokenizer.model", "spiece.model"])
def test_a_folder_adds_its_special_tokens_and_template(tmp_path, name):
    library = sentencepiece.SentencePieceProcessor(str(write_spm(tmp_path / name, model_type="bpe")))
    template = "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.content }}{{ eos_token }}{% endfor %}"
    config = dict(tokenizer_class="LlamaTokenizer", add_bos_token=False, eos_token="<|end|>", chat_template=template)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"legacy": True}))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|end|>": 501, "<|turn|>": 500}))
    ours, chat = named(tmp_path), [{"role": "user", "content": "The river"}]
    assert ours.encode("The river") == library.encode("The river")
    expected = [1, 500, *library.encode("The river"), 501]
    assert ours.encode(ours.render(chat), add_special_tokens=False) == expected
    assert ours.decode(expected[2:], skip_special_tokens=True) == "The river"
    ours.save(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat)["input_ids"] == expected


def test_a_file_takes_a_template_and_streams_whole_characters_up_to_a_stop(tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    ours = named(write_spm(tmp_path / "my.model", byte_fallback=True, **IDENTITY), tmp_path / "chat.jinja")
    prompt = ours.encode(ours.render([{"role": "user", "content": "The"}]))
    assert prompt == ours.encode("The")
    output, update = Detokenizer(ours, prompt, Sampling(stop=("the end",)), [ours.eos_id], 99), RequestOutput(0)
    for token in ours.encode("The river  🙂\n雨 is the end")[len(prompt) :]:
        output.push(token, update)
    assert (update.text, update.finish_reason) == (" river  🙂\n雨 is ", "stop")


def test_a_file_that_cannot_be_used_is_named(tmp_path, caplog):
    file = tmp_path / "my.model"
    with pytest.raises(UserError, match="there is no file"):
        named(file)
    for data in (b"", b"IQ== 0\nIg== 1\n"):
        file.write_bytes(data)
        with pytest.raises(UserError, match=r"my\.model is not a SentencePiece model"):
            named(file)
    with pytest.raises(UserError, match="only unigram and BPE"):
        named(write_spm(file, model_type="char"))
    named(write_spm(file, model_type="bpe", user_defined_symbols=["\n"]))
    assert "differ from SentencePiece's own" in caplog.text


def test_training_is_repeatable_quiet_and_lossless(capfd):
    texts = [STORIES.replace("\n", " "), "".join(map(chr, range(0x4E00, 0x6000)))]  # long lines, and many characters
    first, second = (train_tokenizer(iter(texts), 600) for _ in range(2))
    assert (first.vocab_size, first.fingerprint()) == (600, second.fingerprint())
    assert capfd.readouterr() == ("", "")
    for text in [*TEXTS, *texts, "a</s>b</s> c"]:
        assert first.decode(first.encode(text, add_special_tokens=False)) == text
    assert len(first.encode(STORIES)) < len(STORIES) / 2


def test_a_small_text_gives_fewer_pieces_and_none_is_an_error():
    assert all(259 < train_tokenizer([text], 1024).vocab_size < 300 for text in ("a", "Hello there.\n"))
    with pytest.raises(UserError, match="no text"):
        train_tokenizer(["", " \n"], 1024)
    with pytest.raises(UserError, match="at least 300"):
        train_tokenizer([STORIES], 100)


@pytest.mark.slow
def test_the_recipe_trains_and_exports_with_its_own_tokenizer(tmp_path):
    settings = {"run_dir": str(tmp_path / "run"), "train.steps": 4, "train.batch_size": 2, "log.every": 1}
    config = load_config("tiny_pretrain", settings | {"optimizer.warmup_steps": 0})
    losses = [line["loss"] for line in train(prepare(config, jax.devices()[:1])) if "loss" in line]
    assert losses[-1] < losses[0]
    source = open_source(config.run_dir)
    ours = open_tokenizer(config.tokenizer, source)
    export_hf(source, ours, tmp_path / "hf", "auto", 10**9)
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "hf/tokenizer.model")).encode(TEXTS, add_bos=True)
    assert AutoTokenizer.from_pretrained(tmp_path / "hf")(TEXTS)["input_ids"] == ours.encode_batch(TEXTS) == expected
    assert source.arch.vocab_size == ours.vocab_size
