"""Fine-tune the example's language model with each `state_dtype`, and compare the held-out losses.

python benchmarks/state_dtype.py
"""

import argparse
import sys
from pathlib import Path

import lightning as L

from lightning_zero3 import Zero3Strategy

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from language_model import LanguageModel, Text


def held_out_losses(arguments: argparse.Namespace, state_dtype: str, seed: int) -> tuple[float, float]:
    """Return the loss before and after training."""
    L.seed_everything(seed, verbose=False)
    model, data = LanguageModel(arguments.model), Text(arguments.model, length=arguments.length, batch_size=1)
    trainer = L.Trainer(
        strategy=Zero3Strategy(state_dtype=state_dtype),
        devices=1,
        max_steps=arguments.steps,
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        check_val_every_n_epoch=arguments.steps + 1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    (before,) = trainer.validate(model, data, verbose=False)
    trainer.fit(model, data)
    (after,) = trainer.validate(model, data, verbose=False)
    return before["validation_loss"], after["validation_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--length", type=int, default=64, help="tokens in a batch")
    arguments = parser.parse_args()

    for seed in range(arguments.seeds):
        before, in_fp32 = held_out_losses(arguments, "auto", seed)
        print(f"Seed {seed}, fp32: {before:.4f} before, {in_fp32:.4f} after", flush=True)
        for state_dtype in ("bfloat16", "int8"):
            _, after = held_out_losses(arguments, state_dtype, seed)
            print(f"Seed {seed}, {state_dtype}: {after:.4f} after, {after / in_fp32 - 1:+.2%} beside fp32", flush=True)


if __name__ == "__main__":
    main()
