"""Whatever a model does with its weights, the numbers are DDP's."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, parametrizations, parametrize, prune, vector_to_parameters
from torch.utils.checkpoint import checkpoint

from lightning_zero3 import Zero3Strategy, gathered
from tests.support.oracle import (
    CROWDED,
    ON_DEVICE,
    STARVED,
    WIDTH,
    Program,
    assert_matches_ddp,
    block,
    indices,
    observe,
    see,
)
from tests.support.ranks import needs_gpu

MODELS = []


def model(cls):
    MODELS.append(cls)
    return cls


@model
class TiedAndUsedOutside(Program):
    def extend(self):
        self.table, self.head = nn.Embedding(9, WIDTH), nn.Linear(WIDTH, 9)
        self.head.weight = self.table.weight

    def forward(self, inputs):
        mixed = self.head(self.table(indices(inputs[:, 0], 9))).softmax(1) @ self.table.weight
        return self.net(inputs + mixed) + self.net[0].weight[:WIDTH].T.sum(0) / 10


@model
class UnfrozenLater(Program):
    def on_train_batch_start(self, *_):
        self.net[2].requires_grad_(self.global_step % 4 > 1)


@model
class EditedInPlace(Program):
    def on_train_batch_end(self, *_):
        with torch.no_grad():
            self.net[0].weight[::2].mul_(0.9)
            self.net[0].weight.data.view(-1)[3] = 0.5
            self.net[2].weight.data = F.normalize(self.net[2].weight.data, dim=1)
            self.net[2].bias.data.view(torch.int32).bitwise_and_(0x7FFFFFFF)
            torch._foreach_mul_([self.net[0].bias, self.net[2].bias], 0.99)
            dist.all_reduce(self.net[0].bias.data)
            self.net[0].bias.div_(self.trainer.world_size)
            dist.broadcast(self.net[2].weight.data, 0)


@model
class SwappedForValidation(Program):
    def on_validation_start(self):
        self.kept = [parameter.data for parameter in self.parameters()]
        vector_to_parameters(parameters_to_vector(self.parameters()) * 0.5, self.parameters())

    def on_validation_end(self):
        for parameter, kept in zip(self.parameters(), self.kept, strict=True):
            parameter.data = kept


@model
class MovedAway(Program):
    def on_after_backward(self):
        if self.global_step == 3 and self.trainer.world_size == 1:  # DDP loses its hooks to this.
            self.net.cpu().double().to(self.device, torch.float32)


@model
class Snapshots(Program):
    """A copy keeps its values, and an alias follows the training."""

    def on_train_start(self):
        self.copies = [copy.deepcopy(self.net), copy.deepcopy(self.net.state_dict()), self.net[0].bias.data.double()]
        self.alias = self.net.state_dict()["0.weight"]

    def on_train_epoch_end(self):
        see("module copy", self.copies[0](torch.ones(WIDTH, device=self.device)))
        see("state copy", self.copies[1]["2.weight"])
        see("cast", self.copies[2])
        see("alias", self.alias)


@model
class AttentionAndRecurrence(Program):
    def extend(self):
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True), 2)
        self.gru, self.lstm = nn.GRU(WIDTH, WIDTH, batch_first=True), nn.LSTM(WIDTH, 3, bidirectional=True)

    def forward(self, inputs):
        self.gru.flatten_parameters()
        sequence = self.encoder(torch.stack([inputs, inputs.roll(1, 1), -inputs], 1))
        return self.net(self.lstm(self.gru(sequence)[0])[0].mean(1))


@model
class ChannelsLastAndBatchNorm(Program):
    def extend(self):
        self.image = nn.Sequential(nn.Conv2d(2, 4, 2, padding=1), nn.Tanh(), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 2))
        self.image.to(memory_format=torch.channels_last)

    def forward(self, inputs):
        see("strides", self.image[0].weight.stride())
        return self.net(self.image(inputs.view(-1, 2, 3, 1)).flatten(1))


@model
class Reparametrized(Program):
    def extend(self):
        parametrizations.spectral_norm(self.net[0])
        self.last = parametrizations.orthogonal(nn.Linear(WIDTH, WIDTH))
        self.hooked = nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, inputs):
        return self.hooked(self.last(self.net(inputs)))

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            prune.l1_unstructured(self.net[2], "weight", 0.3)
        if self.current_epoch == 0 and self.trainer.world_size == 1:  # DDP stops averaging the gradient after this.
            parametrize.register_parametrization(self.net[2], "bias", nn.Softsign())


@model
class Checkpointed(Program):
    def extend(self):
        self.second = block()

    def forward(self, inputs):
        hidden = checkpoint(self.second, self.net(inputs), use_reentrant=False)
        return checkpoint(self.second, hidden, use_reentrant=False)


@model
class DoubleBackward(Program):
    def training_step(self, inputs, index):
        loss = self.error(inputs)
        slopes = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
        return loss + 0.1 * sum(slope.square().sum() for slope in slopes)


@model
class MixedDtypes(Program):
    def extend(self):
        self.precise, self.phase = block().double(), nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)

    def forward(self, inputs):
        return self.precise(self.net(inputs[:, self.order]).double()).float() * (self.phase * self.phase.conj()).real


@model
class Tagged(Program):
    class Gain(nn.Parameter):
        def doubled(self):
            return 2 * self

    def extend(self):
        self.gain = self.Gain(torch.ones(WIDTH))
        self.gain.no_decay = True
        self.gain.register_hook(lambda gradient: gradient * 3)

    def forward(self, inputs):
        see("tags", (isinstance(self.gain, self.Gain), isinstance(self.gain, nn.Parameter), self.gain.no_decay))
        return self.net(inputs) * self.gain.doubled()

    def on_fit_end(self):
        see("afterwards", (type(self.gain).__name__, vars(self.gain)))


@model
class ForeignCode(Program):
    """numpy stands in for a C++ extension: it reads and writes through a pointer."""

    def forward(self, inputs):
        with gathered(self.net[0]):
            see("real", type(self.net[0].weight) in (torch.Tensor, nn.Parameter))
            return self.net(inputs)

    def on_train_batch_end(self, *_):
        with torch.no_grad(), gathered(self.net[2].bias) as (bias,):
            if bias.is_cpu:
                bias.detach().numpy()[0] = 0.25
            else:
                bias[0] = 0.25


@model
class ExpertsByRank(Program):
    def extend(self):
        self.experts = nn.ModuleList(block() for _ in range(4))

    def forward(self, inputs):
        for turn in range(1 + (self.global_rank + self.global_step) % 3):
            inputs = inputs + self.experts[(3 * self.global_rank + self.global_step + turn) % 4](inputs)
        return self.net(inputs)


@model
class IgnoredByDdp(Program):
    _ddp_params_and_buffers_to_ignore = ("net.2.bias", "net.0")  # A layer's name means nothing to DDP.


@model
class RankZeroLooks(Program):
    def on_before_optimizer_step(self, optimizer):
        if self.trainer.is_global_zero and self.global_step == 3:
            weight = self.net[0].weight
            for name, value in (
                ("weight", weight),
                ("grad", weight.grad),
                ("state", optimizer.state[weight]["exp_avg"]),
            ):
                see(name, value)
        dist.barrier()  # The others wait where we have no say.


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("program", MODELS)
def test_model(ranks, program, size):
    resident = [ON_DEVICE] if size == 1 else []
    assert_matches_ddp(ranks(size), program.main, CROWDED, STARVED, *resident, delays=size == 1)


@pytest.mark.parametrize("program", [ExpertsByRank, RankZeroLooks, EditedInPlace])
def test_all_gather_serves_ranks_that_differ(ranks, program):
    assert_matches_ddp(ranks(3), program.main, CROWDED | {"fetch": "all_gather"}, ON_DEVICE)


@pytest.mark.parametrize("program", [ExpertsByRank, RankZeroLooks, EditedInPlace])
def test_two_nodes(ranks, program):
    assert_matches_ddp(ranks(4, nodes=2), program.main, CROWDED, delays=True)


class Reentrant(Program):
    """Each checkpoint runs a backward of its own, so the shared block's gradients arrive twice."""

    def extend(self):
        self.second = block()

    def forward(self, inputs):
        sharded = isinstance(self.trainer.strategy, Zero3Strategy)  # DDP cannot take a gradient twice.
        run = functools.partial(checkpoint, self.second, use_reentrant=True) if sharded else self.second
        return run(run(self.net(inputs)))


