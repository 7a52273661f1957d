"""The private torch APIs still do what we use them for. The rest of the suite covers those that need ranks."""

import weakref

import torch
from torch import nn

from lightning_zero3 import torch_private

aten = torch.ops.aten


def test_swapping_keeps_identity_attributes_and_hooks():
    parameter, calls = nn.Parameter(torch.ones(2)), []
    parameter.note, reference, view = "mine", weakref.ref(parameter), parameter[0]
    parameter.register_hook(lambda _: calls.append("hook"))
    parameter.register_post_accumulate_grad_hook(lambda _: calls.append("second"))
    handle = parameter.register_post_accumulate_grad_hook(lambda _: calls.append("third"))
    parameter.register_post_accumulate_grad_hook(lambda _: calls.append(torch_private.in_backward()))
    torch_private.run_hook_last(parameter, handle)
    torch_private.swap_contents(parameter, torch.zeros(3))
    parameter.sum().backward()
    assert (reference() is parameter, parameter.note, parameter.tolist(), view.item()) == (True, "mine", [0, 0, 0], 1)
    assert calls == ["hook", "second", True, "third"] and not torch_private.in_backward()


def test_a_step_hook_can_go_first():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_post_hook(lambda *_: calls.append("theirs"))
    torch_private.run_step_hook_first(optimizer, optimizer.register_step_post_hook(lambda *_: calls.append("ours")))
    optimizer.step()
    assert calls == ["ours", "theirs"]


def test_schemas():
    assert torch_private.argument_names(aten.add.out) == ["self", "other", "alpha", "out"]
    assert torch_private.written_names(aten.add.out) == ["out"]
    assert [torch_private.is_composite(op.default) for op in (aten.linear, aten.mm, aten.silu_backward)] == [1, 0, 0]
    assert torch_private.decompose(aten.flatten.using_ints, (torch.ones(2, 3),), {}).shape == (6,)


def test_sharing_of_memory_is_seen():
    tensor = torch.ones(3)
    parameter = nn.Parameter(tensor)
    assert not torch_private.has_memory_to_itself(parameter)
    del tensor
    assert torch_private.has_memory_to_itself(parameter)
