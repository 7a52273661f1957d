"""One layer used twice and one never, in fp16 from a loss scale of 4, with tiny chunks and no device cache.

Backward only ever adds to a gradient, so none is dropped however often it arrives.
"""

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_zero3 import Zero3Strategy

TRAINER = {"max_epochs": 1, "enable_checkpointing": False}
OPTIONS = {"chunk_size": 64, "device_memory": 0}
OVERFLOWING_BATCH = 2


def fp16() -> MixedPrecision:
    """As a plugin, because `precision="16-mixed"` turns into bf16 on the CPU."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=4))


class Reuse(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.twice, self.never, self.head = nn.Linear(10, 10), nn.Linear(10, 10), nn.Linear(10, 1)

    def training_step(self, inputs: Tensor, index: int) -> dict[str, Tensor]:
        outputs = self.head(self.twice(self.twice(inputs).tanh()).tanh())
        loss = (outputs.float() - inputs[:, :1]).square().mean()
        self.log("loss", loss, prog_bar=True)
        return {"loss": loss * (1e6 if index == OVERFLOWING_BATCH else 1), "outputs": outputs.detach()}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-3)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(torch.randn(48, 10, generator=torch.Generator().manual_seed(0)), batch_size=4)


if __name__ == "__main__":
    trainer = L.Trainer(strategy=Zero3Strategy(**OPTIONS), plugins=fp16(), devices=1, logger=False, **TRAINER)
    trainer.fit(Reuse())
    print(f"One step overflowed and was skipped, so the loss scale is now {trainer.scaler.get_scale()}.")
