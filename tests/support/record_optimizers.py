"""Records the real DeepSpeed's optimizers and schedulers, as fixtures. The tests run ours through the same functions.

    DS_ACCELERATOR=cpu python tests/support/record_optimizers.py --device cpu --out tests/compat/fixtures
    python tests/support/record_optimizers.py --device cuda --out tests/compat/fixtures

Each class has a process of its own, so that DeepSpeed compiles their ops side by side.
"""

import argparse
import inspect
import multiprocessing
import sys
from importlib import import_module
from pathlib import Path

import torch

STEPS = 100
_DECAYING = {"lr": 0.01, "weight_decay": 0.1}
_UNUSUAL = _DECAYING | {"betas": (0.8, 0.95)}
_LIONS = [{}, _UNUSUAL]
_ADAMS = [{}, _DECAYING, _UNUSUAL | {"eps": 1e-3, "bias_correction": False}]
_LAMBS = [_DECAYING | {"eps_inside_sqrt": True, "eps": 1e-3}, _DECAYING | {"min_coeff": 1.5, "max_coeff": 2.0}]
# For each class: its package under `deepspeed.ops`, the device that it needs, and the options of each case.
OPTIMIZERS = {
    "DeepSpeedCPUAdam": ("adam", "cpu", [*_ADAMS, _DECAYING | {"adamw_mode": False}]),
    "DeepSpeedCPUAdagrad": ("adagrad", "cpu", [{}, _DECAYING | {"eps": 1e-3}]),
    "DeepSpeedCPULion": ("lion", "cpu", _LIONS),
    "FusedAdam": ("adam", "cuda", [*_ADAMS, _DECAYING | {"adam_w_mode": False}]),
    "FusedLion": ("lion", "cuda", _LIONS),
    "FusedLamb": ("lamb", "cuda", [*_ADAMS, *_LAMBS]),
}
_CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": [0.1, 0.3], "cycle_first_step_size": 21}
SCHEDULES = [
    ("WarmupLR", {}),
    ("WarmupLR", {"warmup_min_lr": 0.01, "warmup_max_lr": [0.5, 0.7], "warmup_num_steps": 30}),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_type": "linear"}),
    ("WarmupLR", {"warmup_num_steps": 40, "warmup_type": "linear", "last_batch_iteration": 9}),
    ("WarmupDecayLR", {"total_num_steps": 80, "warmup_num_steps": 10, "warmup_min_lr": 1e-4}),
    ("WarmupDecayLR", {"total_num_steps": 20, "warmup_num_steps": 30, "warmup_type": "linear"}),
    ("WarmupCosineLR", {"total_num_steps": 80, "warmup_num_steps": 10}),
    ("WarmupCosineLR", {"total_num_steps": 90, "warmup_num_steps": 7, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}),
    ("OneCycle", _CYCLE),
    ("OneCycle", _CYCLE | {"cycle_second_step_size": 0, "cycle_momentum": False}),
    ("OneCycle", _CYCLE | {"decay_step_size": 10, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}),
    ("OneCycle", _CYCLE | {"cycle_second_step_size": 35, "cycle_first_stair_count": 3, "cycle_second_stair_count": 7}),
    ("LRRangeTest", {}),
    ("LRRangeTest", {"lr_range_test_step_size": 7, "lr_range_test_step_rate": 0.5, "lr_range_test_staircase": True}),
]


def run_optimizer(optimizer_class, options, device):
    """Each parameter's weights and state after `STEPS` steps, with two groups and a falling rate.

    Values are drawn as integers, so that every machine draws the same. The third parameter starts at zero, and the
    fourth has gradients of zero: LAMB and Lion treat those specially.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(shape, scale):
        return (torch.randint(-(2**20), 2**20, shape, generator=generator) * (scale / 2**20)).to(device)

    scales = [((7, 11), 1.0, 0.1), ((37,), 0.05, 3.0), ((5,), 0.0, 1.0), ((3,), 1.0, 0.0)]
    parameters = [torch.nn.Parameter(draw(shape, size) + 0.0) for shape, size, _ in scales]
    optimizer = optimizer_class([{"params": parameters[:1]}, {"params": parameters[1:], "weight_decay": 0}], **options)
    for _ in range(STEPS):
        for parameter, (shape, _, size) in zip(parameters, scales, strict=True):
            parameter.grad = draw(shape, size) + 0.0  # No negative zeros.
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.99
    states = [{"weight": parameter.detach()} | optimizer.state[parameter] for parameter in parameters]
    return [{key: torch.as_tensor(value).cpu().clone() for key, value in state.items()} for state in states]


def run_schedule(schedule_class, options):
    """The rate and betas with which each of two groups would take each step."""
    groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in (0.1, 0.02)]
    optimizer = torch.optim.Adam(groups)
    schedule, seen = schedule_class(optimizer, **options), []
    for _ in range(STEPS):
        seen.append([[group["lr"], *group["betas"]] for group in optimizer.param_groups])
        schedule.step()
    return {"seen": torch.tensor(seen, dtype=torch.float64), "state": schedule.state_dict()}


def run_scaler(scaler, overflows):
    """The scale after each step."""
    return [(scaler.update_scale(overflow), scaler.cur_scale)[1] for overflow in overflows]


def overflows():
    return (torch.randint(6, (STEPS,), generator=torch.Generator().manual_seed(0)) == 0).tolist()


SCALERS = [(1, False), (2, False), (3, True)]  # The hysteresis, and whether it counts consecutive overflows.


def _save(path, device, **contents):
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    versions = f"DeepSpeed {import_module('deepspeed').__version__}, torch {torch.__version__}, {machine}"
    torch.save(contents | {"recorded with": versions}, path)
    print(f"Wrote {path} with {versions}", flush=True)


def _record_optimizer(name, folder):
    package, device, cases = OPTIMIZERS[name]
    real = getattr(import_module(f"deepspeed.ops.{package}"), name)
    results = [run_optimizer(real, options, device) for options in cases]
    arguments = inspect.signature(real).parameters.values()
    defaults = [(argument.name, argument.default) for argument in arguments if argument.default is not argument.empty]
    _save(folder / f"{name}.pt", device, cases=results, first=next(iter(arguments)).name, defaults=defaults)


def _record_schedules(_, folder):
    schedules, scaling = (import_module(f"deepspeed.runtime.{name}") for name in ("lr_schedules", "fp16.loss_scaler"))
    scaling.dist.get_rank = lambda: 1  # It asks only to decide whether to log.
    _save(
        folder / "schedules.pt",
        "cpu",
        cases=[run_schedule(getattr(schedules, name), options) for name, options in SCHEDULES],
        scales=[run_scaler(scaling.DynamicLossScaler(2**16, 4, 1, *case), overflows()) for case in SCALERS],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    jobs = {name: _record_optimizer for name, (_, device, _) in OPTIMIZERS.items() if device == arguments.device}
    jobs |= {"schedules": _record_schedules} if arguments.device == "cpu" else {}
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=job, args=(name, arguments.out), name=name) for name, job in jobs.items()]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    failed = [process.name for process in processes if process.exitcode]
    sys.exit(f"Could not record {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
