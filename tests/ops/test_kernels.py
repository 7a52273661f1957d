"""Every kernel, on every instruction set at hand, against float64."""

import importlib
import math
from functools import partial

import lion_pytorch
import pytest
import torch
from torch import optim

from lightning_zero3.ops import native, reference, rules
from lightning_zero3.ops.kernels import Kernels
from lightning_zero3.ops.master import REST_DTYPE, Master, encode
from lightning_zero3.optim.known import recipe_for
from tests.support.ranks import needs_gpu

SIZES = [0, 1, 7, 8, 9, 15, 16, 17, 1023, 1025, 3 * 65_536 + 5]  # Either side of each vector width and block.
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ADAMW = rules.Adam(lr=1e-2, beta1=0.9, beta2=0.99, eps=1e-6, weight_decay=0.1, decoupled=True)
OPTIMIZERS = {
    "adamw": partial(optim.AdamW, lr=1e-2, betas=(0.9, 0.99), eps=1e-6, weight_decay=0.1),
    "adam": partial(optim.Adam, lr=1e-2, betas=(0.0, 0.99), eps=1e-6, weight_decay=0.1),
    "sgd": partial(optim.SGD, lr=0.1, dampening=0.5),
    "sgd, dampened": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "sgd, nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.3, eps=1e-2, weight_decay=0.1),
    "rmsprop": partial(optim.RMSprop, lr=1e-2, eps=1e-2, weight_decay=0.1),
    "rmsprop, centered": partial(optim.RMSprop, lr=1e-2, alpha=0.9, eps=1e-2, centered=True),
    "rmsprop, momentum": partial(optim.RMSprop, lr=1e-2, alpha=0.5, eps=1e-2, momentum=0.5, centered=True),
    "lion": partial(lion_pytorch.Lion, lr=1e-2, weight_decay=0.1),
    "lion, decoupled": partial(lion_pytorch.Lion, lr=1e-2, weight_decay=0.1, decoupled_weight_decay=True),
}


@pytest.fixture(scope="module", params=[*native.instruction_sets(), "torch", pytest.param("triton", marks=needs_gpu)])
def backend(request):
    if request.param == "triton":
        return importlib.import_module("lightning_zero3.ops.gpu"), "cuda"
    return reference if request.param == "torch" else native.NativeKernels(3, request.param), "cpu"


def master_of(value, dtype):
    return Master(*encode(value.clone(), dtype)) if dtype in REST_DTYPE else Master(value.clone())


def five_steps(backend, name, numel, weight_dtype, grad_dtype, scale=1.0, bound=math.inf):
    """The master and the state as the kernel leaves them, and as the optimizer itself does in float64."""
    kernels, device = backend
    generator = torch.Generator().manual_seed(numel)
    start = torch.randn(numel, generator=generator)
    optimizer = OPTIMIZERS[name]([exact := torch.nn.Parameter(start.double())])
    hyperparameters = recipe_for(optimizer).read(optimizer, optimizer.param_groups[0])
    master = master_of(start.to(device), weight_dtype)
    state = [key and torch.zeros(numel, device=device) for key in hyperparameters.keys]
    for count in range(1, 6):
        grad = torch.randn(numel, generator=generator).to(grad_dtype)
        exact.grad = (grad.double() * scale).clamp(-bound, bound)
        optimizer.step()
        step = hyperparameters.step(count)._replace(grad_scale=scale, grad_bound=bound)
        kernels.update(master, grad.to(device), state, step)
    assert torch.equal(master.weight, master_of(master.value(), weight_dtype).weight)
    got = [tensor.cpu() for tensor in (master.value(), *state) if tensor is not None]
    return got, [exact.detach(), *(optimizer.state[exact][key] for key in hyperparameters.keys if key)]


def assert_follows_float64(*arguments):
    for got, wanted in zip(*five_steps(*arguments), strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=2e-6, atol=2e-6)  # A few fp32 roundings in each step.


