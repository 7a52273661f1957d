"""`torch.compile` gives DDP's numbers from whole graphs, and the weights are still released."""

import copy
import weakref
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from lightning_zero3.model.sharded_model import ShardedModel
from lightning_zero3.tensor.sharded import ShardedTensor, become, on_host
from lightning_zero3.tensor.source import Private
from tests.support.cards import Card, planning_on
from tests.support.hugging_face import Transformer
from tests.support.oracle import CROWDED, DDP, ON_DEVICE, STARVED, WIDTH, Program, assert_same, indices, observe, see
from tests.support.ranks import DEVICE, needs_gpu

AOT = {"backend": "aot_eager", "fullgraph": True}
INDUCTOR = {"fullgraph": True}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 13), nn.Linear(13, WIDTH)

    def forward(self, inputs):
        return inputs + self.down(F.gelu(self.up(self.norm(inputs))))


class Compilable:
    """`compiling` holds the arguments of `torch.compile`. It is None for the reference."""

    compiling = None
    graphs = 2  # One trains and one validates, whatever the number of blocks and steps.

    def compile_each(self, modules):
        for module in modules if self.compiling else ():
            module.compile(**self.compiling)

    @classmethod
    def script(cls, compiling, trainer):
        torch.compiler.reset()
        counters.clear()
        with patch.object(cls, "compiling", compiling):
            cls.main(trainer)
        assert not compiling or cls.graphs in (None, counters["stats"]["unique_graphs"]), counters["stats"]


def assert_compiled_matches_ddp(pool, program, compiling, *all_options, tolerance=1e-5, **settings):
    wanted = pool.run(observe, partial(program.script, None), DDP, **settings)
    for options in all_options:
        assert_same(wanted, pool.run(observe, partial(program.script, compiling), options, True, **settings), tolerance)


class Blocks(Compilable, Program):
    def extend(self):
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(), Block(), Block())
        self.compile_each(self.net[1:])


class BuiltLate(Blocks):
    def extend(self):
        pass

    def configure_model(self):
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(), Block(), Block())
        for index in range(1, 4) if self.compiling else ():
            self.net[index] = torch.compile(self.net[index], **self.compiling)

    def state_dict(self, *args, **kwargs):
        return {name.replace("_orig_mod.", ""): value for name, value in super().state_dict(*args, **kwargs).items()}


class CheckpointedOutside(Blocks):
    def forward(self, inputs):
        inputs = self.net[0](inputs)
        for block in self.net[1:]:
            inputs = checkpoint(block, inputs, use_reentrant=False)
        return inputs


class WholeModule(Compilable, Program):
    """With tied, shared and frozen weights, and checkpointing inside the graph."""

    def extend(self):
        self.net, self.frozen = Block(), Block().requires_grad_(False)
        self.table, self.head = nn.Embedding(9, WIDTH), nn.Linear(WIDTH, 9)
        self.head.weight = self.table.weight

    def forward(self, inputs):
        hidden = inputs + self.head(self.table(indices(inputs[:, 0], 9))).softmax(1) @ self.table.weight
        return self.net(self.frozen(checkpoint(self.net, hidden, use_reentrant=False)))

    def validation_step(self, inputs):
        return self.error(inputs)

    def on_validation_batch_end(self, loss, *_):
        see("validation", loss)

    @classmethod
    def main(cls, trainer):
        trainer().fit(torch.compile(cls(), **cls.compiling) if cls.compiling else cls())


class Edited(Blocks):
    """What changes a parameter between two calls reaches the graph, and compiles nothing anew."""

    def on_train_start(self):
        self.net[1].up.weight.note, self.view = "mine", self.net[1].up.weight.detach()[0]

    def on_train_batch_end(self, *_):
        self.to(self.device, torch.float32)
        self.net[2].up.weight.data = self.net[2].up.weight.data * 0.9
        self.net[3].down.bias.data.add_(0.01)
        see("kept", (self.net[1].up.weight.note, isinstance(self.net[1].up.weight, nn.Parameter)))
        see("view", self.view)

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), 0.002, eps=1e-2)


def _under_the_planner(main):
    with planning_on(Card(20_000)):
        return observe(main, {"chunk_size": 512})


def test_the_planners_guard_neither_stops_nor_repeats_compiling(ranks):
    wanted = ranks(1).run(observe, partial(CheckpointedOutside.script, None), DDP)
    assert_same(wanted, ranks(1).run(_under_the_planner, partial(CheckpointedOutside.script, AOT)))


