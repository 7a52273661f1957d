"""BERT on 3 ranks, whose layers run in one order during sanity validation and in another on every training step.

Order is only a hint for prefetching here, so a wrong guess costs time and nothing else.
"""

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification

RANKS = 3
TRAINER = {"max_epochs": 2, "num_sanity_val_steps": 2, "enable_checkpointing": False}


class ShuffledBert(L.LightningModule):
    def __init__(self, lr: float = 3e-3) -> None:
        super().__init__()
        self.lr = lr
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
        self.bert = BertForSequenceClassification(BertConfig(vocab_size=50, num_labels=5, **sizes))

    def loss(self, tokens: Tensor, order: list[int]) -> Tensor:
        encoder = self.bert.bert.encoder
        layers, encoder.layer = encoder.layer, nn.ModuleList(encoder.layer[index] for index in order)
        loss = self.bert(tokens, labels=tokens[:, 0] % 5).loss
        encoder.layer = layers
        return loss

    def training_step(self, tokens: Tensor) -> Tensor:
        order = torch.randperm(4, generator=torch.Generator().manual_seed(self.global_step))
        loss = self.loss(tokens, order.tolist())
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens: Tensor) -> None:
        self.log("validation_loss", self.loss(tokens, [3, 1]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr, eps=1e-4)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(torch.randint(50, (48, 9), generator=torch.Generator().manual_seed(0)), batch_size=4)

    val_dataloader = train_dataloader


if __name__ == "__main__":
    L.Trainer(strategy="zero3_offload", accelerator="cpu", devices=RANKS, logger=False, **TRAINER).fit(ShuffledBert())
