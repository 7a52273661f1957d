"""DeepSpeed's stage 3 with offload, through Lightning: its defaults, tuned, and Reflow. Written for 0.20.3.

Importing DeepSpeed starts CUDA, so the fork server does not import this module.
"""

import time
from pathlib import Path
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.reflow.reflow_cpu_adam import ReflowCPUAdam
from lightning.pytorch.strategies import DeepSpeedStrategy

from benchmarks.compare import workload
from benchmarks.compare.jobs import Job
from benchmarks.compare.recorder import Recorder

_TUNED = {  # The weights stay on the GPU, which is faster than `offload_param` wherever they fit.
    "stage": 3,
    "offload_optimizer": {"device": "cpu", "pin_memory": True},
    "reduce_bucket_size": int(4e8),
    "sub_group_size": int(4e8),
    "stage3_prefetch_bucket_size": int(4e8),
    "stage3_max_live_parameters": int(2e10),
    "stage3_max_reuse_distance": int(2e10),
}
_REFLOW = {  # For 16 cores: two for the main thread, and two workers of seven.
    "overlap_comm": False,
    "reflow": {"enable_cpu_affinity": True, "main_thread_cores": 2, "bucketwise_cores_per_worker": 7},
}


def train(job: Job, recorder: Recorder) -> None:
    if job.row == "deepspeed-default":
        strategy = DeepSpeedStrategy(stage=3, offload_optimizer=True, offload_parameters=True)
    else:
        zero = _TUNED | (_REFLOW if job.row == "deepspeed-reflow" else {})
        strategy = DeepSpeedStrategy(config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero})
    strategy.config["zero_optimization"] |= job.options
    workload.fit(_LanguageModel(job, recorder), strategy)


class _LanguageModel(workload.LanguageModel):
    def setup(self, stage: str) -> None:
        # Inside `configure_model`, DeepSpeed would empty the parameters before transformers initialises them.
        self.model = workload.build_on_device(self.job)

    def configure_model(self) -> None:
        pass

    def configure_optimizers(self) -> torch.optim.Optimizer:
        adam = ReflowCPUAdam if self.job.row == "deepspeed-reflow" else DeepSpeedCPUAdam
        began_s = time.time()
        optimizer = adam(self.parameters(), **workload.adamw_settings(self.job), adamw_mode=True)
        details = {
            "compiled": Path(optimizer.ds_opt_adam.__file__).stat().st_mtime > began_s,
            "op_load_s": time.time() - began_s,
            "config": self.trainer.strategy.config,
        }
        self.recorder.details = lambda: details
        return optimizer

    def set_clip(self, limit: float | None) -> None:
        self.trainer.strategy.deepspeed_engine.optimizer.clip_grad = limit or 0.0

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        # Lightning and DeepSpeed each divide the loss by the accumulation, so this is that much below the others.
        norm = self.trainer.strategy.deepspeed_engine.get_global_grad_norm()
        if (index + 1) % self.job.accumulation == 0 and norm is not None:
            self.recorder.add_norm(norm)
