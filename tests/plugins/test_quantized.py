"""A frozen, quantized base is sharded in its packed form, and trains as it does under DDP."""

import copy
from functools import partial
from unittest.mock import patch

import lightning as L
import pytest
import torch
from torch import nn

from lightning_zero3.tensor import sharded
from lightning_zero3.tensor.dispatch import dispatch
from lightning_zero3.tensor.sharded import ShardedTensor
from tests.support.oracle import (
    CROWDED,
    NO_WRAPPER,
    OFFLOADED,
    ON_DEVICE,
    STARVED,
    WIDTH,
    assert_matches_ddp,
    assert_same,
    make_trainer,
    observe,
    see,
)
from tests.support.quantized import BITSANDBYTES, BetweenTrainedLayers, QLoRA, TorchaoNf4, save_base
from tests.support.ranks import DEVICE

ON_DISK = {"offload_parameters": "nvme", "offload_optimizer": "nvme", "chunk_size": 4096, "host_memory": "8MB"}
SHORT = {"max_epochs": 1, "limit_train_batches": 3, "limit_val_batches": 1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


class UsedInEveryWay(QLoRA):
    def on_train_end(self):
        from safetensors.torch import load_file

        prompt = torch.tensor([[1, 2, 3]], device=self.device)
        see("sample", self.net.eval().generate(prompt, max_new_tokens=3))
        see("copy", copy.deepcopy(self.net)(prompt).logits)
        if self.trainer.is_global_zero:
            self.net.get_base_model().save_pretrained(folder := self.trainer.default_root_dir)
            for name, value in sorted(load_file(f"{folder}/model.safetensors").items()):
                see(f"saved {name}", value.view(torch.uint8) if "lora" not in name and value.ndim else value)

    @classmethod
    def main(cls, folder, kind, trainer):
        trainer().fit(model := cls(folder, kind))
        model.net = model.to(DEVICE).net.merge_and_unload()
        trainer().validate(model, verbose=False)


@pytest.mark.parametrize(
    ("kind", "size", "options"),
    [
        ("nf4", 1, {}),
        ("nf4", 1, ON_DEVICE),
        ("nf4", 3, STARVED),
        ("fp4", 2, ON_DISK),
        ("int8", 1, ON_DEVICE),
        ("int8", 2, CROWDED),
    ],
)
def test_what_transformers_quantizes_trains_generates_saves_and_merges(ranks, base, kind, size, options):
    assert_matches_ddp(ranks(size), partial(UsedInEveryWay.main, base, kind), options, tolerance=1e-4, **SHORT)


class CountsItsDispatches(QLoRA):
    """It also does to a resident base what programs do to an ordinary one."""

    def training_step(self, inputs, index):
        operators = []  # A mock would keep its arguments, and weights that something refers to stay sharded.
        with patch.object(sharded, "dispatch", lambda *args: operators.append(args[0]) or dispatch(*args)):
            loss = self.error(inputs)
        assert index == 0 or not operators, operators
        return loss

    def on_train_batch_end(self, *_):
        if self.global_step != 2:
            return
        weight = self.net.get_base_model().model.layers[0].mlp.up_proj.weight
        see("class", (type(weight).__name__, isinstance(weight.quant_state.absmax, nn.Parameter)))
        see("copy", copy.deepcopy(weight).quant_state.absmax)
        weight.quant_state.absmax.mul_(1.25)
        self.to(self.device)


def test_a_4_bit_base_that_stays_on_the_device_runs_no_python_of_ours(ranks, base):
    main = partial(fit_qlora, base, "fp4", program=CountsItsDispatches)
    assert_matches_ddp(ranks(1), main, ON_DEVICE, tolerance=1e-4, **SHORT)


def fit_qlora(folder, kind, trainer, program=QLoRA):
    trainer().fit(program(folder, kind))


def test_autocast_leaves_bytes_alone_that_are_stored_as_floats(ranks, base):
    main = partial(fit_qlora, base, "nf4 stored as floats")
    wanted, got = (ranks(1).run(observe, main, how, precision="bf16-mixed", **SHORT)[0] for how in (None, STARVED))
    for (name, theirs), (_, ours) in zip(wanted, got, strict=True):
        if name.endswith(("proj.weight", "base_layer.weight")):
            assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
        else:  # A step of bf16.
            torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=2**-7)


def _save_quantized(source, target, kind):
    import transformers

    config = transformers.BitsAndBytesConfig(**BITSANDBYTES[kind])
    transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config).save_pretrained(target)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_folder_that_is_quantized_already(ranks, base, tmp_path, kind):
    ranks(1).run(_save_quantized, base, tmp_path, kind)
    assert_matches_ddp(ranks(2), partial(fit_qlora, tmp_path, None), STARVED, tolerance=1e-4, **SHORT)


class PackedAsMade(BetweenTrainedLayers):
    def quantized(self, layer):
        return self.waiting(layer).to(self.trainer.strategy.root_device)

    def waiting(self, layer):
        import bitsandbytes as bnb

        packed = bnb.nn.LinearNF4(64, 64, bias=False)
        packed.weight = bnb.nn.Params4bit(layer.weight.data, quant_type="nf4")
        packed.support_avx512bf16_for_cpu = False
        return packed


class PackedByTheMove(PackedAsMade):
    quantized = PackedAsMade.waiting


class EightBitsByTheMove(BetweenTrainedLayers):
    def quantized(self, layer):
        import bitsandbytes as bnb

        packed = bnb.nn.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False)
        packed.load_state_dict(layer.state_dict())
        return packed


