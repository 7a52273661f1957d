"""Offset arithmetic, on seeded random sizes that include 0, 1, fewer than the ranks, and over 32 bits."""

import random
from itertools import pairwise

import pytest
import torch

from lightning_zero3.tensor.layout import ALIGNMENT_NUMEL, Layout, Span, is_dense, only_padding_between, pack, runs_of


def sizes(rng):
    return [rng.choice([0, 1, 2, 35, 36, 63, 64, 65, rng.randrange(5000), 2**33 + 1]) for _ in range(rng.randrange(9))]


@pytest.mark.parametrize("seed", range(20))
def test_every_element_has_exactly_one_owner(seed):
    rng = random.Random(seed)
    for _ in range(50):
        numels, ranks = sizes(rng), rng.choice([1, 2, 3, 5, 8, 100])
        layout = Layout.of(numels, ranks)
        assert [span.numel for span in layout.spans] == numels
        assert all(first.stop <= second.start for first, second in pairwise(layout.spans))
        assert all(only_padding_between(*pair) for pair in pairwise(layout.spans))
        assert 0 < layout.whole.numel <= sum(numels) + (len(numels) + ranks) * ALIGNMENT_NUMEL
        for span in layout.spans:
            assert span.start % ALIGNMENT_NUMEL == 0 and span.stop <= layout.whole.stop
            covered = 0
            for rank in range(ranks):
                in_shard, in_span = layout.piece(span, rank)
                assert (
                    in_shard.numel == in_span.numel >= 0 and 0 <= in_shard.start <= in_shard.stop <= layout.shard_numel
                )
                if in_span.numel:
                    assert (
                        in_span.start == covered and layout.shard(rank).start + in_shard.start == span.start + covered
                    )
                    covered = in_span.stop
            assert covered == span.numel


@pytest.mark.parametrize("seed", range(20))
def test_chunks_keep_the_order_and_the_limit(seed):
    rng = random.Random(seed)
    numels, limit = sizes(rng), rng.choice([0, 1, 64, 200, 10**12])
    chunks = pack(numels, limit)
    assert [index for chunk in chunks for index in chunk] == list(range(len(numels)))
    assert all(len(chunk) == 1 or 0 <= sum(numels[index] for index in chunk) <= limit for chunk in chunks)


def test_tiles_cover_a_span():
    assert list(Span(3, 10).tiles(3)) == [(3, 6), (6, 9), (9, 10)]
    assert list(Span(3, 3).tiles(3)) == []


def test_density():
    base = torch.empty(4, 6, 1)
    for tensor in (base, base.permute(2, 1, 0), base[1:3], base[:0, ::2], base[0, 0, 0]):
        assert is_dense(tensor.shape, tensor.stride())
    for tensor in (base[:, :3], base[::2], base.expand(4, 6, 2)):
        assert not is_dense(tensor.shape, tensor.stride())


@pytest.mark.parametrize("seed", range(20))
def test_runs_are_the_longest_that_have_one_kind_and_no_stranger(seed):
    rng = random.Random(seed)
    layout = Layout.of([rng.randrange(1, 200) for _ in range(rng.randrange(30))], 1)
    chosen = [index for index in range(len(layout.spans)) if rng.random() < 0.8]
    spans, kinds = [layout.spans[index] for index in chosen], [rng.random() < 0.2 for _ in chosen]
    runs = runs_of(spans, kinds)
    assert [index for run, _ in runs for index in chosen[run]] == chosen
    for run, covered in runs:
        assert len(set(kinds[run])) == 1
        assert [span for span in layout.spans if span.overlap(covered).numel] == spans[run]
    for run, _ in runs[1:]:
        assert kinds[run.start] != kinds[run.start - 1] or chosen[run.start] > chosen[run.start - 1] + 1
