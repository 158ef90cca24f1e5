import json
import random

import pytest
import tokenizers
from test_sentencepiece import KINDS, named, write_spm
from tiny_tokenizer import CHATML, VOCAB_SIZE, write_tokenizer
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from meshlm.errors import UserError
from meshlm.inputs.tokenizer.tokenizer import Tokenizer
from meshlm.serving.engine.detokenizer import Detokenizer
from meshlm.serving.engine.request import RequestOutput, Sampling
from meshlm.weights.hub import locate
from meshlm.weights.tokenizer_files import find_tokenizer

CHAT = [{"role": "user", "content": "What is <é> & 空?"}, {"role": "assistant", "content": "The sky."}]
TOOLS = [{"name": "f", "description": "<é> & 'x'"}]


def edit_config(folder, **entries):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def assert_same_as_transformers(ours, folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    rng = random.Random(0)
    pieces = [
        "The",
        " sky",
        " ",
        "  ",
        "\n",
        "\n\n",
        "1",
        "23",
        "é",
        "空",
        "🙂",
        "<|im_end|>",
        "<new>",
        "<pad>",
        "</s>",
    ]
    for _ in range(100):
        text = "".join(rng.choices(pieces, k=rng.randrange(12)))
        assert ours.encode(text) == theirs.encode(text), text
        ids = ours.encode(text, add_special_tokens=False)
        assert ids == theirs.encode(text, add_special_tokens=False), text
        assert ours.decode(ids) == theirs.decode(ids), text
    assert (ours.bos_id, ours.eos_id, ours.pad_id) == (theirs.bos_token_id, theirs.eos_token_id, theirs.pad_token_id)
    assert ours.vocab_size == len(theirs)
    for tools in (None, TOOLS) if ours.chat_template else ():
        expected = theirs.apply_chat_template(CHAT, tools, add_generation_prompt=True, tokenize=False)
        assert ours.render(CHAT, tools, add_generation_prompt=True) == expected


def check_load_and_save(folder, saved):
    ours = Tokenizer.load(folder)
    assert_same_as_transformers(ours, folder)
    ours.save(saved)
    (saved / "config.json").write_text('{"model_type": "llama"}')  # as in an export
    assert_same_as_transformers(ours, saved)
    assert_same_as_transformers(Tokenizer.load(saved), folder)
    assert Tokenizer.load(saved).fingerprint() == ours.fingerprint()
    return ours


@pytest.mark.parametrize("add_bos", [False, True])
def test_ids_equal_transformers_before_and_after_saving(tmp_path, add_bos):
    ours = check_load_and_save(write_tokenizer(tmp_path / "in", add_bos=add_bos), tmp_path / "out")
    assert (ours.vocab_size, ours.pad_id) == (VOCAB_SIZE, ours.eos_id)
    assert ours.decode(ours.encode("é 空<|im_end|>"), skip_special_tokens=True) == "é 空"


def test_truncation_and_padding_stored_in_the_file_are_off(tmp_path):
    file = str(write_tokenizer(tmp_path / "in") / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(file)
    backend.enable_truncation(4)
    backend.enable_padding(length=4, pad_id=2, pad_token="<|im_end|>")
    backend.save(file)
    check_load_and_save(tmp_path / "in", tmp_path / "out")


def test_tokens_listed_only_in_the_config_are_added_and_change_the_fingerprint(tmp_path):
    folder = write_tokenizer(tmp_path / "in")
    before = Tokenizer.load(folder).fingerprint()
    new = {"content": "<new>", "special": False, "lstrip": True, "normalized": False}
    edit_config(folder, added_tokens_decoder={VOCAB_SIZE: new}, pad_token="<pad>")
    ours = check_load_and_save(folder, tmp_path / "out")
    assert ours.encode(" <new><pad>") == [VOCAB_SIZE, VOCAB_SIZE + 1]
    assert ours.fingerprint() != before


def test_special_tokens_may_come_from_the_older_map(tmp_path):
    folder = write_tokenizer(tmp_path / "in")
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|endoftext|>"}}))
    assert check_load_and_save(folder, tmp_path / "out").eos_id == 0


def test_the_gpt2_class_splits_text_by_its_own_rule(tmp_path):
    file = str(write_tokenizer(tmp_path / "in") / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(file)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    backend.save(file)
    edit_config(tmp_path / "in", tokenizer_class="GPT2Tokenizer")
    check_load_and_save(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("add_prefix_space", [False, True])
@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("Qwen2Tokenizer", "qwen3"),
        ("LlamaTokenizerFast", "qwen2"),
        ("GPTNeoXTokenizer", "mpt"),
        ("CodeGenTokenizer", "phi"),
        ("CohereTokenizerFast", "cohere"),
        ("GPT2Tokenizer", "mistral"),
        ("PreTrainedTokenizerFast", "llama"),
    ],
)
def test_each_class_treats_spaces_and_bos_as_in_transformers(tmp_path, name, model_type, add_prefix_space):
    folder = write_tokenizer(tmp_path / "in", add_bos=True)
    edit_config(folder, tokenizer_class=name, add_prefix_space=add_prefix_space, add_bos_token=False)
    edit_config(folder, **dict.fromkeys(("unk_token", "cls_token", "sep_token", "mask_token"), "<|endoftext|>"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    check_load_and_save(folder, tmp_path / "out")


def test_a_post_processor_gives_no_second_eos_and_none_to_a_prompt(tmp_path):
    file = str(write_tokenizer(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(file)
    ends = [("<|endoftext|>", 0), ("<|im_end|>", 2)]
    backend.post_processor = processors.TemplateProcessing(single="<|endoftext|> $A <|im_end|>", special_tokens=ends)
    backend.save(file)
    ours, whole = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path).encode("The sky")
    assert (whole[0], whole[-1]) == (0, 2)
    assert ours.encode("The sky<|im_end|>") == ours.encode("<|endoftext|>The sky<|im_end|>") == whole
    assert (ours.encode("The sky"), ours.encode("")) == (whole[:-1], [0])


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_spaces_are_cleaned_up_as_in_transformers_also_in_a_stream(tmp_path, model_type):
    named(write_spm(tmp_path / "my.model", model_type=model_type, **KINDS["identity with bytes"])).save(tmp_path)
    edit_config(tmp_path, clean_up_tokenization_spaces=True)
    ours, theirs = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    ids = ours.encode("I do n't , we 've a n ' t  . It 's n", add_special_tokens=False)
    assert ours.decode(ids) == theirs.decode(ids)
    assert ("don't," in ours.decode(ids)) == (model_type == "unigram")
    output, update = Detokenizer(ours, [ours.bos_id], Sampling(max_tokens=len(ids)), [], 100), RequestOutput(0)
    for token in ids:
        output.push(token, update)
    assert update.text == theirs.decode(ids)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_folder_with_only_a_sentencepiece_model_follows_its_settings_for_spaces(tmp_path, settings, model_type):
    write_spm(tmp_path / "tokenizer.model", model_type="bpe", **KINDS["identity with bytes"])
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **settings}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_same_as_transformers(Tokenizer.load(tmp_path), tmp_path)


@pytest.mark.parametrize("settings", [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
def test_the_llama_class_splits_text_by_its_own_rule(tmp_path, settings):
    folder = write_tokenizer(tmp_path / "in")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "T", "▁T"]
    model = tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, [("▁", "T")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(tokens[:3])
    backend.save(str(folder / "tokenizer.json"))
    edit_config(folder, tokenizer_class="LlamaTokenizer", bos_token="<s>", eos_token="</s>", **settings)
    check_load_and_save(folder, tmp_path / "out")


def test_text_that_begins_with_bos_gets_no_second_one(tmp_path):
    ours = Tokenizer.load(write_tokenizer(tmp_path, "{{ bos_token }}" + CHATML, add_bos=True))
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT)["input_ids"]
    assert expected.count(ours.bos_id) == 1
    assert ours.encode(ours.render(CHAT)) == ours.encode(ours.render(CHAT), add_special_tokens=False) == expected


def test_templates_have_the_filters_and_globals_of_transformers(tmp_path):
    template = """{{ bos_token }}{{ tools | tojson }}{{ messages | tojson(indent=1) }}{{ strftime_now('%Y') }}
    {% for message in messages %}
        {% generation %}{{ message.content }}{% endgeneration %}
        {% break %}
    {% endfor %}"""
    check_load_and_save(write_tokenizer(tmp_path / "in", template), tmp_path / "out")


def test_the_named_template_for_tools_is_used_and_saved(tmp_path):
    folder = write_tokenizer(tmp_path / "in")
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ tools[0].name }}"}]
    edit_config(folder, chat_template=named)
    assert check_load_and_save(folder, tmp_path / "out").render(CHAT, TOOLS) == "f"


def test_a_template_file_overrides_the_folders_and_is_saved(tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_text("{{ greeting }}{{ messages[0].role }}")
    ours = Tokenizer.load(write_tokenizer(tmp_path / "in"), str(file))
    assert ours.render(CHAT, greeting="hi ") == "hi user"
    ours.save(tmp_path / "in")
    assert_same_as_transformers(ours, tmp_path / "in")
    file.write_text("{% if %}")
    for path in (file, tmp_path / "absent.jinja"):
        with pytest.raises(UserError, match=r"tokenizer\.chat_template: cannot use"):
            Tokenizer.load(tmp_path / "in", str(path))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_users_error(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        Tokenizer.load(write_tokenizer(tmp_path, template)).render(CHAT)


def test_a_folder_without_a_tokenizer_is_a_users_error(tmp_path):
    with pytest.raises(UserError, match=r"no tokenizer\.json"):
        Tokenizer.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers_equal_transformers(tmp_path, name):
    find_tokenizer(repository := locate(name, "tokenizer.source"))
    check_load_and_save(repository.folder, tmp_path)