class ValidatedFirst(TorchaoNf4):
    @classmethod
    def main(cls, trainer):
        trainer().validate(model := cls(), verbose=False)
        trainer().fit(model)
        see("afterwards", model(torch.ones(WIDTH)))


def without_the_final_weights(program, trainer):
    def plain_trainer():
        chosen = trainer()
        chosen.callbacks[0].on_train_end = lambda *_: None  # `see` cannot compare a wrapper.
        return chosen

    program.main(plain_trainer)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("program", [PackedAsMade, PackedByTheMove, EightBitsByTheMove, ValidatedFirst])
def test_layers_that_the_program_quantizes(ranks, program, size):
    main = partial(without_the_final_weights, program)
    assert_matches_ddp(ranks(size), main, {}, STARVED, ON_DISK, ON_DEVICE, tolerance=1e-4, **SHORT)


def fit_torchao(config_name, trainer):
    from torchao import quantization

    class Quantized(BetweenTrainedLayers):
        def quantized(self, layer):
            quantization.quantize_(layer, getattr(quantization, config_name)())
            return layer

    without_the_final_weights(Quantized, trainer)


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "IntxWeightOnlyConfig"])
def test_subclasses_of_torchao_that_ddp_cannot_broadcast(ranks, config):
    main = partial(fit_torchao, config)
    wanted = ranks(1).run(observe, main, NO_WRAPPER, **SHORT)
    for options in ({}, STARVED):
        assert_same(wanted, ranks(1).run(observe, main, options, **SHORT))


def _large_tensors_left_whole(make):
    """Of all that the packed layers refer to, during a step."""

    def tensors_of(value, depth):
        if isinstance(value, torch.Tensor) and not hasattr(value, "quantized_data"):
            yield value
        if depth and hasattr(value, "__dict__") and not isinstance(value, nn.Module):
            for key, item in vars(value).items():
                yield from () if key.startswith("zero3_") else tensors_of(item, depth - 1)

    class Look(L.Callback):
        def on_before_optimizer_step(self, trainer, module, _):
            held = [*module.parameters(), *(getattr(layer, "state", None) for layer in module.modules())]
            found = [tensor for value in held for tensor in tensors_of(value, 3)]
            self.whole = [t.numel() for t in found if not isinstance(t, ShardedTensor) and t.numel() not in (16, 256)]

    make_trainer(OFFLOADED, [look := Look()], **SHORT).fit(make())
    return look.whole


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8", "torchao"])
def test_bytes_and_scales_are_sharded_and_only_tables_are_not(ranks, base, kind):
    make = PlainTorchaoNf4 if kind == "torchao" else partial(QLoRA, base, kind)
    whole = ranks(1).run(_large_tensors_left_whole, make)[0]
    assert max(whole, default=0) < 64  # An 8-bit layer notes its last input's outliers.


class PlainTorchaoNf4(TorchaoNf4):
    def state_dict(self, *args, **kwargs):
        return {}


def _share_held_whole_while_loading(folder):
    from transformers import modeling_utils

    packed, most = [], 0

    def look(layer, name, parameter):
        nonlocal most
        packed.extend([parameter] if getattr(parameter, "bnb_quantized", False) else [])
        most = max(most, sum(not isinstance(each, ShardedTensor) for each in packed))

    def refuse(*_):
        raise AssertionError("The warm-up takes the whole model's size on the GPU.")

    with pytest.MonkeyPatch.context() as patch, nn.modules.module.register_module_parameter_registration_hook(look):
        patch.setattr(modeling_utils, "caching_allocator_warmup", refuse)
        make_trainer({"chunk_size": 1000}, **SHORT).fit(QLoRA(folder, "nf4"))
        assert modeling_utils.caching_allocator_warmup is refuse
    return most, len(packed)


def test_from_pretrained_never_holds_the_quantized_model(ranks, base):
    most, count = ranks(1).run(_share_held_whole_while_loading, base)[0]
    assert most <= 3 and count == 14


class Doubling(nn.Parameter):
    """A kind of which we know nothing."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return 2 * result if function is nn.functional.linear else result


class OfAnUnknownKind(BetweenTrainedLayers):
    def quantized(self, layer):
        layer.weight = Doubling(layer.weight.detach().clone() + self.global_rank, requires_grad=False)
        return layer


def test_an_unknown_kind_gets_rank_0s_values_and_keeps_its_ways(ranks):
    assert_matches_ddp(ranks(2), OfAnUnknownKind.main, STARVED, **SHORT)


def _what_is_told_of_an_unknown_kind():
    told = []

    class Look(L.Callback):
        def on_train_end(self, trainer, _):
            self.usage = trainer.strategy.memory_usage()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_zero3.plugins.strategy.rank_zero_info", told.append)
        make_trainer({}, [look := Look()], **SHORT).fit(OfAnUnknownKind())
    return [line for line in told if "Doubling" in line], look.usage["device"]["unsharded weights"]


def test_an_unknown_kind_is_reported_once_with_its_bytes(ranks):
    (notice,), nbytes = ranks(1).run(_what_is_told_of_an_unknown_kind)[0]
    assert "49.2 kB of frozen weights, such as net.1.weight, stay whole" in notice and nbytes == 3 * 64 * 64 * 4


def _refusal_of_a_trained_one():
    import bitsandbytes as bnb

    class Trained(BetweenTrainedLayers):
        def quantized(self, layer):
            return bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=True)

    with pytest.raises(TypeError, match=r"net.1.weight cannot be sharded: it is a Int8Params.* Freeze"):
        make_trainer(STARVED).fit(Trained())


def test_a_trained_one_is_refused(ranks):
    ranks(1).run(_refusal_of_a_trained_one)
