"""Time a training step of a Llama-shaped model on one GPU, through Lightning, each row in a process of its own.

    python benchmarks/train_step.py --tokens 4096

A step's time runs from its start to the next step's start, so an update that is left running behind it counts.
Every row starts from the same weights and repeats the same batch, so the losses can be compared.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_zero3 import Zero3Strategy

SEQUENCE_TOKENS, VOCABULARY, WARM_UP_STEPS, LEARNING_RATE, CLIP = 2048, 32_000, 2, 2e-5, 1.0
SIZES = {  # Hidden size, intermediate size, layers, heads, key-value heads.
    "tiny": (64, 128, 2, 4, 2),
    "1.1B": (2048, 5632, 22, 32, 4),
    "6.7B": (4096, 11008, 32, 32, 32),
}
OFFLOADED = {"offload_parameters": "cpu", "offload_optimizer": "cpu"}
ROWS: dict[str, dict[str, Any] | None] = {
    "reference": None,  # Plain Lightning, with AdamW on fp32 copies of the weights, all on the GPU.
    "offload": OFFLOADED,
    "offload-1GB": OFFLOADED | {"device_memory": "1GB"},
    "no-offload": {"offload_parameters": "none", "offload_optimizer": "none"},
}


class MasterAdamW(torch.optim.Optimizer):
    """The reference: torch's AdamW and clipping, on fp32 copies of 16-bit parameters."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(parameters, {})
        self.pairs = [(parameter, parameter.detach().float()) for parameter in parameters]
        self.adamw = torch.optim.AdamW([master for _, master in self.pairs], LEARNING_RATE, fused=True)

    def step(self, closure: Any) -> Any:
        loss = closure()
        for parameter, master in self.pairs:
            master.grad = parameter.grad.float()
        torch.nn.utils.clip_grad_norm_([master for _, master in self.pairs], CLIP)
        self.adamw.step()
        for parameter, master in self.pairs:
            parameter.data.copy_(master)
        return loss


class Llama(L.LightningModule):
    def __init__(self, size: str, reference: bool) -> None:
        super().__init__()
        self.size, self.reference = size, reference
        self.starts: list[float] = []
        self.losses: list[Tensor] = []

    def configure_model(self) -> None:
        hidden, intermediate, layers, heads, key_value_heads = SIZES[self.size]
        config = LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=hidden,
            intermediate_size=intermediate,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=key_value_heads,
            use_cache=False,
        )
        torch.manual_seed(0)
        self.model = LlamaForCausalLM(config)
        if self.size == "6.7B":
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters = list(self.parameters())
        return MasterAdamW(parameters) if self.reference else torch.optim.AdamW(parameters, LEARNING_RATE)

    def on_train_batch_start(self, batch: Tensor, index: int) -> None:
        if self.reference and self.device.type == "cuda":
            torch.cuda.synchronize()  # Nothing else keeps its host from running steps ahead.
        self.starts.append(time.perf_counter())

    def training_step(self, tokens: Tensor, index: int) -> Tensor:
        loss = self.model(tokens, labels=tokens).loss
        self.losses.append(loss.detach())
        return loss


@dataclass
class Result:
    parameters: int
    seconds: list[float]
    losses: list[float]
    host_bytes: int
    device_bytes: int


def measure(row: str, arguments: argparse.Namespace) -> Result:
    options, length = ROWS[row], min(SEQUENCE_TOKENS, arguments.tokens)
    tokens = torch.randint(VOCABULARY, (arguments.tokens // length, length), generator=torch.Generator().manual_seed(0))
    model = Llama(arguments.size, reference=options is None)
    L.Trainer(
        strategy="auto" if options is None else Zero3Strategy(**options),
        devices=1,
        precision="bf16-true",
        gradient_clip_val=None if options is None else CLIP,
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
    ).fit(model, DataLoader([tokens] * (WARM_UP_STEPS + arguments.steps + 1), batch_size=None))
    return Result(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        seconds=[end - start for start, end in pairwise(model.starts)][WARM_UP_STEPS:],
        losses=[float(loss) for loss in model.losses],
        host_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        device_bytes=torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="1.1B")
    parser.add_argument("--tokens", type=int, default=4096, help="in one step")
    parser.add_argument("--steps", type=int, default=10, help=f"timed, after {WARM_UP_STEPS} to warm up")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()

    results = {}
    for row in arguments.rows:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[row] = process.submit(measure, row, arguments).result()

    first = results[arguments.rows[0]]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"\n{first.parameters:,} parameters, {arguments.tokens:,} tokens, {device}, torch {torch.__version__}\n")
    print("| row | s a step, median (range) | peak host GB | peak device GB | loss, first to last | largest gap |")
    print("|---|---|---|---|---|---|")
    for row, result in results.items():
        gap = max(abs(ours - theirs) for ours, theirs in zip(result.losses, first.losses, strict=True))
        seconds = result.seconds
        print(
            f"| {row} | {statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"
            f" | {result.host_bytes / 1e9:.1f} | {result.device_bytes / 1e9:.1f}"
            f" | {result.losses[0]:.4f} to {result.losses[-1]:.4f} | {gap:.4f} |"
        )


if __name__ == "__main__":
    main()
