"""A Fabric program gives what it gives under DDP."""

import atexit
import copy
import io
import sys
from functools import partial
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
from lightning.fabric.plugins import MixedPrecision
from torch import nn

from tests.support.cards import RestlessCard, planning_on
from tests.support.fabric import adamw, batches, observe, train
from tests.support.oracle import CROWDED, DDP, OFFLOADED, ON_DEVICE, WIDTH, assert_same, block, see
from tests.support.ranks import DEVICE

ON_DISK = {"offload_parameters": "nvme", "offload_optimizer": "nvme", "nvme_path": "/var/tmp"}


def assert_matches_ddp(pool, main, *all_options, tolerance=1e-5, **settings):
    wanted = pool.run(observe, main, DDP, **settings)
    for options in all_options:
        assert_same(wanted, pool.run(observe, main, options, **settings), tolerance)


def _ordinary(launch, _):
    fabric = launch()
    with fabric.init_module():
        model = nn.Sequential(block(), nn.BatchNorm1d(WIDTH), block())
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = fabric.setup(model, optimizer, scheduler=scheduler)
    for clipping in ({"max_norm": 0.3}, {"clip_val": 0.05}, {"max_norm": 0.1, "norm_type": float("inf")}):
        train(fabric, model, optimizer, **clipping)
        scheduler.step()
    with torch.inference_mode():
        see("mean", fabric.all_reduce(model.eval()(torch.ones(1, WIDTH, device=DEVICE))))


@pytest.mark.parametrize("size", [1, 3])
def test_setup_backward_accumulation_and_clipping(ranks, size):
    assert_matches_ddp(ranks(size), _ordinary, CROWDED, ON_DEVICE, ON_DISK)


def _scaled(launch, _):
    fabric = launch()
    model = block()
    train(fabric, *fabric.setup(model, adamw(model)), max_norm=0.3)
    see("scale", fabric.strategy.precision.scaler.get_scale())


def test_a_loss_scale(ranks):
    plugin = MixedPrecision("16-mixed", DEVICE.type, torch.amp.GradScaler(DEVICE.type, 64, growth_interval=1))
    assert_matches_ddp(ranks(2), _scaled, OFFLOADED, tolerance=1e-3, plugins=plugin)  # About an fp16 spacing.


def _adversaries(launch, _):
    fabric = launch()
    teacher = fabric.to_device(block())
    generator, critic = fabric.setup_module(block()), fabric.setup_module(block(outputs=1))
    for_generator, for_critic = fabric.setup_optimizers(adamw(generator), torch.optim.Adamax(critic.parameters()))
    assert type(teacher[0].weight) is nn.Parameter and teacher[0].weight.device == DEVICE
    for inputs in batches(fabric):
        for_critic.zero_grad()
        fabric.backward(critic(torch.cat([generator(inputs).detach(), teacher(inputs).detach()])).square().mean())
        for_critic.step()
        for_generator.zero_grad()
        fabric.backward(loss := critic(generator(inputs)).mean())
        for_generator.step()
        see("loss", loss)


def _with_the_planner(*arguments):
    with planning_on(RestlessCard(30_000)):
        return observe(*arguments)


def test_two_models_with_two_optimizers(ranks):
    wanted = ranks(2).run(observe, _adversaries, DDP)
    assert_same(wanted, ranks(2).run(_with_the_planner, _adversaries, {"chunk_size": 256}))


def _compiled(launch, _):
    fabric, graphs = launch(), []
    model = torch.compile(block(), backend=lambda graph, _: graphs.append(graph) or graph)
    train(fabric, *fabric.setup(model, adamw(model)))
    see("gelus", sum("gelu" in graph.code for graph in graphs))
    see("graphs", len(graphs))
    torch.compiler.reset()


def test_a_compiled_model_is_one_graph(ranks):
    assert_same(ranks(1).run(observe, _compiled, DDP), ranks(1).run(_with_the_planner, _compiled, {}))


def _trials(launch, _):
    fabric = launch()
    for _ in range(4):
        model = block()
        model, optimizer = fabric.setup(model, adamw(model))
        train(fabric, model, optimizer)
        see("held", sum(fabric.strategy.memory_usage()["host"].values()))


def test_models_that_were_dropped_give_their_memory_back(ranks):
    held = [value for name, value in ranks(2).run(observe, _trials, OFFLOADED)[0] if name == "held"]
    assert held[-1] <= 3 * held[0] and held[-1] == held[-2]


