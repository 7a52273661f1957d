"""Whole scripts, with no import of ours, under each namespace and each launcher."""

import os
import subprocess
import sys
import time

import pytest

from tests.support.ranks import free_port

SCRIPT = """
import importlib, os, pickle, sys, time, torch
namespace, strategy, devices, nodes = sys.argv[1:]
assert "lightning_zero3" not in sys.modules
pl = importlib.import_module(namespace)

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4)))  # Over a chunk.

    def training_step(self, inputs):
        return (self.layers(inputs) - 1).square().sum()

    def on_after_backward(self):
        if self.global_rank == int(os.environ.get("FAILING_RANK", -1)):
            print("FAILING", time.time(), flush=True)
            os.kill(os.getpid(), 9) if "KILLED" in os.environ else {}["the real cause"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), eps=1e-2)

pl.seed_everything(0)
inputs = torch.randn(8, 2048)
trainer = pl.Trainer(
    strategy=strategy, accelerator="cpu", devices=int(devices), num_nodes=int(nodes), max_epochs=2, barebones=True
)
assert type(pickle.loads(pickle.dumps(trainer.strategy))) is type(trainer.strategy)
with trainer.init_module():
    model = Model()
built = type(model.layers[0].weight).__name__
trainer.fit(model, torch.utils.data.DataLoader(inputs, 8 // trainer.world_size))
if trainer.is_global_zero:
    print("RESULT", built, trainer.world_size, model.layers(inputs).mean().item())
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    (path := tmp_path_factory.mktemp("launch") / "train.py").write_text(SCRIPT)
    return path


def launch(script, *arguments, launcher=(), environments=({},)):
    common = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, script, *map(str, arguments)]
    processes = [
        subprocess.Popen(command, cwd=script.parent, env=common | extra, stdout=subprocess.PIPE, text=True)
        for extra in environments
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    built, size, value = outputs[0].split("RESULT")[1].split()
    return built, int(size), pytest.approx(float(value), rel=1e-4)


@pytest.fixture(scope="module")
def ddp(script):
    return launch(script, "lightning.pytorch", "ddp", 2, 1)[2].expected


@pytest.mark.parametrize(
    ("namespace", "name"), [("lightning.pytorch", "zero3"), ("pytorch_lightning", "zero3_offload")]
)
def test_lightnings_own_launcher(script, ddp, namespace, name):
    assert launch(script, namespace, name, 2, 1) == ("ShardedTensor", 2, ddp)


def test_torchrun(script, ddp):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    assert launch(script, "lightning.pytorch", "zero3_offload", 2, 1, launcher=torchrun) == ("ShardedTensor", 2, ddp)


def test_slurm_on_two_nodes(script, ddp):
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "2", "SLURM_JOB_NAME": "test"}
    tasks = [job | {"SLURM_PROCID": node, "SLURM_NODEID": node, "SLURM_LOCALID": "0"} for node in "01"]
    assert launch(script, "lightning.pytorch", "zero3_offload", 1, 2, environments=tasks) == ("ShardedTensor", 2, ddp)


def shared_files():
    """But for `multiprocessing`'s semaphores, which other tests make meanwhile and this script does not."""
    return {name for name in os.listdir("/dev/shm") if not name.startswith("sem.mp-")}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"FAILING_RANK": "1"}, "rank 1 failed with KeyError: 'the real cause'"),
        ({"FAILING_RANK": "0", "KILLED": "1"}, "rank 0 has ended without an error"),
    ],
)
def test_a_failed_rank_ends_every_process_and_leaves_no_file(script, fault, cause):
    before = shared_files(), set(os.listdir(script.parent))
    command = [sys.executable, script, "lightning.pytorch", "zero3_offload", "2", "1"]
    # This returns only when every process has closed the pipes.
    result = subprocess.run(command, cwd=script.parent, env=os.environ | fault, capture_output=True, text=True)
    assert time.time() - float(result.stdout.split("FAILING")[1].split()[0]) < 30
    assert result.returncode != 0 and cause in result.stderr
    assert (shared_files(), set(os.listdir(script.parent))) == before


@pytest.mark.parametrize("first", ["lightning_zero3", "lightning"])
def test_importing_the_package_registers_the_names_where_the_start_up_hook_did_not_run(first):
    code = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if not hasattr(f, 'registers_lightning_zero3')]\n"
        f"import {first}, lightning, lightning_zero3\n"
        "print(type(lightning.Trainer(strategy='zero3_offload', accelerator='cpu').strategy).__name__)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split() == [
        "Zero3Strategy"
    ]


IN_ONE_PROCESS = """
import sys
if __name__ == "__main__" and sys.argv[1] == "notebook":
    sys.ps1 = ">>> "
import lightning as L, lightning_zero3, torch

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))

    def training_step(self, inputs):
        return (self.layers(inputs) - 1).square().mean()

    def validation_step(self, inputs):
        self.log("error", self.training_step(inputs), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02, eps=1e-2)

def fit(strategy, devices):
    L.seed_everything(0)
    inputs = torch.randn(8, 8)
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=devices, max_epochs=2, barebones=True)
    with trainer.init_module():
        model = Model()
    trainer.fit(model, torch.utils.data.DataLoader(inputs, 8 // devices))
    return model.layers(inputs)

def by_hand(fabric):
    L.seed_everything(0)
    inputs, model = torch.randn(8, 8), Model()
    model, optimizer = fabric.setup(model, model.configure_optimizers())
    for _ in range(2):
        optimizer.zero_grad()
        fabric.backward(model.training_step(inputs.chunk(2)[fabric.global_rank]))
        optimizer.step()
    return model.layers(inputs).detach().tolist()

if __name__ == "__main__":
    if sys.argv[1] == "notebook":
        results = [fit("zero3_offload", 2), fit("zero3_offload", 1), fit("zero3", 2)]
        results.append(torch.tensor(L.Fabric(strategy="zero3_offload", accelerator="cpu", devices=2).launch(by_hand)))
    else:
        results = [fit(lightning_zero3.Zero3Strategy(start_method="spawn", chunk_size=64), 2)]
    torch.testing.assert_close(results, [fit("auto", 1)] * len(results))
    print("SAME")
"""


@pytest.mark.parametrize("mode", ["notebook", "spawn"])
def test_the_trained_weights_come_back_from_forked_and_spawned_ranks(tmp_path, mode):
    (path := tmp_path / "train.py").write_text(IN_ONE_PROCESS)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, path, mode], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout.split()[-1:] == ["SAME"], result.stderr
