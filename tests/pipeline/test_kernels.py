"""The compiled kernels, the plain ones and a brute force agree."""

import numpy as np
import pytest
import torch

from pipeline.kernels import cpu, plain
from tests.pipeline.helpers import adjacency_of

both = pytest.mark.parametrize("kernels", [cpu, plain], ids=["cpu", "plain"])


@pytest.mark.parametrize("fanout", [1, 10, 25])
def test_pick(fanout):
    degrees = torch.tensor([0, 1, fanout - 1, fanout, fanout + 1, 2 * fanout, 2**31 - 1] * 20)
    arguments = torch.arange(len(degrees)), degrees, fanout, torch.tensor(-12345)
    picks = cpu.pick(*arguments)
    assert torch.equal(picks, plain.pick(*arguments))
    for row, degree in zip(picks.tolist(), degrees.tolist(), strict=True):
        assert len({place for place in row if 0 <= place < degree}) == min(degree, fanout)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("count", "fanout", "width"), [(0, 3, 4), (1, 1, 1), (37, 25, 7), (130, 10, 67), (3, 2000, 33)]
)
def test_sum_rows(kernels, dtype, count, fanout, width):
    torch.manual_seed(0)
    table, index = torch.randn(50, width).to(dtype), torch.randint(50, (count, fanout))
    shares = torch.rand(count, fanout) / fanout * (torch.rand(count, fanout) < 0.7)
    shares[1:2] = 0  # a node with no neighbours
    expected = (table.double()[index] * shares[:, :, None]).sum(1)
    torch.testing.assert_close(kernels.sum_rows(table, index, shares), expected.float())


@both
@pytest.mark.parametrize("fold", ["sum", "weighted", "largest"])
@pytest.mark.parametrize(("width", "block"), [(1, 3000), (7, 700), (67, 1024)])
def test_accumulate(kernels, fold, width, block):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    degrees = [0, 3000, 1025, *range(140), 0]
    graph = adjacency_of([random.choice(3000, degree, replace=False).tolist() for degree in degrees])
    table, weights = torch.rand(3000, width), torch.rand(len(graph.indices)) if fold == "weighted" else None
    out, cursor = torch.zeros(len(degrees), width), graph.indptr[:-1].clone()
    for first in range(0, len(table), block):
        rows = table[first : first + block]
        kernels.accumulate(out, rows, first, cursor, graph.indptr, graph.indices, weights, fold == "largest")
    messages = table.double()[graph.indices] * (1 if weights is None else weights[:, None])
    expected = [rows.amax(0) if fold == "largest" and len(rows) else rows.sum(0) for rows in messages.split(degrees)]
    torch.testing.assert_close(out, torch.stack(expected).float(), rtol=1e-5, atol=1e-5)
    assert torch.equal(cursor, graph.indptr[1:])
