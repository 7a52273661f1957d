"""Time `trainer.save_checkpoint` of a Llama with its AdamW state, against a plain write and fsync of as many bytes.

python -m benchmarks.saving --size 1.1B --folder DIR

The model trains two steps in bf16-true, on a GPU if there is one. Saves and plain writes then take turns within the
run, each into a new file that is deleted off the clock. The ratio is that of their medians.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import lightning_zero3  # noqa: F401  Registers the strategy's name.

FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SIZES = {
    "tiny": (256, 32, 64, 2, 4, 2),
    "150M": (32_000, 1024, 2816, 8, 16, 2),
    "1.1B": (32_000, 2048, 5632, 22, 32, 4),
}
BLOCK_BYTES = 16 << 20


def write_plainly(block: memoryview, nbytes: int, path: Path) -> None:
    with path.open("xb") as file:
        for start in range(0, nbytes, len(block)):
            file.write(block[: nbytes - start])
        file.flush()
        os.fsync(file.fileno())


def timed(write: Callable[[Path], None], path: Path) -> tuple[float, int]:
    """Return the seconds that `write` takes and the size of its file."""
    os.sync()  # So that the disk has no earlier work left.
    started = time.perf_counter()
    write(path)
    seconds, nbytes = time.perf_counter() - started, path.stat().st_size
    path.unlink()
    return seconds, nbytes


class Llama(L.LightningModule):
    def __init__(self, size: str, device: str, path: Path, repeats: int) -> None:
        super().__init__()
        self.path, self.repeats = path, repeats
        with torch.device(device):
            config = LlamaConfig(**dict(zip(FIELDS.split(), SIZES[size], strict=True)), use_cache=False)
            self.model = LlamaForCausalLM(config).to(torch.bfloat16)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens).loss

    def on_train_end(self) -> None:
        """Measure here, because the state leaves the GPU when `fit` ends."""
        for parameter in self.parameters():  # A read waits for the last update.
            parameter.flatten()[0].item()
        for tier, roles in self.trainer.strategy.memory_usage().items():
            print(f"On the {tier}: {sum(roles.values()) / 1e9:.2f} GB")
        block, saves, writes = memoryview(os.urandom(BLOCK_BYTES)), [], []
        for _ in range(self.repeats):
            save_s, nbytes = timed(self.trainer.save_checkpoint, self.path)
            write_s, _ = timed(partial(write_plainly, block, nbytes), self.path)
            print(f"{nbytes / 1e9:.2f} GB: save {save_s:.2f} s, plain write {write_s:.2f} s", flush=True)
            saves.append(save_s)
            writes.append(write_s)
        save_s, write_s = statistics.median(saves), statistics.median(writes)
        print(
            f"Save {save_s:.2f} s ({nbytes / save_s / 1e9:.2f} GB/s), "
            f"plain write {write_s:.2f} s ({nbytes / write_s / 1e9:.2f} GB/s), ratio {save_s / write_s:.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--folder", type=Path, default=Path(), help="a folder on the disk to measure")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = L.Trainer(
        accelerator=device,
        devices=1,
        strategy="zero3_offload",
        precision="bf16-true",
        max_epochs=1,
        plugins=LightningEnvironment(),  # Detecting a cluster would start MPI wherever mpi4py is installed.
        barebones=True,
    )
    batches = torch.randint(SIZES[arguments.size][0], (2, 1, 16))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        trainer.fit(Llama(arguments.size, device, Path(folder, "a.ckpt"), arguments.repeats), iter(batches))


if __name__ == "__main__":
    main()
