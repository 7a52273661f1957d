import random
from dataclasses import dataclass

import pytest
import torch

from lightning_zero3.planning.demand import Demand, size_of
from lightning_zero3.planning.plan import Claim, count_kept


def test_as_many_groups_are_kept_as_fit_and_more_only_for_the_hosts_sake():
    rng = random.Random(0)
    for _ in range(2000):
        claims = [Claim(14 * n, 0, rng.choice([0, 2 * n])) for n in rng.choices(range(9), k=rng.randrange(8))]
        device, host = rng.randrange(-20, 500), rng.choice([10**6, rng.randrange(400)])

        def fits(count, claims=claims, device=device):
            return sum(c.nbytes for c in claims[:count]) + sum(c.cached_if_offloaded for c in claims[count:]) <= device

        counts = range(len(claims) + 1)
        least = min(count for count in counts if sum(claim.nbytes for claim in claims[count:]) <= host)
        assert count_kept(claims, device, host) == max(least, *filter(fits, counts), 0)


@dataclass
class Padded:
    tokens: torch.Tensor
    owner: object = None


class Dotted(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ((torch.ones(4, 9), 3), (36, 4, 9, 0)),
        ({"ids": torch.ones(2, 5), "images": [torch.ones(3, 2, 7).numpy()]}, (52, 3, 5, 7)),
        (["some", "longer text"], (15, 11, 0, 0)),
        ([[1, 2, 3], [4]], (4, 3, 0, 0)),
        (Padded(torch.ones(2, 3), torch.nn.Linear(50, 50)), (6, 2, 3, 0)),
        ([Dotted(ids=torch.ones(2, 3), none=[])], (6, 2, 3, 0)),
        (iter([torch.ones(3)]), (0, 0, 0, 0)),
    ],
)
def test_the_size_of_a_batch(batch, size):
    assert size_of(batch) == size


def test_a_batch_that_refers_to_itself_has_a_size():
    batch = Padded(None)
    batch.owner = [batch, batch]
    assert size_of(batch) == (0, 0, 0, 0)


def test_a_batch_is_familiar_only_if_one_of_its_stage_was_as_large_in_every_way():
    demand = Demand()
    assert not demand.begin("train", (64, 8, 8), level=10)
    demand.observe(20, by_batch=True)
    assert not demand.begin("train", (64, 8, 8), level=10)  # The first was skipped.
    demand.observe(110, by_batch=True)
    demand.complete()
    assert demand.begin("train", (16, 2, 8), level=30) and demand.nbytes == 130
    assert not demand.begin("validate", (16, 2, 8), level=10)
    assert not demand.begin("train", (64, 2, 32), level=10) and demand.nbytes == 410
    demand.observe(150, by_batch=True)
    demand.end_step()
    assert demand.nbytes == 150


def test_a_rare_peak_is_forgotten_but_its_batch_is_not():
    demand = Demand()
    for size, peak in [(1, 100), (8, 900)] + [(1, 100)] * 50:
        demand.begin("train", (size,), level=0)
        demand.observe(peak, by_batch=True)
        demand.complete()
        demand.observe(120, by_batch=False)
        demand.end_step()
    assert demand.nbytes == 120
    assert demand.begin("train", (7,), level=0) and demand.nbytes == 900
