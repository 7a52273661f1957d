"""`offload_activations="auto"` sends activations to the host only for a batch that would not fit, from the first on."""

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.cards import Card, planning_on
from tests.support.oracle import WIDTH, make_trainer
from tests.support.planning import ALL_BYTES, CHUNKS, LAYERS, Deep, run

ROW_BYTES = 8000  # Of the activation that each layer saves.
CAPACITY = 2_000_000  # So a row takes 16% of the card, and all the state 8%.

_batches = []


class LiveCard(Card):
    """Counts the memory that the storages from `activation` have now."""

    def __init__(self, capacity):
        self.storages = []
        super().__init__(capacity)

    taken = property(lambda self: sum(s.nbytes() for each in self.storages if (s := each())), lambda *_: None)


@torch.library.custom_op("zero3_tests::activation", mutates_args=())
def activation(like: torch.Tensor) -> torch.Tensor:
    if Card.present is not None:
        Card.present.take(len(like) * ROW_BYTES)
    result = like.new_ones(len(like), ROW_BYTES // 4) * like[:, :1].cos()
    if Card.present is not None:
        Card.present.storages.append(weakref.ref(result.untyped_storage()))
    return result


class Saving(Deep):
    rows = [10] * 6

    def forward(self, inputs):
        hidden = inputs.repeat(1, 3)[:, :16]
        for layer in self.net:
            hidden = hidden + self.through(layer, hidden, activation(hidden.detach()))
        return hidden[:, :WIDTH]

    def through(self, layer, hidden, large):
        return (layer(hidden) * large[:, :16]).tanh() / 4

    def training_step(self, inputs, index):
        loss = self.error(inputs)
        if (card := Card.present) is not None:
            hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
            on_host = [not storage.nbytes() for each in card.storages if (storage := each()) is not None]
            _batches.append((hooks is not None, on_host, card.failures, card.planner._working.cache.limit_bytes))
        return loss

    def on_train_batch_end(self, *_):
        super().on_train_batch_end()
        if Card.present is not None:
            assert Card.present.peak <= Card.present.capacity


class Checkpointing(Saving):
    def through(self, *args):
        return checkpoint(super().through, *args, use_reentrant=False)


class Fitting(Saving):
    rows = (1, 1, 2, 2, 4, 4)


class OnceLong(Saving):
    rows = (1, 1, 10, 1, 10, *[1] * 23)


def _take_batches():
    taken, _batches[:] = list(_batches), []
    return taken


def fit(pool, program):
    usages, *_ = run(pool, program, CAPACITY, card=LiveCard, limit_val_batches=0)
    return usages, *zip(*pool.run(_take_batches)[0], strict=True)


@pytest.mark.parametrize(("size", "program"), [(1, Saving), (1, Checkpointing), (2, Checkpointing)])
def test_a_batch_beyond_the_card_trains_with_its_earliest_layers_on_the_host(ranks, size, program):
    _, _, on_host, failures, cache_bytes = fit(ranks(size), program)
    least = (LAYERS * 10 * ROW_BYTES - CAPACITY) // (10 * ROW_BYTES)
    assert least <= sum(on_host[0]) and failures[-1] == 0
    for batch in on_host[1:]:  # A fifth of the card is headroom.
        assert batch == sorted(batch, reverse=True) and least <= sum(batch) <= least + 8
    assert cache_bytes[-1] > 0


def test_a_batch_that_fits_gets_no_hooks(ranks):
    usages, hooked, *_ = fit(ranks(1), Fitting)
    assert not any(hooked) and not any(usage["host"]["activations"] for usage in usages)


def test_only_the_long_batches_pay_and_the_hosts_memory_goes_back(ranks):
    usages, hooked, *_ = fit(ranks(1), OnceLong)
    assert [index for index, has_hooks in enumerate(hooked) if has_hooks] == [2, 4]
    assert usages[4]["host"]["activations"] > ALL_BYTES and not usages[-1]["host"]["activations"]


class NeedsMuchAtOnce(Saving):
    """The card is under three quarters full when one operator asks for half of it."""

    rows = [4] * 3

    def forward(self, inputs):
        return super().forward(inputs) + activation(inputs.repeat(32, 1)).mean()


def test_an_operator_that_runs_out_is_retried_after_activations_have_left(ranks):
    _, _, on_host, failures, _ = fit(ranks(1), NeedsMuchAtOnce)
    assert failures[0] == failures[-1] > 0 and all(map(any, on_host))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * activation(gradient.new_zeros(190, 1))[0, 0]


class BackwardNeedsTheCard(Saving):
    """Each layer's backward takes 76% of the card. That leaves room for one activation: the first, saved unwatched."""

    rows = [40] * 2

    def through(self, layer, hidden, large):
        return super().through(lambda hidden: Spike.apply(layer(hidden)), hidden, large)


def test_what_was_fetched_ahead_gives_way_to_an_operator_that_runs_out(ranks):
    *_, failures, _ = fit(ranks(1), BackwardNeedsTheCard)
    assert failures[1] - failures[0] >= LAYERS // 2


def _message_without_offload():
    with planning_on(LiveCard(CAPACITY)), pytest.raises(torch.OutOfMemoryError) as caught:
        make_trainer(CHUNKS | {"offload_activations": "none"}, limit_val_batches=0).fit(Saving())
    return str(caught.value)


def test_none_keeps_them_on_the_device(ranks):
    assert '`offload_activations="cpu"`' in ranks(1).run(_message_without_offload)[0]


class Gained(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(weight)
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * getattr(ctx.saved_tensors[0], "gain", 1), None


class ReadsAnAttribute(Saving):
    rows = [3] * 3  # Half of the card.

    def through(self, layer, hidden, large):
        layer.weight.gain = 0.5
        return super().through(layer, Gained.apply(hidden, layer.weight), large)


def test_a_backward_that_reads_a_weights_attribute_gets_no_hooks_unasked(ranks):
    assert not any(fit(ranks(1), ReadsAnAttribute)[1])


def _fit_with_hooks_asked_for():
    with pytest.warns(UserWarning, match=r"saved a tensor with the attributes \['gain'\]"):
        make_trainer({"offload_activations": "cpu"}, max_steps=1).fit(ReadsAnAttribute())


def test_it_is_warned_of_them_if_it_asks(ranks):
    ranks(1).run(_fit_with_hooks_asked_for)
