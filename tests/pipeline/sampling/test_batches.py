"""The order of the seeds, which no worker holds whole."""

import functools

import pytest
import torch

from partitioning.formats.types import NODE_TYPE
from pipeline.runtime.hashing import permute
from pipeline.sampling.batches import Batches
from pipeline.sampling.samplers import KeyedSampler
from pipeline.stores import Seeds
from tests.pipeline.helpers import store_of
from tests.worker_group import on_worker_group


@pytest.mark.parametrize("count", [1, 2, 5, 16, 17, 1000, 4097])
def test_a_permutation_can_be_taken_in_parts(count):
    whole = permute(torch.arange(count), count, 7)
    assert sorted(whole.tolist()) == list(range(count))
    assert torch.equal(permute(torch.arange(count // 2, count), count, 7), whole[count // 2 :])


def test_any_two_seeds_share_a_batch_as_often_as_by_chance():
    batches = torch.stack([permute(torch.arange(40), 40, key) // 10 for key in range(400)])
    together = (batches[:, :, None] == batches[:, None]).sum(0)[~torch.eye(40, dtype=torch.bool)]
    assert (together - 400 * 9 / 39).abs().max() < 42  # five standard deviations
    assert (torch.nn.functional.one_hot(batches).sum(0) - 100).abs().max() < 44


def local_batches(bounds):
    store = store_of(KeyedSampler, [[]], torch.zeros(1, 1))
    nodes = 3 * torch.arange(*bounds[(rank := store.books[NODE_TYPE].group.rank) : rank + 2])
    batches = Batches(store, Seeds(NODE_TYPE, nodes, labels=-nodes), 32, ("test",), shuffle=True)
    assert torch.equal(batches.seeds.known_labels, -batches.seeds.nodes)
    return [(batch.seeds.nodes.tolist(), batch.global_size) for batch in map(batches.__getitem__, range(len(batches)))]


def test_three_workers_share_the_batches_of_one_evenly_whoever_owns_the_seeds():
    with on_worker_group(3) as group:
        steps = list(zip(*group.run(functools.partial(local_batches, [0, 90, 90, 100])), strict=True))
    for parts, (whole, size) in zip(steps, local_batches([0, 100]), strict=True):
        assert [node for nodes, _ in parts for node in nodes] == whole
        assert {(len(nodes) - size // 3 in (0, 1), each) for nodes, each in parts} == {(True, len(whole))}
