"""Time a step so small that it is mostly overhead, under this strategy and "ddp", on the CPU.

python -m benchmarks.small_step
python -m benchmarks.small_step --strategy zero3_offload --ranks 2 --width 256 --optimizer NAdam --steps 15
"""

import argparse
import logging
import statistics
import sys
import time
from collections.abc import Sequence
from itertools import pairwise

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn

import lightning_zero3  # noqa: F401  Registers "zero3" where the package is on the path but not installed.

_LAYERS, _BATCH = 60, 128


class SmallLayers(L.LightningModule):
    def __init__(self, width: int, optimizer_name: str) -> None:
        super().__init__()
        self.optimizer_name = optimizer_name
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(_LAYERS)))
        for layer in self.layers:  # By default the gradients would fade into denormal numbers, which are slow.
            nn.init.orthogonal_(layer.weight)
        self.starts_s: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.starts_s.append(time.perf_counter())

    def training_step(self, inputs: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.layers(inputs), inputs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return getattr(torch.optim, self.optimizer_name)(self.parameters())


def step_times_s(strategy: str, arguments: argparse.Namespace) -> list[float]:
    """Of one `fit`, each from a step's start to the next one's."""
    torch.manual_seed(0)
    model, warm_up = SmallLayers(arguments.width, arguments.optimizer), arguments.warm_up
    trainer = L.Trainer(
        accelerator="cpu",
        devices=arguments.ranks,
        strategy=strategy,
        max_epochs=1,
        plugins=LightningEnvironment(),
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(model, iter(torch.randn(warm_up + arguments.steps + 1, _BATCH, arguments.width)))
    return [end - start for start, end in pairwise(model.starts_s[warm_up:])]


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=5, help="fits of each strategy, taken in turn")
    parser.add_argument("--steps", type=int, default=50, help="timed, in each turn")
    parser.add_argument("--warm-up", type=int, default=10, help="steps before those")
    parser.add_argument("--strategy", default="zero3")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--width", type=int, default=64, help=f"of each of the {_LAYERS} layers")
    parser.add_argument("--optimizer", default="AdamW", help="a class in torch.optim")
    arguments = parser.parse_args(words)
    if min(arguments.turns, arguments.steps, arguments.warm_up + 1) < 1:
        parser.error("It takes at least one turn and one timed step.")

    strategies = ours, _ = arguments.strategy, "ddp"
    turns: dict[str, list[list[float]]] = {strategy: [] for strategy in strategies}
    for turn in range(arguments.turns):
        for strategy in reversed(strategies) if turn % 2 else strategies:  # So that a drift favours neither.
            turns[strategy].append(step_times_s(strategy, arguments))
    if torch.distributed.get_rank():
        return

    median_ms = {}
    for strategy, its_turns in turns.items():
        median_ms[strategy] = 1e3 * statistics.median(seconds for turn in its_turns for seconds in turn)
        each_ms = [1e3 * statistics.median(turn) for turn in its_turns]
        print(f"{strategy}: {median_ms[strategy]:.2f} ms a step (turns from {min(each_ms):.2f} to {max(each_ms):.2f})")
    ratio = median_ms[ours] / median_ms["ddp"]
    print(f"{ours} takes {ratio:.2f} times DDP's step; threads: {torch.get_num_threads()}")


if __name__ == "__main__":
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    main(sys.argv[1:])
