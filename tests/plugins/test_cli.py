"""The stock LightningCLI, in both namespaces."""

import contextlib
import inspect
import io
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import pytest

from lightning_zero3 import Zero3Strategy
from tests.support.commands import cli

NAMESPACES = [("lightning.pytorch", "lightning_zero3"), ("pytorch_lightning", "lightning_zero3.pytorch_lightning")]
CLEAN = "offload_optimizer: cpu\nhost_memory: 40000000000\ndevice_memory: 42949672960\nauto_lr_find: false"
TYPED = "offload_optimizer: CPU  # typed\nhost_memory: 4e10\ndevice_memory: 40 GiB\nauto_lr_find: 'False'"


def config(package, arguments):
    lines = "".join(f"      {line}\n" for line in arguments.splitlines())
    return f"trainer:\n  strategy:\n    class_path: {package}.Zero3Strategy\n    init_args:\n{lines}"


def printed(namespace, *arguments, run=False):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(text), pytest.raises(SystemExit):
        cli(namespace, *arguments, run=run)
    return text.getvalue()


def _fit_and_fit_the_saved_config(namespace, package, folder):
    quiet = ["--trainer.max_steps=2", "--trainer.devices=1", "--trainer.enable_progress_bar=false"]
    quiet.append(f"--trainer.default_root_dir={folder}")
    monitor = f"--trainer.callbacks+={package}.Zero3Monitor"
    (path := folder / "a.yaml").write_text(config(package, TYPED + "\ntimeout: 90\nnvme_path: [/tmp, /var/tmp]"))
    named = cli(namespace, "fit", "--trainer.strategy=zero3_offload", *quiet, run=True).trainer
    first = cli(namespace, "fit", "--config", path, monitor, *quiet, run=True).trainer
    again = cli(namespace, "fit", "--config", Path(first.log_dir, "config.yaml"), run=True).trainer
    assert {type(trainer.strategy) for trainer in (named, first, again)} == {import_module(package).Zero3Strategy}
    assert named.global_step == again.global_step == 2
    assert again.strategy._engine.options == first.strategy._engine.options != named.strategy._engine.options
    assert again.strategy._engine.timeout == timedelta(seconds=90)


@pytest.mark.parametrize(("namespace", "package"), NAMESPACES)
def test_the_name_and_the_class_train_and_the_saved_config_runs_again(ranks, tmp_path, namespace, package):
    ranks(1).run(_fit_and_fit_the_saved_config, namespace, package, tmp_path)


@pytest.mark.parametrize(("namespace", "package"), NAMESPACES)
def test_a_config_as_windows_saves_it_or_as_it_is_printed(tmp_path, namespace, package):
    (clean := tmp_path / "clean.yaml").write_text(config(package, CLEAN))
    (typed := tmp_path / "typed.yaml").write_bytes(config(package, TYPED).replace("\n", "\r\n").encode("utf-8-sig"))
    (again := tmp_path / "again.yaml").write_text(printed(namespace, "--config", typed, "--print_config"))
    wanted, *others = (cli(namespace, "--config", path).trainer.strategy for path in (clean, typed, again))
    assert [other._engine.options for other in others] == [wanted._engine.options] * 2
    assert [other._rate_finder._wish for other in others] == [False] * 2


def test_help_gives_the_meaning_of_each_argument():
    text = " ".join(printed("lightning.pytorch", "--trainer.strategy.help=lightning_zero3.Zero3Strategy").split())
    for name in inspect.signature(Zero3Strategy).parameters:
        meaning = Zero3Strategy.__doc__.split(f" {name}: ")[1].split()[:3]
        assert " ".join(meaning) in text.split(f"--trainer.strategy.{name} ")[-1].split("(type:")[0]


@pytest.mark.parametrize(("namespace", "package"), NAMESPACES)
@pytest.mark.parametrize("key", ["offload_optimzer", "Offload_Optimizer", "offload-optimizer"])
def test_a_misspelt_key_is_named(tmp_path, namespace, package, key):
    (path := tmp_path / "a.yaml").write_text(config(package, f"{key}: cpu"))
    flags = [f"--trainer.strategy={package}.Zero3Strategy", f"--trainer.strategy.{key}=cpu"]
    for arguments in (["fit", "--config", path], ["fit", *flags]):
        assert f"'{key}' is not accepted" in printed(namespace, *arguments, run=True)
    with pytest.raises(TypeError, match=f"no argument '{key}'. Did you mean 'offload_optimizer'"):
        import_module(package).Zero3Strategy(**{key: "cpu"})
