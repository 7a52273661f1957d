"""The formats of compact state, and the kernels that use them."""

import importlib
import math

import pytest
import torch

from lightning_zero3.ops import compact, native, rules
from lightning_zero3.ops.master import Master, encode
from tests.support.ranks import needs_gpu

NUMEL = 64 * 300
RULES = [
    rules.Adam(1e-2, 0.9, 0.999, 1e-8, 0.1, decoupled=True),
    rules.Sgd(0.1, 0.9, 0.0, 0.1, nesterov=True),
    rules.Adagrad(0.1, 0.0, 1e-8, 0.0),
    rules.RmsProp(1e-2, 0.99, 1e-8, 0.5, 0.0, centered=False),
    rules.Lion(1e-2, 0.9, 0.99, 0.1),
]


@pytest.fixture(scope="module", params=[*native.instruction_sets(), pytest.param("triton", marks=needs_gpu)])
def backend(request):
    if request.param == "triton":
        return importlib.import_module("lightning_zero3.ops.gpu"), "cuda"
    return native.NativeKernels(2, request.param), "cpu"


def values_of_any_size(seed, octaves=24):
    """Blocks of very different scales, each with a range of its own, and some zeros."""
    generator = torch.Generator().manual_seed(seed)
    scales = 2.0 ** torch.randint(-40, 20, (NUMEL // 64, 1), generator=generator)
    spread = 2.0 ** -torch.randint(octaves, (NUMEL // 64, 64), generator=generator)
    values = (torch.randn(NUMEL // 64, 64, generator=generator) * scales * spread).view(-1)
    values[:70] = values[::37] = 0
    return values


def _suited(values, dtype):
    return values.square() if dtype == torch.uint8 else values


@pytest.mark.parametrize(
    ("dtype", "share", "floor"), [(torch.bfloat16, 2**-8, 0), (torch.int8, 2**-4, 2**-9), (torch.uint8, 2**-4, 2**-16)]
)
def test_the_error_is_bounded_and_a_second_encoding_adds_none(dtype, share, floor):
    values = _suited(values_of_any_size(0, octaves=12), dtype)
    largest = values.view(-1, 64).abs().amax(1).repeat_interleave(64)
    for seed in (None, 0, 12345):
        decoded = compact.decode(compact.encode(values, dtype, seed))
        slack = 1 if seed is None else 2
        assert ((decoded - values).abs() <= slack * (share * values.abs() + floor * largest) + 2**-120).all()
        assert torch.equal(compact.decode(compact.encode(decoded, dtype)), decoded)
        assert not decoded[values == 0].any()


def test_no_square_is_rounded_to_zero():
    values = torch.tensor([1e-30] * 63 + [1e10])
    assert (compact.decode(compact.encode(values, torch.uint8, 0)) > 0).all()


@pytest.mark.parametrize("dtype", compact.DTYPES)
def test_zeroed_memory_is_zero_and_what_is_not_finite_stays_so(dtype):
    assert not compact.decode(torch.zeros(64, dtype=dtype)).any()
    for place in (0, 20):
        for value in (math.nan, math.inf):
            values = torch.ones(64).index_fill_(0, torch.tensor(place), value)
            decoded = compact.decode(compact.encode(values, dtype, 777))
            torch.testing.assert_close(decoded[place], values[place], equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_a_decay_far_smaller_than_a_rounding_step_is_followed(dtype):
    start = torch.linspace(1, 2, 64 * 8)
    stored, kernels, zeros = compact.encode(start, dtype), native.NativeKernels(1), torch.zeros(len(start))
    for count in range(1, 1001):
        step = rules.RmsProp(0.0, 0.999, 1.0, 0.0, 0.0, False).step(count)._replace(seed=compact.seed_of(count))
        kernels.update(Master(zeros.clone()), zeros, [stored, None, None], step)
    ratios = compact.decode(stored) / (start * 0.999**1000)
    assert abs(ratios.mean() - 1) < 2**-4 and ratios.std() < 0.2  # A rounding step. To the nearest, it would be 2.7.


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_a_kernel_is_the_fp32_one_between_the_references_decoding_and_encoding(backend, dtype, weight_dtype):
    kernels, device = backend
    portable, start = native.NativeKernels(1, "portable"), torch.linspace(-1, 1, NUMEL)
    for rule in RULES if weight_dtype == torch.bfloat16 else RULES[:1]:
        dtypes = [key and (torch.uint8 if dtype == torch.int8 and key in rules.SQUARES else dtype) for key in rule.keys]
        parts = [start] if weight_dtype == torch.float32 else encode(start, weight_dtype)
        master, wanted_master = (Master(*(part.to(where, copy=True) for part in parts)) for where in (device, "cpu"))
        state = [each and torch.zeros(NUMEL, dtype=each, device=device) for each in dtypes]
        for count in range(1, 4):
            grad, step = values_of_any_size(count, 12), rule.step(count)._replace(seed=compact.seed_of(count))
            grad[grad.abs() < 1e-17] = 0  # Only the CPU's kernels flush subnormal squares.
            full = [None if each is None else compact.decode(each.cpu()) for each in state]
            portable.update(wanted_master, grad, full, step)
            kernels.update(master, grad.to(device), state, step)
            assert torch.equal(master.value().cpu(), wanted_master.value())
            for which, (got, wanted) in enumerate(zip(state, full, strict=True)):
                assert got is None or torch.equal(got.cpu(), compact.encode(wanted, got.dtype, step.seed, which))
