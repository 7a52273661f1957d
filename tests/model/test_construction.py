"""Parameters are sharded as they are made, and get the values that they would without us."""

import contextlib
import copy
import io
import tempfile
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

from lightning_zero3.model import progress
from lightning_zero3.model.packing import model_bytes
from lightning_zero3.tensor.sharded import ShardedTensor
from tests.support.oracle import STARVED, WIDTH, Program, assert_matches_ddp, block, make_trainer, see

SPILLING = STARVED | {"host_memory": "1kB", "nvme_path": tempfile.gettempdir()}


class Built(Program):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        if self.net is None:
            self.build()
            see("random state", torch.rand(1))

    def build(self):
        self.net = nn.Sequential(block(), block(), block())


class Initialised(Built):
    def build(self):
        super().build()
        self.net.append(copy.deepcopy(self.net[0]))
        for layer in self.net:
            nn.init.trunc_normal_(layer[0].weight, std=0.3)
            layer[2].weight.data = layer[2].weight.data * 0.5
        nn.init.orthogonal_(self.net[0][2].weight)
        self.net[1][2].bias = self.net[0][2].bias
        nn.utils.parametrizations.weight_norm(self.net[1][0])
        nn.utils.spectral_norm(self.net[2][0])
        self.net.double().float()


class FilledThroughAnOldName(Built):
    def build(self):
        values = torch.empty(WIDTH, WIDTH)
        first = nn.Linear(WIDTH, WIDTH)
        first.weight = nn.Parameter(values)
        super().build()
        values.normal_(std=0.3)
        self.net.insert(0, first)


class SeededByRank(Built):
    def build(self):
        torch.manual_seed(self.global_rank)
        super().build()
        nn.init.normal_(self.net[0][0].weight)


class LoadedOnRankZero(Built):
    def build(self):
        super().build()
        if self.trainer.is_global_zero:
            self.net.load_state_dict({name: value.sin() for name, value in self.net.state_dict().items()})
        else:
            nn.init.ones_(self.net[0][0].weight)


class KeptOutsideTheModule(Built):
    def build(self):
        super().build()
        self.outside, self.view = [copy.deepcopy(self.net)], self.net[0][0].weight.detach()[1]

    def on_train_end(self):
        see("view", self.view)

    def on_fit_end(self):
        if self.trainer.is_global_zero:
            see("copy", self.outside[0][0][0].weight)


class FilledInAnOrderOfEachRanksOwn(Built):
    def build(self):
        layers = [nn.Linear(WIDTH, WIDTH, bias=False, device="meta") for _ in range(8)]
        for index in range(8)[:: -1 if self.global_rank else 1]:
            layers[index].weight = nn.Parameter(torch.eye(WIDTH) + index / 50)
        self.outside, self.net = [nn.Sequential(*layers)], block()

    def on_fit_end(self):
        see("outside", torch.stack([layer.weight for layer in self.outside[0]]))


def test_ranks_may_fill_layers_in_different_orders(ranks):
    assert_matches_ddp(ranks(2), FilledInAnOrderOfEachRanksOwn.main, STARVED, max_epochs=1)


class InInitModule(Initialised):
    @classmethod
    def main(cls, trainer):
        chosen = trainer()
        with chosen.init_module():
            (model := cls()).configure_model()
        nn.init.uniform_(model.net[0][0].bias)
        chosen.fit(model)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "program", [Initialised, FilledThroughAnOldName, SeededByRank, LoadedOnRankZero, KeptOutsideTheModule, InInitModule]
)
def test_the_weights_are_those_of_ddp(ranks, program, size):
    assert_matches_ddp(ranks(size), program.main, STARVED, SPILLING, max_epochs=1)


def _most_bytes_held_whole():
    class Deep(Built):
        most = 0

        def build(self):
            self.net = nn.Sequential()
            for _ in range(30):
                self.net.append(block())
                whole = sum(p.nbytes for p in self.parameters() if not isinstance(p, ShardedTensor))
                self.most = max(self.most, whole)

    make_trainer({"chunk_size": 1000}, max_steps=1).fit(model := Deep())
    return model.most / sum(parameter.nbytes for parameter in model.parameters())


def test_no_rank_holds_the_whole_model(ranks):
    assert max(ranks(2).run(_most_bytes_held_whole)) < 0.1


class Wide(Built):
    """Notes the most host memory that its weights take on this rank while it is built."""

    most_bytes = 0

    def build(self):
        self.net = nn.Sequential(nn.Linear(WIDTH, 128))
        for _ in range(40):
            self.net.append(self.layer())
            self.most_bytes = max(self.most_bytes, model_bytes(self).reclaimable)
        self.net.append(nn.Linear(128, WIDTH))

    def layer(self):
        return nn.Linear(128, 128).requires_grad_(False)

    def on_train_end(self):
        self.usage = getattr(self.trainer.strategy, "memory_usage", dict)()


