"""Hugging Face architectures, built from tiny configs inside `configure_model`, match DDP."""

from functools import partial

import pytest

from tests.support.hugging_face import (
    ARCHITECTURES,
    Transformer,
)
from tests.support.oracle import assert_matches_ddp


def fit(name, trainer):
    trainer(max_epochs=1, gradient_clip_val=1.0).fit(Transformer(name))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_matches_ddp(ranks, name):
    assert_matches_ddp(ranks(2), partial(fit, name), {"chunk_size": 4096, "device_memory": 16_384})
