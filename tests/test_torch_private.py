"""The private torch APIs still do what we use them for. Other tests cover those that need ranks or a graph."""

import weakref

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_zero3 import torch_private
from lightning_zero3.storage.memory_probe import MemoryProbe
from lightning_zero3.torch_private import compiler, saved_tensors
from tests.support.ranks import needs_gpu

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


def test_step_hooks_can_go_innermost():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    before = optimizer.register_step_pre_hook(lambda *_: calls.append("our first"))
    optimizer.register_step_pre_hook(lambda *_: calls.append("their first"))
    optimizer.register_step_post_hook(lambda *_: calls.append("their last"))
    after = optimizer.register_step_post_hook(lambda *_: calls.append("our last"))
    torch_private.run_step_hooks_innermost(optimizer, before, after)
    optimizer.step()
    assert calls == ["their first", "our first", "our last", "their last"]


def test_hooks_before_a_step_are_found():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    for register in (optimizer.register_step_pre_hook, register_optimizer_step_pre_hook):
        with register(print):
            assert torch_private.has_step_pre_hooks(optimizer)
        assert not torch_private.has_step_pre_hooks(optimizer)


def test_parameters_are_found_with_their_layers():
    shared, model = nn.Linear(2, 2, bias=False), nn.Sequential(nn.LayerNorm(2), torch.jit.script(nn.Linear(2, 2)))
    model.extend([shared, nn.Sequential(shared, model)]).add_module("absent", None)
    wanted = {(layer, id(parameter)) for layer in model.modules() for parameter in layer.parameters(recurse=False)}
    found = torch_private.parameters_with_layers(model)
    assert len(found) == 5 and {(layer, id(parameter)) for layer, parameter in found} == wanted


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


def test_views_and_graphs_count_as_references():
    parameter = nn.Parameter(torch.ones(2))
    assert torch_private.other_references(parameter) == 0
    loss = parameter.sum()
    assert torch_private.other_references(parameter) == 1
    with torch.no_grad():
        view = parameter[0]
    assert torch_private.other_references(parameter) == 2
    del loss, view
    assert torch_private.other_references(parameter) == 0


def test_data_and_version_can_be_set_past_an_override():
    class Guarded(torch.Tensor):
        data = property(lambda _: None)

    tensor = torch.ones(2).as_subclass(Guarded)
    torch_private.set_data(tensor, torch.zeros(3))
    torch_private.copy_version(tensor, torch.ones(1).add_(1).add_(1))
    assert (tensor.tolist(), compiler.version(tensor)) == ([0, 0, 0], 2)


def test_being_wrapped_in_a_parameter_is_seen():
    answers = []

    class Asks(torch.Tensor):
        def detach(self):
            answers.append(torch_private.is_wrapping_in_parameter())
            return super().detach()

    nn.Parameter(torch.ones(1).as_subclass(Asks).detach())
    assert answers == [False, True]


def test_norms_are_taken_in_the_dtype_asked_for():
    tensors = [torch.full((1001,), 3.0, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.bfloat16)]
    assert torch.stack(torch_private.norms(tensors, torch.float32)).tolist() == pytest.approx([3 * 1001**0.5, 0])


@needs_gpu
def test_the_allocators_settings_can_be_changed_and_put_back():
    def is_expandable():
        torch.cuda.empty_cache()
        tensor = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
        segments = torch.cuda.memory_snapshot()
        return next(s["is_expandable"] for s in segments if 0 <= tensor.data_ptr() - s["address"] < s["total_size"])

    probe, before = MemoryProbe(torch.device("cuda", 0), 1), torch_private.allocator_settings()
    probe.avoid_gaps()
    assert is_expandable()
    probe.close()
    assert not is_expandable() and torch_private.allocator_settings() == before


class Wrapper(torch.Tensor):
    """Enough of a subclass for the compiler to take it for one that it can trace."""

    __torch_function__ = torch_private.no_torch_function
    __tensor_flatten__ = __tensor_unflatten__ = None

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is aten.detach.default:
            return wrapper()
        return False if operator is aten.is_same_size.default else NotImplemented


def wrapper(offset=0):
    return torch_private.make_wrapper(Wrapper, (2,), (1,), offset, torch.float32, torch.device("cpu"))


def test_one_wrapper_can_have_its_own_dispatch():
    special, other = wrapper(), wrapper()
    compiler.set_own_dispatch(special, lambda *_: True)
    assert aten.is_same_size(special, special) and not aten.is_same_size(other, other)


def test_wrappers_can_share_a_storage():
    base, view = wrapper(), wrapper(offset=3)
    compiler.share_storage(view, base)
    assert view.untyped_storage() is base.untyped_storage() and view.storage_offset() == 3


