"""The compiled kernels, the plain ones and a brute force agree. tests/gpu runs these tests on Triton's too."""

import numpy as np
import pytest
import torch

from jobs.cluster.launcher import run_here
from pipeline.kernels import cpu, plain
from pipeline.kernels.plain import EdgeCursor
from pipeline.runtime.block import Block
from pipeline.runtime.sparse import SparseRows, SparseTable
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


def test_a_sum_of_no_rows_is_zero(kernels):
    """Max pooling asks for one when a worker's batch has no node with an edge of some relation."""
    out = torch.full((3, 5), torch.nan)
    kernels.sum_rows(torch.ones(4, 5), torch.zeros(3, 0, dtype=torch.int64), torch.zeros(3, 0), out)
    assert torch.equal(out, torch.zeros(3, 5))


def test_sum_rows_fills_only_its_columns_of_a_matrix(kernels):
    torch.manual_seed(0)
    table, index, coefficients = torch.randn(50, 67).half(), torch.randint(50, (9, 25)), torch.rand(9, 25)
    matrix = torch.full((9, 140), 7.0)
    kernels.sum_rows(table, index, coefficients, matrix[:, 67:134])
    torch.testing.assert_close(matrix[:, 67:134], (table.float()[index] * coefficients[:, :, None]).sum(1))
    assert (matrix[:, :67] == 7).all() and (matrix[:, 134:] == 7).all()


@pytest.mark.parametrize("num_own", [0, 30, 45])
def test_own_and_sum_and_its_gradient_are_those_of_indexing(kernels, num_own):
    torch.manual_seed(0)
    h, block = torch.randn(200, 70, requires_grad=True), Block(torch.randint(200, (30, 10)), torch.arange(30) % 11)
    coefficients = plain.coefficients(block.counts, 10, None)
    ours = kernels.own_and_sum(h, block, coefficients, num_own)
    expected = h[:num_own], (h[block.index] * coefficients[:, :, None]).sum(1)
    directions = [torch.randn_like(rows) for rows in expected]
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(outputs, h, directions) for outputs in (ours, expected)))


@pytest.mark.parametrize(("count", "density", "out_feats"), [(0, 0.1, 8), (20, 0, 64), (20, 0.05, 70), (20, 1, 128)])
def test_sparse_rows_are_their_dense_form(kernels, count, density, out_feats):
    torch.manual_seed(0)
    stored, background = torch.randn(40, 37) * (torch.rand(40, 37) < density), torch.randn(37)
    table = SparseTable.of_lengths((stored != 0).sum(1), stored.nonzero()[:, 1].int(), stored[stored != 0], background)
    index, coefficients = torch.randint(40, (count, 6)), torch.rand(count, 6) * (torch.rand(count, 6) < 0.7)
    coefficients[:1] = 0  # a node with no neighbours, whose mean is zeros and not the background
    rows, expected = (
        SparseRows(table, index, coefficients),
        ((stored + background)[index] * coefficients[..., None]).sum(1),
    )
    torch.testing.assert_close(kernels.densify(rows), expected)
    weight, direction = torch.randn(out_feats, 37, requires_grad=True), torch.randn(count, out_feats)
    products = kernels.sparse_linear(rows, weight), expected @ weight.T
    torch.testing.assert_close(*products, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(out, weight, direction) for out in products), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scheduled", [False, True])
def test_adamw_is_torchs(kernels, scheduled):
    torch.manual_seed(0)
    weights, theirs = torch.randn(2500), torch.nn.Parameter(torch.empty(2500, device="cpu"))
    theirs.data.copy_(weights)
    state = plain.AdamState(weights, *(torch.zeros(2500) for _ in range(3)), torch.zeros(()))
    with torch.device("cpu"):
        optimizer = torch.optim.AdamW([theirs], lr=0.01, weight_decay=0.1)
    for _ in range(4):
        theirs.grad = state.gradient.normal_().cpu().clone()
        kernels.adamw(state, torch.full((), 0.01) if scheduled else 0.01, 0.1)
        with torch.device("cpu"):
            optimizer.step()
    torch.testing.assert_close(weights.cpu(), theirs.data)


