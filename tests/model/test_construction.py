"""Parameters are sharded as they are made, and get the values that they would without us."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from lightning_zero3.tensor.sharded import ShardedTensor
from tests.support.oracle import STARVED, WIDTH, Program, assert_matches_ddp, block, make_trainer, see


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
    assert_matches_ddp(ranks(size), program.main, STARVED, max_epochs=1)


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
