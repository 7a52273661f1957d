"""Which configs a checkpoint records, and under which names."""

import json
from types import SimpleNamespace

import pytest
import transformers

from lightning_zero3.checkpoint import extension
from lightning_zero3.checkpoint.pretrained import records_of
from tests.support.hugging_face import TEXT


@pytest.fixture
def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))


@pytest.mark.parametrize("name", ["peft_config", "generation_config"])
@pytest.mark.parametrize("value", [None, {"a": 1}, SimpleNamespace()])
def test_what_is_no_config_is_left_out(llama, name, value):
    setattr(llama, name, value)
    assert set(records_of(llama)[""]) - {"default generation"} == {"model"}


def test_a_generation_config_that_was_changed_is_told_from_the_default(llama):
    assert "generation" not in records_of(llama)[""]
    llama.generation_config.eos_token_id = [5, 6]
    assert json.loads(records_of(llama)[""]["generation"])["eos_token_id"] == [5, 6]


def test_a_model_is_found_inside_one_of_an_unknown_type(llama):
    outer = transformers.PreTrainedModel(transformers.PreTrainedConfig())
    outer.inner = llama
    assert list(records_of(outer)) == ["inner."]


@pytest.mark.parametrize("name", ["state_dict.weight", "weight"], ids=["Fabric's", "a Trainer's"])
def test_a_part_has_the_modules_own_names_whoever_wrote_lightnings_version(name):
    checkpoint = extension.adding({"pytorch-lightning_version": "2.6"}, "masters", {name: 1})
    assert extension.part_under(checkpoint, "masters", "state_dict") == {"weight": 1}
