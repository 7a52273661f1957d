"""Has the real DeepSpeed write checkpoints under Lightning, on the CPU, as fixtures.

    DS_ACCELERATOR=cpu python -m tests.support.record_checkpoints --out tests/compat/fixtures

Each case becomes one zip: the checkpoint after `STEPS` steps, and `expected.pt` with what DeepSpeed's own converter
makes of that and of the checkpoint one step later.
"""

import argparse
import os
import tempfile
import zipfile
from importlib import import_module
from pathlib import Path

import lightning as L
import torch
from torch import nn

from tests.support.ranks import Ranks

STEPS, BATCH, ROWS = 3, 4, 11
SETTINGS = {"max_epochs": STEPS + 1, "reload_dataloaders_every_n_epochs": 1, "use_distributed_sampler": False}
_SCHEDULER = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01, "warmup_max_lr": 0.05, "warmup_num_steps": 9}}
_STAGE_2, _STAGE_3 = {"stage": 2}, {"stage": 3, "sub_group_size": 20, "stage3_param_persistence_threshold": 4}
# For each case: the ranks, `zero_optimization`, and the Trainer's settings.
CASES = {
    "stage1-2ranks": (2, {"stage": 1}, {}),
    "stage2-1rank": (1, _STAGE_2, {}),
    "stage2-2ranks": (2, _STAGE_2 | {"round_robin_gradients": True, "parameter_alignment": True}, {}),
    "stage3-1rank": (1, _STAGE_3, {}),
    "stage3-2ranks": (2, _STAGE_3, {}),
    "stage3-2ranks-bf16": (2, _STAGE_3, {"precision": "bf16-true"}),
    "stage2-1rank-fp16": (1, _STAGE_2, {"precision": "16-true"}),
    "stage3-1rank-accumulating": (1, _STAGE_3, {"accumulate_grad_batches": 2}),
}


def config_of(case):
    config = {"zero_optimization": CASES[case][1], "scheduler": _SCHEDULER}
    return config | ({"fp16": {"enabled": True, "initial_scale_power": 7}} if "fp16" in case else {})


class Model(L.LightningModule):
    """With tied and frozen weights, a buffer, odd sizes, and two groups of which the first lists a frozen weight."""

    def __init__(self, adam):
        super().__init__()
        self.adam = adam
        self.embedding, self.frozen = nn.Embedding(ROWS, 5), nn.Linear(5, 5).requires_grad_(False)
        self.first, self.second, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, ROWS)
        self.head.weight = self.embedding.weight
        self.register_buffer("gain", torch.rand(5) + 0.5)

    def training_step(self, tokens, index):
        hidden = self.second(self.first(self.frozen(self.embedding(tokens))).tanh()) * self.gain
        return nn.functional.cross_entropy(self.head(hidden).float(), (tokens * 3 + 1) % ROWS)

    def configure_optimizers(self):
        matrices = [parameter for parameter in self.parameters() if parameter.ndim == 2]
        vectors = [parameter for parameter in self.parameters() if parameter.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "betas": (0.8, 0.9)}]
        return self.adam(groups, eps=1e-6)

    def train_dataloader(self):
        """An epoch is one step. Every rank has the same tokens, so the numbers do not depend on how many there are."""
        tokens = (torch.arange(BATCH) * 2 + self.current_epoch * 5) % ROWS
        batches = [(tokens + shift) % ROWS for shift in range(self.trainer.accumulate_grad_batches)]
        return torch.utils.data.DataLoader(batches, batch_size=None)


def _strategy_on_the_cpu(config):
    """Lightning's class refuses the CPU, which DeepSpeed itself supports."""
    strategies = import_module("lightning.pytorch.strategies")

    class OnCpu(strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            strategies.DDPStrategy.setup_environment(self)

        def setup_distributed(self):
            self.set_world_ranks()
            self._init_deepspeed_distributed()

    return OnCpu(config=config | {"train_micro_batch_size_per_gpu": BATCH}, process_group_backend="gloo")


def _train(case, folder):
    os.chdir(folder)
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # Gloo will do, and needs no compiling.
    import_module("deepspeed.accelerator").get_accelerator().is_fp16_supported = lambda: True  # If only slowly.
    size, _, settings = CASES[case]
    L.seed_everything(0, verbose=False)
    L.Trainer(
        strategy=_strategy_on_the_cpu(config_of(case)),
        accelerator="cpu",
        devices=size,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[L.pytorch.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1)],
        **SETTINGS | settings,
    ).fit(Model(import_module("deepspeed.ops.adam").DeepSpeedCPUAdam))


def _record(case, out):
    convert = import_module("deepspeed.utils.zero_to_fp32").get_fp32_state_dict_from_zero_checkpoint
    with tempfile.TemporaryDirectory() as folder:
        ranks = Ranks(CASES[case][0])
        ranks.run(_train, case, folder)
        ranks.close()
        saved, following = (Path(folder, f"step={step}.ckpt") for step in (STEPS, STEPS + 1))
        torch.save({"saved": convert(saved), "next": convert(following)}, Path(folder, "expected.pt"))
        with zipfile.ZipFile(out / f"{case}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(Path(folder, "expected.pt"), "expected.pt")
            for path in sorted(saved.rglob("*")):
                if path.is_file() and path.suffix != ".py":  # DeepSpeed adds a copy of its converter.
                    archive.write(path, Path("saved.ckpt", path.relative_to(saved)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    for case in arguments.cases:
        _record(case, arguments.out)
        print(f"Recorded {case}", flush=True)


if __name__ == "__main__":
    import_module("tests.support.record_checkpoints").main()  # So that the ranks can unpickle its functions.