@pytest.mark.parametrize(("program", "size"), [(BuiltLate, 1), (WholeModule, 2)])
def test_compiled_model_matches_ddp(ranks, program, size):
    assert_compiled_matches_ddp(ranks(size), program, AOT, CROWDED, accumulate_grad_batches=2, gradient_clip_val=0.5)


@pytest.mark.parametrize("program", [CheckpointedOutside, Edited])
def test_compiled_blocks_match_ddp(ranks, program):
    assert_compiled_matches_ddp(ranks(1), program, AOT, STARVED)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bf16-mixed", 1e-2), ("bf16-true", 2e-2)]
)  # test_precision.py's.
def test_16_bits(ranks, precision, tolerance):
    assert_compiled_matches_ddp(ranks(1), Blocks, AOT, CROWDED, precision=precision, tolerance=tolerance, max_epochs=1)


def test_inductor_matches_ddp(ranks):
    """Resident weights are lent as they are, so a kernel that wrote to one would change the result."""
    assert_compiled_matches_ddp(ranks(1), Blocks, INDUCTOR, CROWDED, ON_DEVICE)


class CudaGraphs(Blocks):
    def on_train_batch_start(self, *_):
        torch.compiler.cudagraph_mark_step_begin()

    on_validation_batch_start = on_train_batch_start


@needs_gpu
def test_cuda_graphs_do_not_capture_a_fetch(ranks):
    assert_compiled_matches_ddp(ranks(1), CudaGraphs, INDUCTOR | {"mode": "reduce-overhead"}, CROWDED)


class TritonGain(Compilable, Program):
    def extend(self):
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, inputs):
        from tests.support.triton_gain import Gain

        def scale(rows):
            return Gain.apply(rows, self.gain)

        return (torch.compile(scale, **self.compiling) if self.compiling else scale)(self.net(inputs))


@needs_gpu
def test_a_triton_kernel_in_a_graph_takes_a_weight(ranks):
    assert_compiled_matches_ddp(ranks(1), TritonGain, INDUCTOR, CROWDED)


class ManualLoop(WholeModule):
    """Backward and the step run between the graphs of one compiled function."""

    graphs = None

    def extend(self):
        self.automatic_optimization = False

    forward, configure_optimizers = Program.forward, Edited.configure_optimizers

    def training_step(self, inputs, index):
        self.manual_backward(loss := self.error(inputs))
        self.clip_gradients(self.optimizers(), 0.5, "norm")
        self.optimizers().step()
        self.optimizers().zero_grad()
        return loss.detach()


def test_manual_optimization_in_a_compiled_step(ranks):
    assert_compiled_matches_ddp(ranks(1), ManualLoop, {"backend": "aot_eager"}, CROWDED)


class Afterwards(Blocks):
    graphs, has_room = None, True

    @classmethod
    def main(cls, trainer):
        model, ones = cls(), torch.ones(12, WIDTH)
        with patch.object(ShardedModel, "_has_room_for", lambda *_: cls.has_room):
            trainer(max_epochs=1, limit_val_batches=0).fit(model)
            with torch.inference_mode():
                see("afterwards", model.eval()(ones))
            trainer().validate(model, verbose=False)  # Sharded again, in a mode that has a graph already.


class StaysSharded(Afterwards):
    has_room = False


@pytest.mark.parametrize("program", [Afterwards, StaysSharded])
def test_after_teardown(ranks, program):
    assert_compiled_matches_ddp(ranks(1), program, AOT, CROWDED)


class Llama(Compilable, Transformer):
    graphs = None

    def configure_model(self):
        super().configure_model()
        self.net.config.use_cache = False  # With it, each layer's index would be part of its graph.
        self.compile_each(self.net.model.layers)

    def on_validation_end(self):
        pass

    @classmethod
    def main(cls, trainer):
        trainer(max_epochs=1, limit_val_batches=0).fit(cls("LlamaForCausalLM"))
        assert counters["stats"]["unique_graphs"] == bool(cls.compiling)


def test_llama(ranks):
    assert_compiled_matches_ddp(ranks(2), Llama, AOT, {"chunk_size": 4096, "device_memory": 16_384})


# The rest needs no Trainer: each parameter is a sharded tensor of its own, beside a plain twin.