def test_adagrad_rows_is_row_wise_adagrad(kernels):
    """Some reads are padding, one row is read hundreds of times, and the last rows never."""
    torch.manual_seed(0)
    table, squares, gradients = torch.randn(30, 100), torch.rand(30), torch.randn(12, 100)
    rows = torch.cat([torch.randint(-1, 25, (60,)), torch.full((300,), 7), torch.tensor([-1, 0])]).sort().values
    reads = plain.SortedReads(rows.int(), torch.randint(12, rows.shape), torch.rand(rows.shape) * (rows >= 0))
    terms = gradients[reads.outputs] * reads.coefficients[:, None]
    totals = torch.zeros_like(table).index_add_(0, rows.clamp(min=0), terms)
    expected_squares = squares + totals.square().mean(1)
    expected = table - 0.1 * totals / expected_squares.sqrt()[:, None]
    kernels.adagrad_rows(table, squares, reads, gradients, 0.1)
    torch.testing.assert_close((table, squares), (expected, expected_squares), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fold", ["sum", "weighted", "largest"])
@pytest.mark.parametrize(("width", "block"), [(1, 3000), (7, 700), (67, 1024), (256, 1500)])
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


@pytest.mark.parametrize("width", [3, 70, 256])
def test_a_rounded_sum_is_within_half_a_step_of_each_row_whatever_the_other_rows_hold(width, monkeypatch):
    monkeypatch.setattr("pipeline.kernels.cpu.full_graph._BYTES_PER_RANGE", 100 * width)
    torch.manual_seed(0)
    graph, table = adjacency_of([[0], [1], [2, 3], [], [4], *[range(5, 200)] * 5]), torch.randn(200, width)
    table[0, 1], table[2], table[4, 0] = 1e9, 0, torch.nan
    outs = [torch.zeros(10, width) for _ in range(2)]
    for out, reduction in zip(outs, ["sum", "rounded sum"], strict=True):
        cpu.accumulate(out, table, 0, EdgeCursor(graph.indptr[:-1].clone(), graph.indptr, graph.indices), reduction)
    steps = torch.stack(
        [table[row].abs().amax(1).sum() / 32767 for row in graph.indices.split(graph.degrees().tolist())]
    )
    errors, finite = (outs[0] - outs[1]).abs().amax(1), torch.arange(10) != 4
    assert (errors <= 0.51 * steps)[finite].all()
    assert errors[1] > 0
    assert outs[1][4, 0].isnan()


def test_max_rows_finds_each_columns_largest_and_its_row(kernels):
    torch.manual_seed(0)
    table, index, counts = torch.randn(50, 19), torch.randint(50, (30, 6)), torch.arange(30) % 7
    largest, argmax = kernels.max_rows(table, index, counts)
    expected = [
        table[row[:count]].amax(0) if count else torch.zeros(19) for row, count in zip(index, counts, strict=True)
    ]
    assert torch.equal(largest, torch.stack(expected))
    assert torch.equal(table.gather(0, argmax.long().clamp(min=0))[counts > 0], largest[counts > 0])


@pytest.mark.parametrize("relu", [False, True])
def test_normalize_and_its_gradient_are_torchs(relu):
    torch.manual_seed(0)
    rows, direction = torch.randn(20, 9), torch.randn(20, 9)
    rows[0] = -rows[0].abs()
    outs = [each.normalize(rows.requires_grad_(), relu) for each in (cpu, plain)]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out, rows, direction) for out in outs))


def test_several_threads_give_the_bits_of_one(monkeypatch):
    monkeypatch.setattr("pipeline.kernels.cpu.threads._MIN_WORK_PER_RANGE", 100)
    arguments = torch.randn(50, 70), torch.randint(50, (101, 5)), torch.rand(101, 5)
    assert torch.equal(*(run_here(lambda: cpu.sum_rows(*arguments), threads) for threads in (1, 3)))


@pytest.mark.parametrize("candidates", [0, 1, 300])
def test_linked(kernels, candidates):
    random = np.random.default_rng(0)
    lists = [random.choice(90, degree, replace=False).tolist() for degree in (0, 1, 2, 3, 17, 90, 0)]
    graph, rows, wanted = (
        adjacency_of(lists),
        torch.tensor([6, 0, 5, 1, 2, 3, 4, 4]),
        torch.tensor(random.integers(92, size=candidates)),
    )
    expected = [[node in lists[row] for node in wanted.tolist()] for row in rows.tolist()]
    assert kernels.linked(rows, wanted, graph.indptr, graph.indices).tolist() == expected


def test_count_before(kernels):
    random = np.random.default_rng(0)
    lists = [np.sort(random.integers(9, size=degree)) + 1.7e9 for degree in (0, 1, 2, 17, 400, 0)]
    degrees, rows, times = (
        torch.tensor(list(map(len, lists))),
        random.integers(6, size=200),
        random.integers(-1, 11, 200) + 1.7e9,
    )
    arguments = (
        (degrees.cumsum(0) - degrees)[rows],
        degrees[rows],
        torch.tensor(np.concatenate(lists)),
        torch.tensor(times),
    )
    assert kernels.count_before(*arguments).tolist() == [
        (lists[row] < time).sum() for row, time in zip(rows, times, strict=True)
    ]


@pytest.mark.parametrize(("nodes", "width"), [(0, 3), (700, 1), (300, 19)])
def test_fused_messages_and_their_gradients_are_those_of_autograd(nodes, width):
    torch.manual_seed(0)
    inputs, linear, gradient = torch.randn(nodes, 5, width), torch.nn.Linear(width, 32), torch.randn(nodes, 32)
    factors = torch.rand(nodes, 5) * (torch.rand(nodes, 5) < 0.7)
    outputs = [each.sum_messages(inputs, linear.weight, linear.bias, factors) for each in (cpu, plain)]
    ours, theirs = ([out, *torch.autograd.grad(out, list(linear.parameters()), gradient)] for out in outputs)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_messages_of_listed_edges_added_to_some_rows_are_those_of_padded_edges():
    torch.manual_seed(0)
    inputs = torch.randn(300, 5, 7)
    linear = torch.nn.Linear(7, 32)
    counts = torch.randint(6, (300,))
    mask = torch.arange(5) < counts[:, None]
    factors = torch.rand(300, 5) * mask
    rows = torch.randperm(400)[:300]
    start = torch.randn(400, 32, requires_grad=True)
    gradient = torch.randn(400, 32)
    wanted = [start, *linear.parameters()]
    expected = start.index_add(0, rows, (linear(inputs).relu() * factors[:, :, None]).sum(1))
    expected_gradients = torch.autograd.grad(expected, wanted, gradient)
    for module in (cpu, plain):
        sums = module.sum_listed_messages(inputs[mask], linear.weight, linear.bias, factors[mask], counts)
        out = module.add_rows(start.clone(), rows, sums)
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(torch.autograd.grad(out, wanted, gradient), expected_gradients, atol=1e-4, rtol=1e-4)
