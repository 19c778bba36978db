"""The compiled kernels, the plain ones and a brute force agree."""

import importlib
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from pipeline.kernels import Triton, cpu, plain
from tests.graphs import ROOT
from tests.pipeline.helpers import adjacency_of

GPU = "cuda" if torch.cuda.is_available() else "cpu"  # where there is none, Triton's interpreter runs


@pytest.fixture(params=["cpu", "plain", "triton"])
def kernels(request):
    if request.param != "triton":
        yield {"cpu": cpu, "plain": plain}[request.param]
        return
    pytest.importorskip("triton")
    with torch.device(GPU):
        yield importlib.import_module("pipeline.kernels.gpu")


@pytest.mark.parametrize("fanout", [1, 10, 25, 300])
def test_pick(kernels, fanout):
    degrees = torch.tensor([0, 1, fanout - 1, fanout, fanout + 1, 2 * fanout, 2**31 - 1] * 20)
    arguments = torch.arange(len(degrees)) * 15_000_000, degrees, fanout, torch.tensor(-12345)
    picks = kernels.pick(*arguments)
    assert torch.equal(picks, plain.pick(*arguments))
    for row, degree in zip(picks.tolist(), degrees.tolist(), strict=True):
        assert len({place for place in row if 0 <= place < degree}) == min(degree, fanout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("count", "fanout", "width"), [(0, 3, 4), (1, 1, 1), (37, 25, 7), (30, 10, 167), (3, 2000, 33)]
)
def test_sum_rows(kernels, dtype, count, fanout, width):
    torch.manual_seed(0)
    table, index = torch.randn(50, width).to(dtype), torch.randint(50, (count, fanout))
    shares = torch.rand(count, fanout) / fanout * (torch.rand(count, fanout) < 0.7)
    shares[1:2] = 0  # a node with no neighbours
    expected = (table.double()[index] * shares[:, :, None]).sum(1)
    torch.testing.assert_close(kernels.sum_rows(table, index, shares), expected.float())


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
        kernels.accumulate(out, rows, first, cursor, graph.indptr, graph.indices, weights, fold == "largest")
    messages = table.double()[graph.indices] * (1 if weights is None else weights[:, None])
    expected = [rows.amax(0) if fold == "largest" and len(rows) else rows.sum(0) for rows in messages.split(degrees)]
    torch.testing.assert_close(out, torch.stack(expected).float(), rtol=1e-5, atol=1e-5)
    assert torch.equal(cursor, graph.indptr[1:])


def test_a_hub_whose_partial_sums_are_a_hub_themselves(monkeypatch):
    gpu = pytest.importorskip("pipeline.kernels.gpu")
    monkeypatch.setattr(gpu, "EDGES_PER_SEGMENT", 4)
    with torch.device(GPU):
        graph, table, out = adjacency_of([range(5), range(90), range(4)]), torch.rand(90, 130), torch.zeros(3, 130)
    gpu.accumulate(out, table, 0, graph.indptr[:-1].clone(), graph.indptr, graph.indices, None, False)
    torch.testing.assert_close(out, table.cumsum(0)[[4, 89, 3]])


def test_offsets_past_2_to_the_31(tmp_path):
    """The table is a sparse file, of which one row is ever touched."""
    gpu = pytest.importorskip("pipeline.kernels.gpu")
    rows = 2**31 // 602 + 2
    table = torch.from_numpy(np.memmap(tmp_path / "table", np.float32, "w+", shape=(rows, 602)))
    table[-1] = torch.arange(602)
    with torch.device(GPU):
        table, graph, out = table.to(GPU), adjacency_of([[rows - 1]]), torch.zeros(1, 602)
        assert torch.equal(gpu.sum_rows(table, graph.indices[None], torch.ones(1, 1)), table[-1:])
    gpu.accumulate(out, table, 0, graph.indptr[:-1].clone(), graph.indptr, graph.indices, None, False)
    assert torch.equal(out, table[-1:])


def test_every_triton_kernel_compiles_for_ampere_and_hopper(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.pipeline.compile_kernels"]
    printed = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert set(printed.splitlines()) == {
        f"{name}_kernel sm_{sm}" for name in ("pick", "sum_rows", "fold") for sm in (80, 90)
    }


def test_if_triton_fails_the_plain_kernels_take_over(monkeypatch, said):
    monkeypatch.setitem(sys.modules, "pipeline.kernels.gpu", None)
    kernels, arguments = Triton(), (torch.eye(3), torch.tensor([[2, 1]]), torch.ones(1, 2))
    assert kernels.sum_rows(*arguments).tolist() == kernels.sum_rows(*arguments).tolist() == [[0, 1, 1]]
    assert said.text.count("Triton cannot run here") == 1