@pytest.fixture
def twins():
    def make(module):
        plain = copy.deepcopy(module.to(DEVICE))
        for name, parameter in module.named_parameters():
            become(parameter, on_host(parameter.detach().to("cpu", copy=True), DEVICE, name))
        return module, plain

    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    return make


def assert_same_step(function, compiled, sharded, plain, rows=3):
    inputs = torch.randn(rows, WIDTH, device=DEVICE, requires_grad=True)
    results = compiled(sharded, inputs), function(plain, inputs)
    torch.testing.assert_close(results[0].clone(), results[1])
    for result in results:
        result.float().square().sum().backward()
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close((ours.detach().clone(), ours.grad), (theirs.detach(), theirs.grad))


@contextmanager
def watching_reads():
    """Yields, for each read, its dtype and how many earlier ones were still held. A read gives memory of its own."""
    reads, given, read = [], [], Private.read

    def watched(backing, dtype, device):
        values = read(backing, dtype, device).clone()
        reads.append((dtype, sum(storage() is not None for storage in given)))
        given.append(weakref.ref(values.untyped_storage()))
        return values

    with patch.object(Private, "read", watched):
        yield reads


class Square(nn.Module):
    """Activations are as large as weights, so that Inductor would gladly reuse the memory of one for the other."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(4))

    def forward(self, inputs):
        for layer in [*self.layers, *self.layers]:
            inputs = layer(inputs).relu()
        return inputs


def hoist(nodes):
    """What Inductor does between CUDA graphs: whatever waits for nothing goes first."""
    return sorted(nodes, key=lambda node: bool(node.unmet_dependencies))


@inductor_config.patch(_post_fusion_custom_pass=hoist, reorder_for_peak_memory=False)
def test_inductor_fetches_by_each_use_and_leaves_the_values_alone(twins):
    sharded, plain = twins(Square())
    compiled, inputs = torch.compile(sharded, **INDUCTOR), torch.randn(16, 16, device=DEVICE, requires_grad=True)
    with watching_reads() as reads:
        compiled(inputs).sum().backward()
    assert reads == [(torch.float32, 0)] * 16
    lent = {parameter.zero3_source.backing: parameter.detach().clone().flatten() for parameter in sharded.parameters()}
    with patch.object(Private, "read", lambda backing, *_: lent[backing]):
        gradients = [torch.autograd.grad(model(inputs).sum(), inputs) for model in (compiled, plain)]
    torch.testing.assert_close(*gradients)
    assert all(map(torch.equal, lent.values(), (parameter.flatten() for parameter in plain.parameters())))


def computed_weights(block, inputs):
    hidden = inputs * (1 + block.norm.weight) @ torch.cat([block.up.weight, block.down.weight.T]).T
    return block(hidden[:, :WIDTH].tanh().float())


@pytest.mark.parametrize("autocast", [False, True])
def test_backward_keeps_no_weight(twins, autocast):
    (sharded, _), saved, rows = twins(Block()), [], 50  # With so many rows, saving a weight would be cheapest.
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor),
        torch.autocast(DEVICE.type, torch.bfloat16, autocast),
    ):
        torch.compile(computed_weights, **AOT)(sharded, torch.randn(rows, WIDTH, device=DEVICE, requires_grad=True))
    assert saved and all(rows in tensor.shape or tensor.dtype == torch.int64 for tensor in saved)


def test_autocast_reads_16_bits(twins):
    sharded, _ = twins(nn.Linear(WIDTH, WIDTH))
    with watching_reads() as reads:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            result = torch.compile(sharded, **AOT)(torch.randn(3, WIDTH, device=DEVICE, requires_grad=True))
        result.sum().backward()
    assert [dtype for dtype, _ in reads] == [torch.bfloat16] * 3


def in_place(layer, inputs):
    inputs = inputs + layer.bias
    with torch.no_grad():
        layer.weight.mul_(0.9)
    return layer(inputs)


def through_a_view(layer, inputs):
    layer.weight.data[1].add_(1)
    return layer(inputs)


def through_another_dtype(layer, inputs):
    layer.bias.data.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return layer(inputs)


def assigned(layer, inputs):
    layer.weight.data = layer.weight.data * 0.5
    return layer(inputs)


def renormed(layer, inputs):
    return F.embedding(indices(inputs, WIDTH), layer.weight, max_norm=0.1)


@pytest.mark.parametrize("function", [in_place, through_a_view, through_another_dtype, assigned, renormed])
def test_a_write_ends_the_graph(twins, function):
    sharded, plain = twins(nn.Linear(WIDTH, WIDTH))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="cannot be part of a compiled graph"):
        torch.compile(function, **AOT)(sharded, torch.ones(3, WIDTH, device=DEVICE))
    torch.compiler.reset()
    for _ in range(2):
        assert_same_step(function, torch.compile(function, backend="aot_eager"), sharded, plain)


def sliced(layer, inputs):
    return layer.weight[len(inputs) - 2 : 2 * len(inputs) - 2] * inputs


def test_a_slice_may_vary_within_one_graph(twins):
    sharded, plain = twins(nn.Linear(WIDTH, 20))
    for rows in (5, 6, 7):
        assert_same_step(sliced, torch.compile(sliced, dynamic=True, **AOT), sharded, plain, rows)
    assert counters["stats"]["unique_graphs"] == 1


def view_across_graphs(layer, inputs):
    view = layer.weight[len(inputs) :].T
    torch._dynamo.graph_break()
    return inputs @ view


def test_a_view_may_pass_from_graph_to_graph(twins):
    sharded, plain = twins(nn.Linear(WIDTH, 20))
    for rows in (3, 4, 5):
        assert_same_step(
            view_across_graphs, torch.compile(view_across_graphs, backend="aot_eager"), sharded, plain, rows
        )


def test_a_graph_does_not_assume_that_its_inputs_are_views_of_one_weight(twins):
    (first, _), (second, _) = twins(nn.Linear(WIDTH, WIDTH)), twins(nn.Linear(WIDTH, WIDTH))
    compiled = torch.compile(lambda left, right: left - right, **AOT)
    for other in (first, second):
        assert torch.equal(compiled(first.weight, other.weight.T), first.weight - other.weight.T)


def test_backward_refuses_a_weight_that_has_changed(twins):
    sharded, _ = twins(nn.Linear(WIDTH, WIDTH))
    result = torch.compile(sharded, **AOT)(torch.ones(3, WIDTH, device=DEVICE, requires_grad=True))
    with torch.no_grad():
        sharded.weight.mul_(2)
    with pytest.raises(RuntimeError, match="weight is needed for gradient computation, but has been modified"):
        result.sum().backward()


def test_a_handle_does_not_outlive_its_values(twins):
    sharded, _ = twins(nn.Linear(WIDTH, WIDTH))
    compiled, inputs = torch.compile(sharded, **AOT), torch.ones(3, WIDTH, device=DEVICE)
    compiled(inputs)
    become(sharded.weight, on_host(torch.zeros(WIDTH, WIDTH), DEVICE, "zeros"))
    assert torch.equal(compiled(inputs)[0], sharded.bias)
    source = weakref.ref(sharded.weight.zero3_source)
    sharded.weight = nn.Parameter(torch.ones(WIDTH, WIDTH, device=DEVICE))
    assert source() is None


def test_a_compiled_parameter_can_be_parametrized_and_converted(twins):
    sharded, plain = twins(Block())
    weight, call = sharded.up.weight, nn.Module.__call__
    assert_same_step(call, torch.compile(lambda block, inputs: block(inputs), **AOT), sharded, plain)
    for block in (sharded, plain):
        parametrize.register_parametrization(block.up, "weight", nn.Softsign())
        block.float()
    assert sharded.up.parametrizations.weight.original is weight and isinstance(weight, ShardedTensor)
    assert_same_step(call, torch.compile(lambda block, inputs: block(inputs), **AOT), sharded, plain)


def test_the_users_joint_pass_still_runs(twins):
    (sharded, plain), graphs = twins(Block()), []
    with functorch_config.patch(joint_custom_pass=lambda graph, _: graphs.append(graph) or graph):
        assert_same_step(computed_weights, torch.compile(computed_weights, **AOT), sharded, plain)
    assert len(graphs) == 1


def test_export_sees_weights_and_no_handles(twins):
    (sharded, plain), inputs = twins(nn.Linear(WIDTH, WIDTH)), torch.ones(3, WIDTH, device=DEVICE)
    program = torch.export.export(sharded, (inputs,)).run_decompositions()
    assert list(program.state_dict) == ["weight", "bias"]
    torch.testing.assert_close(program.module()(inputs), plain(inputs))
