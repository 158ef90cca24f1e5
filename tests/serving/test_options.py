"""The pydantic model of the sampling options, as batch lines and the Python API use it."""

import subprocess
import sys
import types

import pytest
from tiny import ROOT

from meshlm.serving.engine.request import BadRequest, Sampling
from meshlm.serving.options import GenerationOptions

DEFAULTS = Sampling(max_tokens=9, temperature=0.5, adapter="a")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"top_p": 1.5}, "top_p must be less than or equal to 1, not 1.5."),
        ({"max_tokens": 2.5}, "max_tokens must be a valid integer, not 2.5."),
        ({"temperature": float("nan")}, "temperature must be a finite number, not nan."),
        ({"stop": [""]}, "stop[0] must have at least 1 character, not ''."),
        ({"stop": ["a"] * 17}, "stop must have at most 16 items"),
        ({"stop_token_ids": [1] * 301}, "stop_token_ids must have at most 300 items"),
        ({"stop_token_ids": ["1"]}, "stop_token_ids[0] must be a valid integer"),
        ({"stop_token_ids": "1"}, "stop_token_ids must be a valid list"),
        ({"seed": True}, "seed must be a valid integer, not True."),
        ({"ignore_eos": 1}, "ignore_eos must be a valid boolean, not 1."),
        ({"logit_bias": {"a": 1}}, "logit_bias['a'] must be a valid integer"),
        ({"logit_bias": {"1": True}}, "logit_bias['1'] must be a valid number"),
        ({"logit_bias": {"1": 101}}, "logit_bias['1'] must be less than or equal to 100"),
        ({"logit_bias": dict.fromkeys(range(301), 1)}, "logit_bias must have at most 300 items"),
        ({"Max_tokens": 1}, "Max_tokens is not a sampling option. Did you mean max_tokens?"),
        ({"adapter": "b"}, "adapter is not a sampling option."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_names_its_field(fields, message):
    with pytest.raises(BadRequest) as caught:
        GenerationOptions.parse(fields)
    assert caught.value.field == next(iter(fields)) and str(caught.value).startswith(message)


def test_null_asks_for_the_default():
    nulls = dict.fromkeys([*GenerationOptions.model_fields, "unknown"])
    assert GenerationOptions.parse(nulls).to_sampling(DEFAULTS) == DEFAULTS


def test_python_may_give_tuples_and_any_mapping():
    given = {"stop": ("a", "b"), "stop_token_ids": (3,), "logit_bias": types.MappingProxyType({4: 1}), "temperature": 0}
    assert GenerationOptions.parse(given).to_sampling(DEFAULTS) == Sampling(
        max_tokens=9, temperature=0, stop=("a", "b"), stop_token_ids=(3,), logit_bias={4: 1}, adapter="a"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("module", "absent"), [("engine.engine", "pydantic"), ("batch", "fastapi")])
def test_a_command_does_not_wait_for_the_libraries_of_another(module, absent):
    code = f"import sys, meshlm.serving.{module}; assert {absent!r} not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
