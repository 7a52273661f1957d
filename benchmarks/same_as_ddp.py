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

    # DDP in full precision is the yardstick for what the precision's own rounding does to the losses.
    ours, ddp, exact = ("zero3_offload", arguments.precision), ("ddp", arguments.precision), ("ddp", "32-true")
    recorders = {run: Losses() for run in (exact, ddp, ours)}
    for (strategy, precision), recorder in recorders.items():
        L.seed_everything(0)
        trainer = L.Trainer(
            strategy=strategy,
            devices=arguments.devices,
            num_nodes=arguments.nodes,
            precision=precision,
            max_steps=arguments.steps,
            gradient_clip_val=1.0,
            limit_val_batches=0,
            callbacks=recorder,
            barebones=True,
        )
        trainer.fit(LanguageModel(arguments.model), Text(arguments.model, length=arguments.length, batch_size=1))

    losses = {run: torch.stack(recorder.values) for run, recorder in recorders.items()}
    gaps = [(losses[first] - losses[second]).abs().max() for first, second in ((ours, ddp), (ddp, exact))]
    trainer.print(
        f"{trainer.world_size} ranks, {arguments.precision}, {len(losses[ours])} steps: rank 0's loss goes from "
        f"{losses[ours][0, 0]:.4f} to {losses[ours][-1, 0]:.4f}. Largest difference from DDP: {gaps[0]:.1e}; "
        f"of DDP from itself in 32-true: {gaps[1]:.1e}"
    )


if __name__ == "__main__":
    main()
