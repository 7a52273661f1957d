"""Has version 0.1.0 (commit 7959366) write the checkpoints that every later version must resume.

    python -m tests.support.record_released --out tests/checkpoint/fixtures/0.1.0

That version must be the one that Python imports. Its files, and `Fitted`, must never change: give a later release
a folder of its own. This script uses only the public interface, so that it runs on any release.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from torch import nn

from lightning_zero3 import Zero3Strategy
from tests.support.ranks import Ranks

RANKS, STEPS = 2, 3
# For each case: the precision, and the strategy's options.
CASES = {
    "full": ("32-true", {}),
    "sharded": ("32-true", {"state_dict_type": "sharded"}),
    "masters": ("bf16-true", {}),
    "without-frozen": ("32-true", {"exclude_frozen_parameters": True}),
}


def ramp(count, start):
    """Values between -1 and 1 that bf16 holds exactly, and that no random generator has a part in."""
    return ((torch.arange(count) * 7 + start) % 31 - 15) / 16


class Fitted(L.LightningModule):
    """One step an epoch, alike on every rank. Without matrix products, its gradients do not depend on the machine."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(ramp(21, 0).view(3, 7)), nn.Parameter(ramp(7, 5))
        self.frozen = nn.Parameter(ramp(7, 11), requires_grad=False)
        self.register_buffer("offset", ramp(7, 17))

    def error(self, step):
        targets = ramp(21, 3 * step + 1).view(3, 7).to(self.device)
        outputs = self.weight.float() * self.frozen.float() + self.bias.float() + self.offset.float()
        return (outputs - targets).square().mean()

    def training_step(self, _):
        return self.error(self.global_step)

    def train_dataloader(self):
        return [torch.zeros(1)]

    def configure_optimizers(self):
        return optimizer_and_scheduler(self.weight, self.bias)


def optimizer_and_scheduler(weight, bias):
    groups = [{"params": [weight]}, {"params": [bias], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, 0.02, eps=1e-2, weight_decay=0.1)  # So large an eps shows a wrong scale.
    return {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def _record(path, precision, options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy = Zero3Strategy(**options)
    trainer = L.Trainer(
        strategy=strategy, accelerator="cpu", devices=RANKS, precision=precision, max_epochs=STEPS, **quiet
    )
    trainer.fit(Fitted())
    trainer.save_checkpoint(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    folder, ranks = parser.parse_args().out, Ranks(RANKS)
    folder.mkdir(parents=True)  # Fails rather than write over a release's files.
    try:
        for name, (precision, options) in CASES.items():
            ranks.run(_record, folder / f"{name}.ckpt", precision, options)
    finally:
        ranks.close()


if __name__ == "__main__":
    main()
