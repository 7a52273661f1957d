"""Seeded random programs, on random options, against the same program in plain torch with no Lightning."""

import random
from dataclasses import dataclass
from functools import partial
from tempfile import gettempdir

import lightning as L
import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.cards import RestlessCard, planning_on
from tests.support.oracle import make_trainer, random_delays
from tests.support.ranks import DEVICE

BATCHES = 6
OPTIMIZERS = [
    partial(optim.AdamW, lr=0.02, eps=1e-2, weight_decay=0.2),
    partial(optim.Adam, lr=0.02, eps=1e-2, weight_decay=0.1),
    partial(optim.AdamW, lr=0.01, eps=1e-2, betas=(0.5, 0.6)),
    partial(optim.SGD, lr=0.05, momentum=0.8),
    partial(optim.RMSprop, lr=0.01, eps=0.1),
]


class Graph(nn.Module):
    """Which layers run, how often and in what order depends on the batch and on the rank."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        rng, self.seed = random.Random(seed), seed
        self.width = rng.choice([1, 2, 5, 9])
        hidden = [rng.choice([1, 3, 8, 40]) for _ in range(rng.randint(1, 6))]
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(self.width, size, rng.random() < 0.7), nn.Tanh(), nn.Linear(size, self.width))
            for size in hidden
        )
        self.loose = nn.ParameterList(torch.randn(rng.choice([0, 1, 7, 64, 65])) for _ in range(rng.randint(1, 3)))
        if rng.random() < 0.3:
            self.layers[-1][2].bias = self.layers[0][2].bias

    def freeze(self, window):
        rng = random.Random(f"{self.seed} freeze {window}")
        for parameter in self.layers.parameters():
            parameter.requires_grad_(rng.random() < 0.8)

    def forward(self, batch, rank):
        rng = random.Random(f"{self.seed} {batch} {rank}")
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        inputs = values = torch.randn(4, self.width, generator=generator).to(DEVICE).requires_grad_()
        for layer in rng.choices(self.layers, k=rng.randint(0, 5)):
            reentrant = rng.choice([None, None, False, True])
            values = values + (
                layer(values) if reentrant is None else checkpoint(layer, values, use_reentrant=reentrant)
            )
        return (values - inputs.flip(1).sin()).square().mean() + rng.choice(self.loose).cos().sum() / 20


@dataclass
class Recipe:
    make_optimizer: object
    accumulate: int
    clip: float | None
    by: str
    options: dict

    @classmethod
    def draw(cls, seed):
        rng = random.Random(f"recipe {seed}")
        options = {
            "offload_parameters": rng.choice(["cpu", "auto", "auto", "none"]),
            "offload_optimizer": rng.choice(["cpu", "auto", "auto", "none"]),
            "fetch": rng.choice(["auto", "auto", "all_gather"]),
            "chunk_size": rng.choice([1, 300, 1000, 5000, 10**6]),
        }
        if "none" not in options.values():
            options["device_memory"] = rng.choice([0, 2000, 10_000, None])
        if options["offload_optimizer"] != "none":
            options["update_route"] = rng.choice(["auto", "auto", "streamed"])
        if options.get("update_route") == "auto" and rng.random() < 0.5:
            options |= {rng.choice(["offload_parameters", "offload_optimizer"]): "nvme", "nvme_path": gettempdir()}
        clip, by = rng.choice([(None, "norm"), (0.1, "norm"), (0.02, "value")])
        return cls(rng.choice(OPTIMIZERS), rng.choice([1, 1, 2, 3]), clip, by, options)


def in_plain_torch(seed, recipe, size):
    graph = Graph(seed).to(DEVICE)
    optimizer = recipe.make_optimizer(graph.parameters())
    for first in range(0, BATCHES, recipe.accumulate):
        graph.freeze(first)
        optimizer.zero_grad()
        for batch in range(first, first + recipe.accumulate):
            for rank in range(size):
                (graph(batch, rank) / (size * recipe.accumulate)).backward()
        if recipe.clip and any(parameter.grad is not None for parameter in graph.parameters()):
            (nn.utils.clip_grad_norm_ if recipe.by == "norm" else nn.utils.clip_grad_value_)(
                graph.parameters(), recipe.clip
            )
        optimizer.step()
    return graph.cpu().state_dict()


class Driver(L.LightningModule):
    def __init__(self, seed, recipe):
        super().__init__()
        self.graph, self.recipe = Graph(seed), recipe

    def training_step(self, _, batch):
        self.graph.freeze(batch - batch % self.recipe.accumulate)
        return self.graph(batch, self.global_rank)

    def configure_optimizers(self):
        return self.recipe.make_optimizer(self.parameters())


def _check(seeds, size):
    for seed in seeds:
        recipe = Recipe.draw(seed)
        model = Driver(seed, recipe)
        settings = {"gradient_clip_val": recipe.clip, "gradient_clip_algorithm": recipe.by, "max_epochs": 1}
        with random_delays(), planning_on(RestlessCard(20_000)):
            trainer = make_trainer(recipe.options, accumulate_grad_batches=recipe.accumulate, **settings)
            trainer.fit(model, DataLoader(range(BATCHES * size)))
        print(seed, recipe)  # Shown if this one fails.
        torch.testing.assert_close(model.graph.state_dict(), in_plain_torch(seed, recipe, size), rtol=1e-5, atol=1e-5)
    return len(seeds)


@pytest.mark.parametrize(("size", "nodes", "programs"), [(1, 1, 60), (2, 1, 20), (3, 1, 8), (4, 2, 6)])
def test_random_programs_match_plain_torch(ranks, size, nodes, programs):
    seeds = range(100 * size, 100 * size + programs)
    assert ranks(size, nodes).run(_check, seeds, size) == [programs] * size
