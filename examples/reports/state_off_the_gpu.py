"""A GPT-NeoX-shaped model in bf16 on 2 ranks, with 8 accumulated batches, that asks for the GPU's fused AdamW.

The kernel is chosen by where the state is, not by what the optimizer asks for, so the CPU's runs.
"""

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

from lightning_zero3 import Zero3Strategy

RANKS = 2
TRAINER = {"max_epochs": 2, "precision": "bf16-true", "accumulate_grad_batches": 8, "enable_checkpointing": False}
OPTIONS = {"offload_parameters": "cpu", "offload_optimizer": "cpu"}


class NeoX(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        self.neox = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=50, **sizes))

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.neox(tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3, eps=1e-3, fused=True)

    def train_dataloader(self) -> DataLoader:
        starts = torch.randint(50, (64, 1), generator=torch.Generator().manual_seed(0))
        return DataLoader((starts + torch.arange(12)) % 50, batch_size=2)


if __name__ == "__main__":
    L.Trainer(strategy=Zero3Strategy(**OPTIONS), accelerator="cpu", devices=RANKS, logger=False, **TRAINER).fit(NeoX())
