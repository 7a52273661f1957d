"""Times greedy decoding with a cache, as a hook that samples from the model in training would run it."""

import time

import torch
from torch import nn

from benchmarks.compare.jobs import SIZES, Job, Phase


def generate(job: Job, phase: Phase, model: nn.Module, new_tokens: int) -> tuple[float, list[int]]:
    """Seconds a token, the prompt's pass included, and the tokens."""
    generator = torch.Generator().manual_seed(phase.tokens)
    prompt = torch.randint(SIZES[job.size].vocabulary, (1, phase.tokens), generator=generator).to(job.device)
    model.eval()  # In training, activation checkpointing turns the cache off.
    if job.device == "cuda":
        torch.cuda.current_stream().synchronize()
    began_s = time.perf_counter()
    with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16-mixed"):
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            do_sample=False,
            use_cache=True,
            pad_token_id=0,
        )
    tokens = output[0, phase.tokens :].tolist()  # Waits for the GPU.
    seconds = time.perf_counter() - began_s
    model.train()
    return seconds / len(tokens), tokens
