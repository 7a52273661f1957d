"""Load a Llama from bf16 safetensors and take a LoRA step, beside a plain read of the files. Both start cold.

    python -m benchmarks.loading --size 1.1B --zero3 host_memory=600MB nvme_path=/var/tmp
    python -m benchmarks.loading --size 13B --card 24GB --tokens 4096

The files have random values, and are made in `--folder` unless they are there. Memory is the peak growth of the
process's anonymous and shared memory, sampled every 10 ms; the page cache is the system's to take back.
"""

import argparse
import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning as L
import peft
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.compare.jobs import SIZES, bytes_of
from lightning_zero3 import Zero3Strategy

INDEX, READ_BYTES = "model.safetensors.index.json", 16 << 20


class Adapted(L.LightningModule):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.losses, self.first_step_at = folder, [], 0.0

    def configure_model(self) -> None:
        base = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.get_default_dtype()).train()
        base.gradient_checkpointing_enable({"use_reentrant": False})
        self.model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-4)

    def on_train_start(self) -> None:
        self.training_at = time.perf_counter()

    def training_step(self, tokens: Tensor, index: int) -> Tensor:
        return self.model(tokens, labels=tokens).loss

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        self.losses.append(round(outputs["loss"].item(), 3))
        self.first_step_at = self.first_step_at or time.perf_counter()
        self.usage = self.trainer.strategy.memory_usage()


def write_model(size: str, folder: Path) -> None:
    """A file for each layer, so that the model is never in memory."""
    (config := AutoConfig.for_model(**SIZES[size].config)).save_pretrained(folder)
    with torch.device("meta"):
        blanks = AutoModelForCausalLM.from_config(config).state_dict()
    files = {name: f"{'-'.join(name.split('.')[:3])}.safetensors" for name in blanks}
    noise = torch.randn(max(blank.numel() for blank in blanks.values()), dtype=torch.bfloat16) * 0.02
    for file in set(files.values()):
        own = {name: blank for name, blank in blanks.items() if files[name] == file}
        values = {name: noise[: blank.numel()].view(blank.shape) + (blank.ndim == 1) for name, blank in own.items()}
        save_file(values, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read_seconds(paths: list[Path]) -> float:
    buffer, start = bytearray(READ_BYTES), time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


@contextmanager
def sampling_memory() -> Iterator[list[int]]:
    def own_bytes() -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(own_bytes())

    samples, done = [own_bytes()], threading.Event()
    threading.Thread(target=sample, daemon=True).start()
    yield samples
    done.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=[name for name, size in SIZES.items() if not size.masked], default="1.1B")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--precision", choices=["bf16-true", "32-true"], default="bf16-true")
    parser.add_argument("--card", type=bytes_of, help="the most that torch may take of the GPU")
    parser.add_argument("--zero3", nargs="*", default=[], metavar="NAME=VALUE", help="arguments of the strategy")
    arguments = parser.parse_args()

    if not ((folder := arguments.folder / f"llama-{arguments.size}") / INDEX).exists():
        write_model(arguments.size, folder)
    if arguments.card:
        torch.cuda.set_per_process_memory_fraction(arguments.card / torch.cuda.mem_get_info()[1])
    paths = sorted(folder.glob("*.safetensors"))
    evict(paths)
    read_s = plain_read_seconds(paths)
    evict(paths)

    strategy = Zero3Strategy(**dict(option.split("=", 1) for option in arguments.zero3))
    trainer = L.Trainer(strategy=strategy, devices=1, precision=arguments.precision, max_epochs=1, barebones=True)
    length, model = min(arguments.tokens, SIZES[arguments.size].sequence_tokens), Adapted(folder)
    tokens = torch.randint(SIZES[arguments.size].vocabulary, (arguments.tokens // length, length))
    with sampling_memory() as samples:
        start = time.perf_counter()
        trainer.fit(model, iter([tokens] * 3))

    print(f"\n{sum(path.stat().st_size for path in paths) / 1e9:.2f} GB of files, read plainly in {read_s:.1f} s")
    print(f"From fit to training: {model.training_at - start:.1f} s", end="; ")
    print(f"to the end of the first step: {model.first_step_at - start:.1f} s")
    print(f"Anonymous and shared memory grew by {(max(samples) - samples[0]) / 1e9:.2f} GB at most")
    print(f"Losses {model.losses}, with {model.usage}")


if __name__ == "__main__":
    main()
