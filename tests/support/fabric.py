"""The oracle's counterpart for Fabric, and a training loop to give it."""

from pathlib import Path

import lightning as L
import torch
from lightning.fabric.accelerators import CUDAAccelerator
from lightning.fabric.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_zero3 import Zero3FabricStrategy
from tests.support import oracle
from tests.support.oracle import DDP, WIDTH, common_folder, see
from tests.support.ranks import DEVICE, ON_GPU


class SharedCard(CUDAAccelerator):
    parse_devices = staticmethod(int)
    get_parallel_devices = staticmethod(lambda count: [DEVICE] * count)


def observe(main, options, **settings):
    """`main` gets a function that launches a Fabric, and a folder."""
    oracle._seen.clear()
    made = []

    def launch(options=options):
        strategy = DDPStrategy() if options is DDP else Zero3FabricStrategy(**options)
        devices, accelerator = torch.distributed.get_world_size(), SharedCard() if ON_GPU else "cpu"
        made.append(fabric := L.Fabric(accelerator=accelerator, strategy=strategy, devices=devices, **settings))
        fabric.launch()
        L.seed_everything(0, verbose=False)
        return fabric

    with common_folder() as folder:
        main(launch, Path(folder))
        for fabric in made:
            fabric.strategy.teardown()
    return list(oracle._seen)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.02, eps=1e-2)


def batches(fabric):
    data = torch.randn(16 * fabric.world_size, WIDTH, generator=torch.Generator().manual_seed(1))
    return fabric.setup_dataloaders(DataLoader(data, batch_size=4))


def train(fabric, model, optimizer, **clipping):
    for index, inputs in enumerate(batches(fabric)):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(loss := (model(inputs) - inputs.flip(1)).square().mean())
        see("loss", loss)
        if index % 2:
            see("norm", fabric.clip_gradients(model, optimizer, **clipping) if clipping else None)
            optimizer.step()
            optimizer.zero_grad()
    for name, value in model.state_dict().items():
        see(name, value)
