"""An adapter in serve.adapters is served under the template and the stop tokens that it was trained with."""

import dataclasses
import io
import json

import pytest
import torch
import transformers
from test_engine import engine_for
from test_http import serving
from test_lora import write_adapter
from tiny_tokenizer import CHATML, write_tokenizer

from meshlm.configs.loading import load_config
from meshlm.serving.batch import BatchJob
from meshlm.serving.beam import beam_search
from meshlm.serving.chat import converse
from meshlm.serving.engine.config import EngineConfig
from meshlm.serving.engine.request import Sampling
from meshlm.weights.sources import open_source
from meshlm.weights.tokenizer_files import adapter_tokenizer

TEMPLATE = "{% for message in messages %}{{ message['content'] }} is {% endfor %}The"
MESSAGES = [{"role": "user", "content": "What is blue"}]


@dataclasses.dataclass
class Served:
    engine: object
    folder: object
    prompt: list[int]  # by transformers, under the adapter's template
    answer: list[int]  # by PEFT, up to and with the adapter's EOS
    text: str


@pytest.fixture(scope="module")
def served(llama, tmp_path_factory):
    """The adapter's EOS is a token that it writes early in its answer, and that does not stop the base."""
    folder = tmp_path_factory.mktemp("adapter")
    model = write_adapter(llama, folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_tokenizer(folder, TEMPLATE))
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    ids = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=24, do_sample=False, eos_token_id=None)
    answer = ids[0, len(prompt) :].tolist()
    eos = next(token for token in answer[2:] if token not in [*prompt, *answer[:2]])
    answer = answer[: answer.index(eos) + 1]
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": tokenizer.convert_ids_to_tokens(eos)}))
    settings = {"serve.adapters": f"own={folder}", "sampling.temperature": 0, "sampling.max_tokens": 30}
    return Served(engine_for(llama, **settings), folder, prompt, answer, tokenizer.decode(answer[:-1]).rstrip("\ufffd"))


def test_http_uses_the_adapters_template_and_stop_token(served, monkeypatch):
    monkeypatch.setattr(served.engine, "warm_up", lambda: None)  # it would compile every size of step
    with serving(served.engine, adapters={"own": ""}) as site:
        reply = site.client.chat.completions.create(model="own", messages=MESSAGES)
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (served.text, "stop")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(served.prompt), len(served.answer))
        root = site.client.with_options(base_url=str(site.client.base_url).removesuffix("v1/"))
        for model, template in {"own": TEMPLATE, "tiny": CHATML}.items():
            assert root.get(f"/tokenizer_info?model={model}", cast_to=object)["chat_template"] == template
            ids = root.post("/tokenize", body={"model": model, "messages": MESSAGES}, cast_to=object)["tokens"]
            assert (ids == served.prompt) == (model == "own")


def test_the_terminal_chat_uses_the_adapters_template_and_stop_token(served, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("/model other\n/model own\nWhat is blue\n"))
    converse(served.engine, adapters=["own"])
    shown = capsys.readouterr().out
    assert "no such adapter" in shown and f"> {''.join(filter(str.isprintable, served.text))}\n" in shown


def test_a_batch_uses_the_adapters_template_and_stop_token_also_after_a_power_cut(served, tmp_path):
    requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text(3 * (json.dumps({"model": "own", "messages": MESSAGES}) + "\n"))

    def answer():
        config = load_config()
        with BatchJob(requests, output, EngineConfig.of(config), data=config.data, seed=config.seed) as job:
            job.run(served.engine)
        return output.read_bytes()

    first, second, third = answer().splitlines(keepends=True)
    assert json.loads(third)["token_ids"] == served.answer
    nuls = b"\0" * 4096
    for left in (nuls, first + nuls, first + second[:30] + nuls, first + second[:30] + nuls + third):
        output.write_bytes(left)
        assert answer() == first + second + third


def test_beam_search_uses_the_adapter_and_its_stop_token(served):
    (best,) = beam_search(served.engine, served.prompt, Sampling(max_tokens=30, adapter="own"), width=1)
    assert (best.token_ids, best.finish_reason) == (served.answer, "stop")


@pytest.mark.parametrize("files", ["its own template", "only a template file", "the base's template", "no tokenizer"])
def test_a_template_in_the_config_yields_only_to_an_adapters_own(llama, tmp_path, files):
    write_adapter(llama, folder := tmp_path / "adapter")
    if files == "only a template file":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    elif files != "no tokenizer":
        write_tokenizer(folder, TEMPLATE if files == "its own template" else CHATML)
    (tmp_path / "given.jinja").write_text("given")
    has_own = files in ("its own template", "only a template file")
    for overrides, otherwise in [({}, CHATML), ({"tokenizer.chat_template": str(tmp_path / "given.jinja")}, "given")]:
        tokenizer = adapter_tokenizer(load_config(overrides=overrides).tokenizer, open_source(str(folder)))
        assert tokenizer.chat_template == (TEMPLATE if has_own else otherwise)
