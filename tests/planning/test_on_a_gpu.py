"""The planner against torch's real allocator, on a card that is made small."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.oracle import DDP, Program, assert_same, observe, see
from tests.support.ranks import needs_gpu

pytestmark = needs_gpu

WIDE, CARD_BYTES = 2048, 2 * 10**9

_kept = []


class Wide(Program):
    """2.7 GB of training state."""

    rows = (64,) * 5

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(WIDE, WIDE, bias=False) for _ in range(40)))

    def training_step(self, hidden, index):
        for layer in self.net:
            hidden = hidden + layer(hidden).tanh() / 4
        return nn.functional.dropout(hidden).square().mean()

    def on_train_batch_end(self, *_):
        _kept.append(getattr(self.trainer.strategy, "memory_usage", dict)().get("device", {}).get("optimizer state", 0))

    def on_train_end(self):
        see("sample", self.net[-1].weight[::50])

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(1)
        return DataLoader([torch.randn(count, WIDE, generator=generator) for count in self.rows], None)

    def state_dict(self, *args, **kwargs):
        return {}  # The oracle would send all of it between processes.


class Longer(Wide):
    rows = (64, 64, 64, 1800, 64)


class HookTakesMore(Wide):
    def on_train_batch_start(self, _, index):
        if index == 3:
            self.held = torch.ones(1_200_000_000, dtype=torch.uint8, device=self.device)


def _on_a_small_card(program, **settings):
    _kept.clear()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(CARD_BYTES / torch.cuda.mem_get_info()[1])
    try:
        return observe(program.main, {"chunk_size": "16MiB"}, **settings), list(_kept)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("program", [Longer, HookTakesMore])
def test_the_card_is_filled_and_given_back(ranks, program):
    settings = {"max_epochs": 1, "limit_val_batches": 0, "use_distributed_sampler": False}
    ((seen, kept),) = ranks(1).run(_on_a_small_card, program, **settings)
    assert kept[2] > CARD_BYTES / 4 and kept[3] < kept[2] / 2
    assert_same(ranks(1).run(observe, program.main, DDP, **settings), [seen])