def _built_within(budget_bytes):
    options = SPILLING | {"host_memory": budget_bytes, "chunk_size": 20_000}
    make_trainer(options, max_steps=1).fit(model := Wide())
    return model.most_bytes, model.usage["disk"]["weights"]


@pytest.mark.parametrize("size", [1, 2])
def test_a_model_beyond_the_hosts_budget_is_built_on_disk(ranks, size):
    budget_bytes, layer_bytes = 500_000, 128 * 129 * 4
    for most_bytes, on_disk in ranks(size).run(_built_within, budget_bytes):
        assert most_bytes < budget_bytes / size + 2 * layer_bytes and on_disk > 40 * layer_bytes - budget_bytes


class FromFiles(Wide):
    """Each rank has a file of its own, and edits a weight. It saves over that file later."""

    def layer(self):
        from safetensors.torch import load_file, save_file

        self.path = f"{self.trainer.default_root_dir}/{self.global_rank}-{len(self.net)}.safetensors"
        save_file({"weight": torch.eye(128) + 0.01 * self.global_rank * torch.ones(128, 128)}, self.path)
        layer = nn.Linear(128, 128, bias=False, device="meta")
        layer.weight = nn.Parameter(load_file(self.path)["weight"], requires_grad=False)
        return layer

    def build(self):
        from safetensors.torch import load_file

        super().build()
        self.net[3].weight.mul_(0.5)
        see("file", load_file(self.path.replace("-40.", "-3."))["weight"])

    def on_train_start(self):
        for index in range(1, 41) if isinstance(self.net[1].weight, ShardedTensor) else ():
            open(self.path.replace("-40.", f"-{index}."), "wb").close()


@pytest.mark.parametrize("size", [1, 2])
def test_weights_from_a_file_are_rank_0s_and_do_not_depend_on_it_later(ranks, size):
    assert_matches_ddp(ranks(size), FromFiles.main, STARVED, SPILLING, max_steps=2, limit_val_batches=0)


def _host_bytes_for_files(folder):
    make_trainer(STARVED, max_steps=1, default_root_dir=folder).fit(model := FromFiles())
    return model.most_bytes


def test_weights_stay_in_their_file_while_the_model_is_built(ranks, tmp_path):
    assert max(ranks(2).run(_host_bytes_for_files, tmp_path)) < 128 * 128 * 4


def _shown_with_a_delay_of(seconds):
    with patch.object(progress, "DELAY_S", seconds), contextlib.redirect_stderr(io.StringIO()) as shown:
        make_trainer({"chunk_size": 20_000}, max_steps=1).fit(Wide())
    return [words in shown.getvalue() for words in ("Building the model", "Sharding the weights: 100%")]


def test_only_a_long_set_up_shows_progress_and_only_on_rank_0(ranks):
    assert ranks(2).run(_shown_with_a_delay_of, 0) == [[True, True], [False, False]]
    assert ranks(2).run(_shown_with_a_delay_of, 100) == [[False, False]] * 2


class Pretrained(Built):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def build(self):
        from transformers import GPT2ForSequenceClassification

        self.net = GPT2ForSequenceClassification.from_pretrained(self.folder, num_labels=3, pad_token_id=0).train()
        self.net.resize_token_embeddings(40, mean_resizing=False)

    def error(self, inputs):
        return self.net((inputs.abs() * 9).long() % 40, labels=(inputs[:, 0] > 0).long()).loss

    def on_train_end(self):
        from safetensors.torch import load_file

        self.net.save_pretrained(folder := f"{self.trainer.default_root_dir}/{self.global_rank}")
        if self.trainer.is_global_zero:
            for name, value in sorted(load_file(f"{folder}/model.safetensors").items()):
                see(f"saved {name}", value)


def fit_pretrained(folder, trainer):
    trainer(max_epochs=1).fit(Pretrained(folder))


def test_from_pretrained_with_a_new_head_and_save_pretrained(ranks, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=30, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    assert_matches_ddp(ranks(2), partial(fit_pretrained, tmp_path), STARVED)


class Name(str):
    """Hashes differently on each rank, as strings do. The tests' ranks may share one seed."""

    def __hash__(self):
        return hash((str(self), torch.distributed.get_rank()))


def fit_with_missing_layers(folder, trainer):
    from transformers import GPT2ForSequenceClassification as Model

    def make(model, missing_keys, *args, real=Model._move_missing_keys_from_meta_to_device):
        real(model, set(map(Name, missing_keys - model.all_tied_weights_keys.keys())), *args)

    with patch("transformers.PreTrainedModel._move_missing_keys_from_meta_to_device", make):
        fit_pretrained(folder, trainer)


def test_from_pretrained_makes_missing_weights_in_one_order(ranks, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=30, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    config.n_layer = 3
    config.save_pretrained(tmp_path)
    assert_matches_ddp(ranks(2), partial(fit_with_missing_layers, tmp_path), STARVED)
