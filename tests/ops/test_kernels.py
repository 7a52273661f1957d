"""Every kernel, on every instruction set at hand, against float64."""

import importlib
import math

import pytest
import torch

from lightning_zero3.ops import native, reference
from lightning_zero3.ops.kernels import Kernels
from lightning_zero3.ops.master import REST_DTYPE, Master, encode
from lightning_zero3.ops.reference import AdamOptions
from tests.ranks import needs_gpu

SIZES = [0, 1, 7, 8, 9, 15, 16, 17, 1023, 1025, 3 * 65_536 + 5]  # Either side of each vector width and block.
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ADAMW = AdamOptions(lr=1e-2, beta1=0.9, beta2=0.99, eps=1e-6, weight_decay=0.1, decoupled=True)


@pytest.fixture(scope="module", params=[*native.instruction_sets(), "torch", pytest.param("triton", marks=needs_gpu)])
def backend(request):
    if request.param == "triton":
        return importlib.import_module("lightning_zero3.ops.gpu"), "cuda"
    return reference if request.param == "torch" else native.NativeKernels(3, request.param), "cpu"


def master_of(value, dtype):
    return Master(*encode(value.clone(), dtype)) if dtype in REST_DTYPE else Master(value.clone())


def assert_follows_float64(backend, numel, weight_dtype, grad_dtype, options, scale=1.0, bound=math.inf):
    kernels, device = backend
    generator = torch.Generator().manual_seed(numel)
    start = torch.randn(numel, generator=generator)
    exact = torch.nn.Parameter(start.double())
    optimizer = (torch.optim.AdamW if options.decoupled else torch.optim.Adam)(
        [exact], options.lr, options[1:3], options.eps, options.weight_decay, maximize=options.maximize
    )
    master, exp_avg, exp_avg_sq = master_of(start.to(device), weight_dtype), *torch.zeros(2, numel, device=device)
    for count in range(1, 6):
        grad = torch.randn(numel, generator=generator).to(grad_dtype)
        exact.grad = (grad.double() * scale).clamp(-bound, bound)
        optimizer.step()
        kernels.adam(master, grad.to(device), exp_avg, exp_avg_sq, options.step(count, scale, bound))

    state = optimizer.state[exact]
    for got, wanted in ((master.value(), exact), (exp_avg, state["exp_avg"]), (exp_avg_sq, state["exp_avg_sq"])):
        # A few fp32 roundings in each of five steps.
        torch.testing.assert_close(got.cpu().double(), wanted.detach(), rtol=2e-6, atol=2e-6)
    assert torch.equal(master.weight, master_of(master.value(), weight_dtype).weight)


@pytest.mark.parametrize("grad_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
def test_adam_follows_float64(backend, weight_dtype, grad_dtype):
    for numel in SIZES:
        assert_follows_float64(backend, numel, weight_dtype, grad_dtype, ADAMW)


@pytest.mark.parametrize(
    ("options", "scale", "bound"),
    [
        (ADAMW._replace(decoupled=False), 1.0, math.inf),
        (ADAMW._replace(maximize=True), 0.25, math.inf),
        (ADAMW._replace(weight_decay=0.0, beta1=0.0), 0.5, 0.3),
    ],
)
def test_adam_honours_its_options(backend, options, scale, bound):
    assert_follows_float64(backend, 1025, torch.bfloat16, torch.bfloat16, options, scale, bound)


@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
def test_a_nan_gradient_is_not_hidden(backend, weight_dtype):
    kernels, device = backend
    grad = torch.full((19,), 0x7FFFFFFF, dtype=torch.int32, device=device).view(torch.float32)  # Rounds up to -0.
    master = master_of(torch.ones(19, device=device), weight_dtype)
    kernels.adam(master, grad, *torch.zeros(2, 19, device=device), ADAMW.step(1, grad_bound=1.0))
    assert master.weight.isnan().all() and master.value().isnan().all()


@pytest.mark.parametrize("weight_dtype", list(REST_DTYPE), ids=str)
def test_a_still_step_rounds_as_the_reference_and_loses_no_bit(backend, weight_dtype):
    kernels, device = backend
    halves = torch.arange(-(2**15), 2**15).short().view(weight_dtype).float()
    halves = halves[halves.isfinite() & ((halves.abs() > 1e-30) | (halves == 0))].sort().values
    ties = halves[:-1] / 2 + halves[1:] / 2
    values = torch.cat([halves, ties, ties.nextafter(halves[:-1]), ties.nextafter(halves[1:]), torch.tensor([7e4])])
    master, zeros = master_of(values.to(device), weight_dtype), torch.zeros(3, len(values), device=device)
    master.weight.copy_(master.weight if weight_dtype == torch.bfloat16 else 0)
    kernels.adam(master, *zeros, ADAMW._replace(lr=0.0).step(1))
    assert torch.equal(master.value().cpu(), values)
    assert torch.equal(master.weight.cpu(), encode(values, weight_dtype)[0])


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accumulate_follows_float64(backend, dtype, overwrite):
    kernels, device = backend
    for numel in SIZES:
        total, value = torch.randn(2, numel, generator=torch.Generator().manual_seed(numel))
        value = (value * torch.logspace(-7, 2, numel)).to(dtype)  # Reaches fp16's subnormals.
        wanted = value.double() / 3 + (0 if overwrite else total.double())
        total = (total.fill_(math.nan) if overwrite else total).to(device)
        squares = kernels.accumulate(total, value.to(device), 1 / 3, overwrite)
        torch.testing.assert_close(total.cpu().double(), wanted, rtol=3e-7, atol=0 if overwrite else 1e-6)
        assert squares == pytest.approx(float(wanted.square().sum()), rel=1e-5)


def test_instruction_sets_and_thread_counts_give_the_same_bits():
    start, grad = torch.randn(2, 200_003, generator=torch.Generator().manual_seed(0))
    results = []
    for threads, name in enumerate(["portable", *native.instruction_sets()], start=1):
        master, moments = master_of(start, torch.bfloat16), torch.zeros(2, len(start))
        for count in (1, 2, 3):
            native.NativeKernels(threads, name).adam(master, grad, *moments, ADAMW.step(count))
        results.append(master.value())
    assert all(torch.equal(result, results[0]) for result in results)


def test_without_compiled_kernels_torch_is_used_with_a_warning(monkeypatch):
    def missing(name):
        raise ImportError(f"No module named {name}")

    monkeypatch.setattr(native, "import_module", missing)
    with pytest.warns(UserWarning, match="slower torch operators.*C\\+\\+ compiler"):
        kernels = Kernels(torch.device("cpu"), threads=1)
    assert kernels.for_state(torch.float32) is reference