@pytest.mark.parametrize("grad_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
def test_the_frame_follows_float64_at_any_size(backend, weight_dtype, grad_dtype):
    for numel in SIZES:
        assert_follows_float64(backend, "adamw", numel, weight_dtype, grad_dtype)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_rule_follows_its_optimizer_in_float64(backend, name):
    for scale, bound in ((1.0, math.inf), (-0.25, math.inf), (0.5, 0.3)):
        assert_follows_float64(backend, name, 1025, torch.bfloat16, torch.bfloat16, scale, bound)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_fused_kernel_gives_the_same_bits(backend, name):
    """So neither the instruction set, nor the threads, nor the route of an update can change a weight."""
    backend = (native.NativeKernels(2, "portable"), "cpu") if backend[0] is reference else backend
    case = name, 200_003, torch.bfloat16, torch.bfloat16
    wanted = five_steps((native.NativeKernels(1, "portable"), "cpu"), *case)[0]
    assert all(map(torch.equal, five_steps(backend, *case)[0], wanted))


@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
def test_a_nan_gradient_is_not_hidden(backend, weight_dtype):
    kernels, device = backend
    grad = torch.full((19,), 0x7FFFFFFF, dtype=torch.int32, device=device).view(torch.float32)  # Rounds up to -0.
    master = master_of(torch.ones(19, device=device), weight_dtype)
    kernels.update(master, grad, list(torch.zeros(2, 19, device=device)), ADAMW.step(1)._replace(grad_bound=1.0))
    assert master.weight.isnan().all() and master.value().isnan().all()


@pytest.mark.parametrize("weight_dtype", list(REST_DTYPE), ids=str)
def test_a_still_step_rounds_as_the_reference_and_loses_no_bit(backend, weight_dtype):
    kernels, device = backend
    halves = torch.arange(-(2**15), 2**15).short().view(weight_dtype).float()
    halves = halves[halves.isfinite() & ((halves.abs() > 1e-30) | (halves == 0))].sort().values
    ties = halves[:-1] / 2 + halves[1:] / 2
    values = torch.cat([halves, ties, ties.nextafter(halves[:-1]), ties.nextafter(halves[1:]), torch.tensor([7e4])])
    master, zeros = master_of(values.to(device), weight_dtype), torch.zeros(3, len(values), device=device)
    kernels.update(master, zeros[0], list(zeros[1:]), ADAMW._replace(lr=0.0).step(1))
    assert torch.equal(master.value().cpu(), values)
    assert torch.equal(master.weight.cpu(), encode(values, weight_dtype)[0])


@pytest.mark.parametrize("weight_dtype", DTYPES[1:], ids=str)
def test_a_weight_written_beside_a_stale_rest_is_kept(backend, weight_dtype):
    kernels, device = backend
    stale, written = torch.randn(2, 4099, generator=torch.Generator().manual_seed(0))
    written[::3] = 0
    master, zeros = master_of(stale.to(device), weight_dtype), torch.zeros(3, len(stale), device=device)
    master.weight.copy_(written)
    assert torch.equal(encode(master.value().cpu(), weight_dtype)[0], written.to(weight_dtype))
    kernels.update(master, zeros[0], list(zeros[1:]), ADAMW._replace(lr=0.0).step(1))
    assert torch.equal(master.weight.cpu(), written.to(weight_dtype))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
def test_a_master_is_copied_to_its_16_bit_form_and_back_bit_for_bit(device, weight_dtype):
    kernels = Kernels([torch.device(device)], threads=1)
    bits = torch.randint(-(2**31), 2**31, (100_003,), generator=torch.Generator().manual_seed(0))
    values = bits.int().view(torch.float32)
    stored, back = master_of(torch.ones_like(values, device=device), weight_dtype), torch.empty_like(values).to(device)
    kernels.copy_master(stored, Master(values.to(device)))
    kernels.copy_master(Master(back), stored)
    for got, wanted in ((stored.weight, master_of(values, weight_dtype).weight), (back, values)):
        torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("numel", SIZES)
def test_sums_in_bf16_round_as_torch_does(backend, numel):
    kernels, device = backend
    first, second = torch.randn(2, numel, generator=torch.Generator().manual_seed(numel)).bfloat16()
    total = torch.full_like(first, math.nan, device=device)
    kernels.accumulate(total, first.to(device), 1.0, True)
    norm = kernels.accumulate(total, second.to(device), 1.0, False)
    assert torch.equal(total.cpu(), first + second)
    assert float(norm) == pytest.approx(float((first + second).double().norm()), rel=5e-6)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accumulate_follows_float64(backend, dtype, overwrite):
    kernels, device = backend
    for numel in SIZES:
        total, value = torch.randn(2, numel, generator=torch.Generator().manual_seed(numel))
        value = (value * torch.logspace(-7, 2, numel)).to(dtype)  # Reaches fp16's subnormals.
        wanted = value.double() / 3 + (0 if overwrite else total.double())
        total = (total.fill_(math.nan) if overwrite else total).to(device)
        norm = kernels.accumulate(total, value.to(device), 1 / 3, overwrite)
        torch.testing.assert_close(total.cpu().double(), wanted, rtol=3e-7, atol=0 if overwrite else 1e-6)
        assert float(norm) == pytest.approx(float(wanted.norm()), rel=5e-6)


@pytest.mark.parametrize("instruction_set", native.instruction_sets())
@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
def test_an_update_in_two_passes_gives_the_same_bits(instruction_set, weight_dtype):
    kernels, step = native.NativeKernels(2, instruction_set), ADAMW.step(3)
    start, grad, *moments = torch.rand(4, 70_001, generator=torch.Generator().manual_seed(0))

    def fresh():
        return master_of(start, weight_dtype), [moment.clone() for moment in moments]

    def same(first, second):
        return all(map(torch.equal, (first[0].value(), *first[1]), (second[0].value(), *second[1])))

    wanted, split = fresh(), fresh()
    kernels.update(wanted[0], grad, wanted[1], step)
    kernels.update(split[0], grad, split[1], step, stores_state=False)
    assert same(split, (wanted[0], moments))
    kernels.update_state(grad, split[1], step)
    assert same(split, wanted)


def test_without_compiled_kernels_torch_is_used_with_a_warning(monkeypatch):
    def missing(name):
        raise ImportError(f"No module named {name}")

    monkeypatch.setattr(native, "import_module", missing)
    with pytest.warns(UserWarning, match="slower torch operators.*C\\+\\+ compiler"):
        kernels = Kernels([torch.device("cpu")], threads=1)
    assert kernels.on(torch.device("cpu"), torch.float32) is reference