def test_a_class_can_be_exempt_from_swapping():
    module = nn.ParameterList([nn.Parameter(wrapper())])
    reference = weakref.ref(module[0])  # `swap_tensors` would refuse it.
    with pytest.raises(RuntimeError, match="swap"):
        module.float()
    compiler.exempt_from_swapping(Wrapper)
    assert module.float()[0] is reference()


def test_versions():
    with torch.inference_mode():
        uncounted = torch.ones(1).add_(1)
    assert [compiler.version(tensor) for tensor in (torch.ones(1).add_(1), uncounted)] == [1, 0]


def test_the_compilers_stages_are_told_apart():
    stages = []

    @torch.compiler.allow_in_graph
    def probe(tensor):
        with compiler.outside_tracing():
            stages.append((compiler.in_compiler(), compiler.is_functional(tensor), type(torch.ones(1))))
        return tensor + 1

    torch.compile(lambda tensor: probe(tensor), backend="aot_eager")(torch.ones(1))
    assert set(stages) == {(True, False, torch.Tensor), (True, True, torch.Tensor)} and not compiler.in_compiler()


def test_what_a_marked_class_calls_is_not_compiled():
    def helper(tensor):
        return tensor + torch.compiler.is_dynamo_compiling()

    def results(mark):
        class Caller:
            def run(self, tensor):
                torch._dynamo.graph_break()
                return helper(tensor)

        mark(Caller)
        return torch.compile(lambda tensor: Caller().run(tensor), backend="eager")(torch.zeros(1)).item()

    assert results(lambda cls: cls) == 1
    torch.compiler.reset()
    assert results(compiler.never_compiled) == 0


def test_a_hidden_package_is_not_traced():
    compiler.hide_from_dynamo("lightning_zero3")
    with pytest.raises(torch._dynamo.exc.Unsupported, match="skipped"):
        torch.compile(lambda tensor: compiler.version(tensor), backend="eager", fullgraph=True)(torch.ones(1))


def test_a_parameter_that_changed_in_place_is_checked_again():
    module, graphs = nn.Linear(2, 2), []
    compiled = torch.compile(lambda: module.bias + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled()
    torch_private.swap_contents(module.bias, nn.Parameter(torch.ones(2, dtype=torch.float64)))
    compiler.recheck_parameters(module)
    assert (compiled().dtype, len(graphs), list(module.state_dict())) == (torch.float64, 2, ["weight", "bias"])


def test_a_dispatch_mode_can_leave_from_under_another():
    calls = []

    class Notes(torch_private.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append(self)
            return operator(*args, **kwargs or {})

    ours, theirs = Notes(), Notes()
    torch_private.add_dispatch_mode(ours)
    with theirs:
        with torch_private.without_dispatch_mode(ours):
            torch.ones(1)
        torch.ones(1)
    assert torch_private.remove_dispatch_mode(ours) and not torch_private.remove_dispatch_mode(ours)
    torch.ones(1)
    assert calls == [theirs, theirs, ours]


def test_a_profiler_may_start_inside_a_range():
    with torch_private.profiler_range("before"):
        (profiler := torch.profiler.profile()).start()
    with torch_private.profiler_range("during"):
        pass
    with torch_private.profiler_range("after"):
        profiler.stop()
    assert {"before", "during"} & {event.name for event in profiler.events()} == {"during"}


def test_muons_helpers_make_its_step():
    parameter, gradient = nn.Parameter(torch.zeros(6, 3)), torch.randn(6, 3)
    parameter.grad, optimizer = gradient.clone(), torch.optim.Muon([parameter], 0.1, momentum=0)
    optimizer.step()
    group = optimizer.param_groups[0]
    direction = torch_private.orthogonalise(gradient, group["ns_coefficients"], group["ns_steps"], group["eps"])
    torch.testing.assert_close(parameter.data, -torch_private.muon_rate(0.1, None, gradient.shape) * direction.float())


def test_saved_tensor_hooks_go_beneath_others_and_step_aside_for_torch_func():
    packed, inputs = [], torch.ones(2, requires_grad=True)

    def pack(tensor):
        packed.append(saved_tensors.inputs_of_saving_function() is not None)
        return tensor.detach()

    with saved_tensors.hooking_outermost(pack, torch.clone):
        assert not saved_tensors.are_free()
        torch.func.grad(torch.sin)(torch.ones(()))
        with torch.autograd.graph.save_on_cpu():
            inputs.sin()
        inputs.sin()
    assert packed == [False] and saved_tensors.are_free()


def test_a_newer_torch_gets_one_notice(recwarn):
    for version in ("2.11.0+cu130", "3.0.0a0", "3.0.0a0"):
        torch_private.warn_if_untested(version)
    assert ["this is 3.0.0a0" in str(each.message) for each in recwarn] == [True]
