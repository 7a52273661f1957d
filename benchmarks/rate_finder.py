"""Compare the rate that `auto_lr_find` chooses with the best rate of a sweep, by the held-out loss that each gains.

python -m benchmarks.rate_finder [--tasks regression network distilgpt2 bert]

The sweep tries every half decade on the first seed. Each seed then trains at that rate and at the one that it found.
Every module starts with a useless rate of its own, so a search that finds nothing gains nothing.
"""

import argparse
import logging
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging as transformers_logging

from examples.corpus import docstrings_by_module, python_reference
from lightning_zero3 import Zero3Strategy

_USELESS_RATE = 1e-9
_GPT2, _BERT = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Task:
    model: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Any], Tensor]
    examples: list[Any]
    held_out: int
    batch_size: int
    steps: int
    exponents: tuple[int, int]  # Of the sweep's least and greatest rate.
    collate: Callable[[list[Any]], Any] = default_collate


def regression() -> Task:
    inputs = torch.randn(2000, 20)
    targets = inputs @ torch.randn(20, 1) + torch.randn(2000, 1)
    return Task(
        lambda: nn.Linear(20, 1),
        lambda model, batch: functional.mse_loss(model(batch[0]), batch[1]),
        list(zip(inputs, targets, strict=True)),
        *(400, 16, 200, (-4, 0)),
    )


def network() -> Task:
    inputs = torch.randn(6000, 16)
    labels = nn.Sequential(nn.Linear(16, 32, bias=False), nn.Tanh(), nn.Linear(32, 8, bias=False))(3 * inputs).argmax(1)
    return Task(
        lambda: nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8)),
        lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
        list(zip(inputs, labels, strict=True)),
        *(1000, 32, 300, (-4, 0)),
    )


def distilgpt2() -> Task:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(_GPT2)(" ".join(python_reference().split()))["input_ids"])
    return Task(
        lambda: AutoModelForCausalLM.from_pretrained(_GPT2).train(),
        lambda model, batch: model(batch, labels=batch).loss,
        list(tokens.split(32)[:-1]),
        *(48, 4, 50, (-5, -3)),
    )


def bert() -> Task:
    rows, tokenizer = docstrings_by_module(), AutoTokenizer.from_pretrained(_BERT)
    labels = sorted({label for _, label in rows})

    def collate(examples: list[tuple[str, str]]) -> dict[str, Tensor]:
        texts, names = zip(*examples, strict=True)
        tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=32, return_tensors="pt")
        return {**tokens, "labels": torch.tensor([labels.index(name) for name in names])}

    return Task(
        lambda: AutoModelForSequenceClassification.from_pretrained(_BERT, num_labels=len(labels)).train(),
        lambda model, batch: model(**batch).loss,
        rows,
        *(len(rows) // 5, 8, 100, (-5, -3), collate),
    )


TASKS = {make.__name__: make for make in (regression, network, distilgpt2, bert)}


class Learner(L.LightningModule):
    def __init__(self, task: Task, lr: float) -> None:
        super().__init__()
        self.task, self.lr, self.model = task, lr, task.model()

    def training_step(self, batch: Any) -> Tensor:
        return self.task.loss(self.model, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)

    def train_dataloader(self) -> DataLoader:
        task = self.task
        return DataLoader(task.examples[task.held_out :], task.batch_size, shuffle=True, collate_fn=task.collate)

    @torch.no_grad()
    def held_out_loss(self) -> float:
        loss = self.task.loss(self.model.eval(), self.task.collate(self.task.examples[: self.task.held_out]))
        self.model.train()
        return float(loss)


def prepared(name: str) -> Task:
    L.seed_everything(0, verbose=False)
    task = TASKS[name]()
    random.shuffle(task.examples)
    return task


def train(task: Task, seed: int, rate: float | None) -> tuple[float, float]:
    """Return the rate, which is searched for if it is None, and the fall of the held-out loss."""
    L.seed_everything(seed, verbose=False)
    learner = Learner(task, rate or _USELESS_RATE)
    before, strategy = learner.held_out_loss(), Zero3Strategy(auto_lr_find=rate is None)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    with TemporaryDirectory() as folder:
        settings = {"max_steps": task.steps, "plugins": LightningEnvironment(), "default_root_dir": folder}
        L.Trainer(strategy=strategy, devices=1, **settings, **quiet).fit(learner)
    return learner.lr, before - learner.held_out_loss()


def compare(name: str, seeds: Sequence[int]) -> str:
    task = prepared(name)
    sweep = [10 ** (half / 2) for half in range(2 * task.exponents[0], 2 * task.exponents[1] + 1)]
    best_rate, first_gain = max((train(task, seeds[0], rate) for rate in sweep), key=lambda result: result[1])
    best_gains = [first_gain, *(train(task, seed, best_rate)[1] for seed in seeds[1:])]
    rates, gains = zip(*(train(task, seed, None) for seed in seeds), strict=True)
    shares = ", ".join(f"{gain / best:.0%}" for gain, best in zip(gains, best_gains, strict=True))
    return f"| {name} | {best_rate:.1e} | {first_gain:.2f} | {min(rates):.1e} to {max(rates):.1e} | {shares} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13, 14, 15])
    arguments = parser.parse_args()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    print("| Task | Best rate | Its gain | Rates found | Share of that gain, by seed |\n|---|---|---|---|---|")
    for name in arguments.tasks:
        print(compare(name, arguments.seeds), flush=True)


if __name__ == "__main__":
    main()