def _resume(first, second, by_hand, launch, folder):
    def start(options):
        fabric, model = launch(options), block()
        model, optimizer = fabric.setup(model, adamw(model))
        return fabric, model, optimizer, {"model": model, "optimizer": optimizer, "epoch": 0}

    fabric, model, optimizer, state = start(first)
    train(fabric, model, optimizer)
    if second != "unbroken":
        fabric.save(folder / "a.ckpt", state | {"epoch": 1, "more": torch.ones(2)})
        fabric, model, optimizer, state = start(second)
        if by_hand:
            saved = fabric.load(folder / "a.ckpt")
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        else:
            assert list(fabric.load(folder / "a.ckpt", state)) == ["more"] and state["epoch"] == 1
    train(fabric, model, optimizer)


@pytest.mark.parametrize(
    ("first", "second", "by_hand", "precision", "tolerance"),
    [
        (OFFLOADED, ON_DISK, False, "bf16-true", 0),
        (OFFLOADED | {"state_dict_type": "sharded"}, ON_DEVICE, False, "bf16-true", 0),
        (OFFLOADED, DDP, False, "32-true", 1e-5),
        (DDP, OFFLOADED, True, "32-true", 1e-5),
    ],
)
def test_save_and_load_equal_an_unbroken_run(ranks, first, second, by_hand, precision, tolerance):
    wanted = ranks(2).run(observe, partial(_resume, first, "unbroken", False), None, precision=precision)
    resumed = ranks(2).run(observe, partial(_resume, first, second, by_hand), None, precision=precision)
    assert_same(wanted, resumed, tolerance)


def _raw_and_filtered(launch, folder):
    fabric = launch()
    model, other = fabric.setup(block()), block().state_dict()
    if fabric.is_global_zero:
        torch.save(other, folder / "raw.pt")
    fabric.barrier()
    fabric.load_raw(folder / "raw.pt", model)
    fabric.save(folder / "a.ckpt", {"model": model}, filter={"model": lambda name, _: "bias" in name})
    saved = torch.load(io.BytesIO((folder / "a.ckpt").read_bytes()))
    torch.testing.assert_close(saved, {"model": {name: other[name] for name in ("0.bias", "2.bias")}})
    with pytest.raises(RuntimeError, match="Missing key"):
        fabric.load(folder / "a.ckpt", {"model": model})
    with pytest.raises(KeyError, match="has no 'optimizer'"):
        fabric.load(folder / "a.ckpt", {"model": model, "optimizer": None})
    with pytest.raises(RuntimeError, match=r"call `fabric\.backward"):
        model(torch.ones(1, WIDTH, device=DEVICE)).sum().backward()
    with pytest.raises(TypeError, match=r"Use its `\.module`"):
        copy.deepcopy(model)


def test_raw_files_filters_and_refusals(ranks):
    ranks(2).run(observe, _raw_and_filtered, {})


def _penalised(launch, _):
    fabric, model = launch(), block()
    model, optimizer = fabric.setup(model, adamw(model))
    for inputs in batches(fabric):
        (slope,) = torch.autograd.grad(model(inputs.requires_grad_()).sum(), inputs, create_graph=True)
        fabric.backward(loss := model(inputs).mean() + slope.square().sum())
        optimizer.step()
        optimizer.zero_grad()
        see("loss", loss)


def test_a_gradient_penalty(ranks):
    assert_matches_ddp(ranks(2), _penalised, CROWDED)


def _end(fails, launch, folder):
    with patch.object(atexit, "register") as register:
        model = (fabric := launch()).setup(block())
    at_exit, *arguments = register.call_args.args
    if fails and fabric.is_global_zero:
        with pytest.raises(RuntimeError, match="rank 1 failed with KeyError: 'the real cause'"):
            fabric.barrier()
    elif fabric.is_global_zero:
        torch.save(model.state_dict(), folder / "last.pt")
    with patch.object(sys, "last_value", KeyError("the real cause") if fails else None, create=True):
        at_exit(*arguments)
    assert fails or (folder / "last.pt").exists()
    fabric.strategy._engine.has_failed = fails


def test_a_rank_stays_at_exit_while_another_reads_its_shards_and_tells_of_its_failure(ranks):
    for fails in (False, True):
        ranks(2).run(observe, partial(_end, fails), {"fetch": "all_gather"})
    ranks(2).close()  # A collective is left unfinished.


@pytest.mark.parametrize("namespace", ["lightning.fabric", "lightning_fabric"])
def test_the_names_work_in_each_namespace(namespace):
    strategy = import_module(namespace).Fabric(strategy="zero3_offload", accelerator="cpu").strategy
    assert type(strategy).__name__ == "Zero3FabricStrategy"
