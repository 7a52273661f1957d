"""Converts a config to LightningCLI's settings. Keys that have no argument of their own stay in a smaller `config`."""

from typing import Any

from lightning_zero3.compat.config.translation import Translation
from lightning_zero3.compat.config.values import plain

_TRAINERS = {"gradient_clipping": "gradient_clip_val", "gradient_accumulation_steps": "accumulate_grad_batches"}


def cli_settings(translation: Translation) -> dict[str, Any]:
    trainer = {name: translation.read[key] for key, name in _TRAINERS.items() if key in translation.read}
    if (precision := translation.precision("32-true")) != "32-true":
        trainer["precision"] = precision
    config: dict[str, Any] = {}
    for key, value in translation.read.items():
        block, _, name = key.partition(".")
        if name and block != "zero_optimization":
            value = {key: plain(item) for key, item in value.items()} if name == "params" else value
            config.setdefault(block, {})[name] = value
        elif not name and (key not in _TRAINERS or "train_batch_size" in translation.read):  # It checks the others.
            config[key] = value
    arguments = {name: value for name, value in translation.options._asdict().items() if value is not None}
    strategy = {"class_path": "lightning_zero3.Zero3Strategy", "init_args": arguments | {"config": config}}
    return {"trainer": trainer | {"strategy": strategy}}
