"""The compiled kernels, the plain ones and a brute force agree. tests/gpu runs these tests on Triton's too."""

import numpy as np
import pytest
import torch

from pipeline.kernels import cpu, plain
from pipeline.kernels.plain import EdgeCursor
from tests.pipeline.helpers import adjacency_of


@pytest.fixture(params=[cpu, plain], ids=["cpu", "plain"])
def kernels(request):
    return request.param


@pytest.mark.parametrize("fanout", [1, 10, 25, 300])
def test_sample(kernels, fanout):
    degrees = torch.tensor([0, 1, fanout - 1, fanout, fanout + 1, 2 * fanout, 5000] * 4 + [0])
    indptr, first = torch.cat([degrees[:1], degrees.cumsum(0)]), 2**31 - 100
    edges = torch.arange(int(indptr[-1]), dtype=torch.int32) + 7
    for with_positions in (False, True):
        arguments = (
            first + torch.arange(len(degrees)),
            fanout,
            torch.tensor(-12345),
            first,
            indptr,
            edges,
            with_positions,
        )
        index, counts, positions = kernels.sample(*arguments)
        torch.testing.assert_close((index, counts, positions), plain.sample(*arguments), rtol=0, atol=0)
    assert torch.equal(edges[positions].long(), index)
    for row, count, degree in zip(
        (positions - indptr[:-1, None]).tolist(), counts.tolist(), degrees.tolist(), strict=True
    ):
        assert len({place for place in row[:count] if 0 <= place < degree}) == count == min(degree, fanout)


def test_picks_stay_inside_the_longest_list():
    arguments = (
        torch.arange(100, device="cpu"),
        torch.full((100,), 2**31 - 1, device="cpu"),
        25,
        torch.tensor(5, device="cpu"),
    )
    assert torch.equal(picks := cpu.pick(*arguments), plain.pick(*arguments))
    assert 0 <= picks.min() < 2**24 < 2**31 - 2**24 < picks.max() < 2**31 - 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("count", "fanout", "width"), [(0, 3, 4), (1, 1, 1), (37, 25, 7), (30, 10, 167), (3, 2000, 33)]
)
def test_sum_rows(kernels, dtype, count, fanout, width):
    torch.manual_seed(0)
    table, index = torch.randn(50, width).to(dtype), torch.randint(50, (count, fanout))
    coefficients = torch.rand(count, fanout) / fanout * (torch.rand(count, fanout) < 0.7)
    coefficients[1:2] = 0  # a node with no neighbours
    expected = (table.double()[index] * coefficients[:, :, None]).sum(1)
    torch.testing.assert_close(kernels.sum_rows(table, index, coefficients), expected.float())


@pytest.mark.parametrize("fold", ["sum", "weighted", "largest"])
@pytest.mark.parametrize(("width", "block"), [(1, 3000), (7, 700), (67, 1024)])
def test_accumulate(kernels, fold, width, block):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    degrees = [0, 3000, 1025, *range(0, 140, 9), 1, 2, 0]
    graph = adjacency_of([random.choice(3000, degree, replace=False).tolist() for degree in degrees])
    table, weights = torch.rand(3000, width), torch.rand(len(graph.indices)) if fold == "weighted" else None
    out, cursor = torch.zeros(len(degrees), width), graph.indptr[:-1].clone()
    for first in range(0, len(table), block):
        rows = table[first : first + block]
        kernels.accumulate(
            out,
            rows,
            first,
            EdgeCursor(cursor, graph.indptr, graph.indices, weights),
            "max" if fold == "largest" else "sum",
        )
    messages = table.double()[graph.indices] * (1 if weights is None else weights[:, None])
    expected = [rows.amax(0) if fold == "largest" and len(rows) else rows.sum(0) for rows in messages.split(degrees)]
    torch.testing.assert_close(out, torch.stack(expected).float(), rtol=1e-5, atol=1e-5)
    assert torch.equal(cursor, graph.indptr[1:])
