"""Fine-tune the example's pretrained language model under DDP and under us, and compare every loss on every rank.

python benchmarks/same_as_ddp.py --devices 2 --precision bf16-mixed
"""

import argparse
import sys
from pathlib import Path

import lightning as L
import torch
from torch import Tensor

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from language_model import LanguageModel, Text


class Losses(L.Callback):
    def __init__(self) -> None:
        self.values: list[Tensor] = []

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, outputs: dict, *_: object) -> None:
        self.values.append(module.all_gather(outputs["loss"]).cpu().reshape(-1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--devices", type=int, default=1, help="on each node")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    arguments = parser.parse_args()

    losses = {"ddp": Losses(), "zero3_offload": Losses()}
    for strategy, recorder in losses.items():
        L.seed_everything(0)
        trainer = L.Trainer(
            strategy=strategy,
            devices=arguments.devices,
            num_nodes=arguments.nodes,
            precision=arguments.precision,
            max_steps=arguments.steps,
            gradient_clip_val=1.0,
            limit_val_batches=0,
            callbacks=recorder,
            barebones=True,
        )
        trainer.fit(LanguageModel(arguments.model), Text(arguments.model, length=arguments.length, batch_size=1))

    ddp, ours = (torch.stack(recorder.values) for recorder in losses.values())
    trainer.print(
        f"{trainer.world_size} ranks, {arguments.precision}, {len(ours)} steps: rank 0's loss goes from "
        f"{ours[0, 0]:.4f} to {ours[-1, 0]:.4f}; the largest difference from DDP is {(ours - ddp).abs().max():.1e}"
    )


if __name__ == "__main__":
    main()
