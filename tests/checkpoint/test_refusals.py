"""A checkpoint that is damaged or does not fit is refused on every rank, and what DDP loads still loads."""

import random
from functools import partial

import pytest
import torch
from torch import nn

from lightning_zero3.checkpoint import matching, reading
from tests.support.oracle import CROWDED, assert_matches_ddp, observe
from tests.support.resuming import Resumable, edited, refusal, save_after_fit


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    ranks(2).run(observe, partial(save_after_fit, path := tmp_path_factory.mktemp("saved") / "a.ckpt"), CROWDED)
    return path


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["state_dict"]["net.2.weight"].numpy().tobytes()) + 9] ^= 1
    return content


@pytest.mark.parametrize(
    "damage", [flip_a_weight, lambda path: path.read_bytes()[:-200], lambda _: b""], ids=["bit", "cut", "empty"]
)
def test_a_damaged_file_is_refused_on_every_rank(ranks, saved, tmp_path, damage):
    (path := tmp_path / "bad.ckpt").write_bytes(damage(saved))
    for kind, message, same, _ in ranks(2).run(refusal, path):
        assert kind is RuntimeError and f"{path} is truncated or corrupt" in message and same


def test_a_file_that_one_rank_lacks_is_refused_on_all(ranks, saved, tmp_path):
    (tmp_path / "0.ckpt").write_bytes(saved.read_bytes())
    for kind, message, same, _ in ranks(2).run(refusal, tmp_path / "{rank}.ckpt"):
        assert kind is FileNotFoundError and "1.ckpt" in message and same


def test_no_flipped_bit_or_cut_loads_as_other_values(saved, tmp_path):
    content, rng, path, refused = saved.read_bytes(), random.Random(0), tmp_path / "bad.ckpt", 0
    wanted = torch.load(saved)
    for _ in range(150):
        damaged, place = bytearray(content), rng.randrange(len(content))
        damaged[place] ^= 1 << rng.randrange(8)
        path.unlink(missing_ok=True)
        path.write_bytes(damaged if rng.random() < 0.8 else content[:place])
        try:
            loaded = reading.load(path, True)
        except RuntimeError as error:
            refused += 1
            assert str(path) in str(error)
        else:  # Padding, or a date.
            for part in (lambda whole: whole["state_dict"], lambda whole: whole["optimizer_states"][0]["state"]):
                torch.testing.assert_close(part(loaded), part(wanted), rtol=0, atol=0)
    assert refused > 75


@pytest.mark.parametrize("form", ["before zips", "no checksums"])
def test_torchs_other_files_load(tmp_path, form):
    torch.serialization.set_crc32_options(form != "no checksums")
    try:
        torch.save(
            {"state_dict": torch.arange(3)}, tmp_path / "a", _use_new_zipfile_serialization=form != "before zips"
        )
    finally:
        torch.serialization.set_crc32_options(True)
    weights_only = form != "before zips" or torch.__version__ < "2.15"  # 2.16 itself refuses that form.
    assert reading.load(tmp_path / "a", weights_only)["state_dict"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("edit", "strict", "cause"),
    [
        (lambda weights, _: weights.pop("tied.bias"), True, 'Missing key(s) in state_dict: "tied.bias"'),
        (lambda weights, _: weights.update(more=torch.ones(1)), True, 'Unexpected key(s) in state_dict: "more"'),
        (lambda weights, _: weights.update({"tied.bias": torch.ones(2)}), False, "size mismatch for tied.bias: (2,)"),
    ],
)
def test_other_weights_are_refused_before_any_is_overwritten(ranks, saved, tmp_path, edit, strict, cause):
    for kind, message, same, _ in ranks(2).run(refusal, edited(saved, tmp_path, edit), strict):
        assert kind is RuntimeError and "edited.ckpt" in message and cause in message and same


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda _, state: state["param_groups"][0]["params"].pop(), "the sizes [6], and the optimizer's [7]"),
        (lambda _, state: state["param_groups"][0].pop("betas"), 'no "betas"'),
        (lambda _, state: state["state"][3].pop("exp_avg_sq"), 'net.2.bias has no "exp_avg_sq"'),
        (lambda _, state: state["state"][3].update(exp_avg=torch.ones(2)), "exp_avg of net.2.bias has the shape (2,)"),
    ],
)
def test_other_optimizer_state_is_refused_before_any_is_overwritten(ranks, saved, tmp_path, edit, cause):
    for kind, message, _, no_state in ranks(2).run(refusal, edited(saved, tmp_path, edit)):
        assert kind is ValueError and "edited.ckpt" in message and cause in message and no_state


class Lenient(Resumable):
    strict_loading = False

    def on_load_checkpoint(self, checkpoint):
        weights, optimizer = checkpoint["state_dict"], checkpoint["optimizer_states"][0]
        weights["more"] = weights.pop("tied.bias")
        weights["net.0.weight"].data.mul_(0.5)  # In the mapped file, and read twice, since it is tied.
        optimizer["state"][0]["exp_avg"].numpy()[:] *= 3
        del optimizer["state"][1], optimizer["param_groups"][0]["maximize"]  # As from an older torch.


def resume_leniently(path, trainer):
    trainer(max_epochs=5).fit(Lenient(), ckpt_path=path)


def test_an_edited_checkpoint_loads_as_under_ddp(ranks, saved):
    assert_matches_ddp(ranks(2), partial(resume_leniently, saved), CROWDED)


def renaming():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_load_state_dict_pre_hook(lambda _, state, *__: state.update({"0.bias": state.pop("0.old")}))
    return model


def forgiving():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    return model


class Overriding(nn.Linear):
    def load_state_dict(self, state_dict, strict=True):
        return super().load_state_dict(state_dict, strict=False)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.zeros(()))
        self.register_buffer("passing", torch.ones(1), persistent=False)
        self.register_module("absent", None)

    def get_extra_state(self):
        return "text"

    def set_extra_state(self, state):
        pass


WEIGHT, ROW = torch.ones(2, 2), torch.ones(2)
NORM = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), ROW)


@pytest.mark.parametrize(
    ("build", "state", "loads"),
    [
        (renaming, {"0.weight": WEIGHT, "0.old": ROW}, True),
        (renaming, {"0.weight": WEIGHT, "0.old": ROW, "1.weight": WEIGHT}, False),
        (forgiving, {"0.weight": WEIGHT}, True),
        (forgiving, {"0.weight": ROW}, False),
        (partial(Overriding, 2, 2), {}, True),
        (partial(nn.LazyLinear, 2), {"weight": WEIGHT, "bias": ROW}, True),
        (partial(nn.BatchNorm1d, 2), NORM, True),
        (partial(nn.BatchNorm1d, 3), NORM, False),
        (partial(nn.Linear, 2, 2), {"weight": WEIGHT, "bias": None}, False),
        (Odd, {"scalar": torch.ones(1), "_extra_state": "text", "absent.weight": ROW}, True),
        (Odd, {"scalar": torch.ones(())}, False),
        (Odd, {"scalar": torch.ones(()), "_extra_state": "text", "passing": torch.ones(1)}, False),
    ],
)
def test_the_check_agrees_with_torch(build, state, loads):
    for load in (lambda: matching.check_module(build(), state, True, "a.ckpt"), lambda: build().load_state_dict(state)):
        try:
            load()
        except RuntimeError:
            assert not loads
        else:
            assert loads
