"""Parameters of 1, 35 and 36 elements, on any number of ranks: `python tiny_parameters.py 5`.

A chunk is padded before it is cut, so no size is special. With the same global batch, the result is the same.
"""

import sys

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

GLOBAL_BATCH = 120  # Divides among 1 to 6 ranks, and 8.
TRAINER = {"max_epochs": 4, "gradient_clip_val": 0.5, "enable_checkpointing": False}


class Tiny(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.first, self.second = nn.Parameter(torch.randn(5, 7)), nn.Parameter(torch.randn(6, 6))

    def training_step(self, inputs: Tensor) -> Tensor:
        outputs = (inputs @ self.first).tanh()[:, :6] @ self.second * self.gain
        return (outputs - inputs[:, :1]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.05, eps=1e-3)

    def train_dataloader(self) -> DataLoader:
        inputs = torch.randn(GLOBAL_BATCH, 5, generator=torch.Generator().manual_seed(0))
        return DataLoader(inputs, batch_size=GLOBAL_BATCH // self.trainer.world_size)


if __name__ == "__main__":
    L.seed_everything(0)
    model, ranks = Tiny(), int(sys.argv[1]) if len(sys.argv) > 1 else 4
    trainer = L.Trainer(strategy="zero3_offload", accelerator="cpu", devices=ranks, logger=False, **TRAINER)
    trainer.fit(model)
    trainer.print(f"gain after training on {ranks} ranks: {model.gain.item():.6f}")