@pytest.mark.parametrize("size", [1, 2])
def test_a_gradient_may_arrive_twice(ranks, size):
    assert_matches_ddp(ranks(size), Reentrant.main, CROWDED, STARVED, delays=True, gradient_clip_val=0.3)


class Sparse(Program):
    optimizer = functools.partial(torch.optim.SGD, lr=0.1)

    def extend(self):
        self.table = nn.Embedding(40, WIDTH, sparse=True)

    def forward(self, inputs):
        return self.net(self.table(indices(inputs, 40)).mean(1) + inputs)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class SparseAdam(Sparse):
    def extend(self):
        super().extend()
        self.net.requires_grad_(False)

    def configure_optimizers(self):
        return torch.optim.SparseAdam(self.table.parameters(), 0.05, eps=1e-3)


@pytest.mark.parametrize("program", [Sparse, SparseAdam])
def test_sparse_gradients(ranks, program):
    assert_matches_ddp(ranks(2), program.main, CROWDED, find_unused=False, accumulate_grad_batches=2)


class Grows(Program):
    """DDP would not average the gradients of the newcomers, so this runs on one rank."""

    def forward(self, inputs):
        return getattr(self, "late", nn.Identity())(self.net(inputs))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            optimizer = self.trainer.optimizers[0]
            self.late, self.net[2] = block().to(self.device), nn.Linear(13, WIDTH).to(self.device)
            optimizer.add_param_group({"params": [*self.late.parameters(), *self.net[2].parameters()], "lr": 0.01})


def test_parameters_added_and_replaced_in_training(ranks):
    assert_matches_ddp(ranks(1), Grows.main, CROWDED, STARVED, ON_DEVICE)


def _weights_after_growing():
    return [value for name, value in observe(Grows.main, CROWDED) if name.startswith("final late")]


def test_added_parameters_stay_equal_on_all_ranks(ranks):
    first, second = ranks(2).run(_weights_after_growing)
    assert first and all(torch.equal(*pair) for pair in zip(first, second, strict=True))


@needs_gpu
def test_sync_batchnorm(ranks):
    assert_matches_ddp(ranks(2), ChannelsLastAndBatchNorm.main, CROWDED, sync_batchnorm=True)


class TritonGain(Program):
    def extend(self):
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, inputs):
        from tests.support.triton_gain import Gain

        return Gain.apply(self.net(inputs), self.gain)


@needs_gpu
def test_a_triton_kernel_takes_a_weights_pointer(ranks):
    assert_matches_ddp(ranks(1), TritonGain.main, CROWDED, STARVED, delays=True)
