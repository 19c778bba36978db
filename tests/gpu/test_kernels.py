"""Triton's kernels against the plain ones and a brute force. On the stand-in, Triton's interpreter runs them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pipeline.kernels
from partitioning.formats import id_hashes as keys
from pipeline.kernels import gpu, plain
from pipeline.kernels.plain import EdgeCursor
from tests.gpu import standin
from tests.graphs import ROOT
from tests.pipeline.helpers import adjacency_of
from tests.pipeline.kernels.test_kernels import (  # noqa: F401
    test_a_sum_of_no_rows_is_zero,
    test_accumulate,
    test_adagrad_rows_is_row_wise_adagrad,
    test_adamw_is_torchs,
    test_count_before,
    test_linked,
    test_sample,
    test_sparse_rows_are_their_dense_form,
    test_sum_rows,
    test_sum_rows_fills_only_its_columns_of_a_matrix,
)

pytestmark = pytest.mark.usefixtures("triton_kernels")


@pytest.fixture
def kernels():
    with torch.device("cuda"):
        yield gpu


def test_mix_is_the_stored_formats_hash(kernels):
    values = np.random.default_rng(0).integers(2**64, size=(50, 30), dtype=np.uint64)
    mixed = kernels.mix(torch.tensor(values.view(np.int64)).T).cpu().numpy()
    np.testing.assert_array_equal(mixed.view(np.uint64), keys.mix(values.T))


@pytest.mark.parametrize("fanout", [1, 10, 300])
def test_coefficients_are_the_plain_kernels(kernels, fanout):
    counts, weights = torch.arange(150) % (fanout + 1), torch.rand(150, fanout)
    weights[1] = 0
    for given in (None, weights):
        torch.testing.assert_close(
            kernels.coefficients(counts, fanout, given), plain.coefficients(counts, fanout, given)
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("count", "width", "relu"), [(0, 4, True), (70, 33, True), (70, 33, False), (3, 2000, True)])
def test_normalize_and_its_gradient(kernels, dtype, count, width, relu):
    torch.manual_seed(0)
    rows, direction = torch.randn(count, width).to(dtype), torch.randn(count, width)
    rows[:1] = -rows[:1].abs()  # of which ReLU leaves nothing
    rows.requires_grad_()
    ours, theirs = kernels.normalize(rows, relu), F.normalize(rows.float().relu() if relu else rows.float())
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out, rows, direction) for out in (ours, theirs)))


def hubs():
    """Under segments of 4 edges, the second node's partial sums are a hub themselves."""
    graph, table, out = adjacency_of([range(5), range(90), range(4)]), torch.rand(90, 130), torch.zeros(3, 130)
    arguments = out, table, 0, EdgeCursor(graph.indptr[:-1].clone(), graph.indptr, graph.indices), "sum"
    return arguments, table.cumsum(0)[[4, 89, 3]]


def choose_kernels():
    """The product's own choice, which the stand-in has replaced."""
    if standin.active():
        from tests.gpu.standin.quick_kernels import for_gpu

        return for_gpu(torch.device("cuda", 0))
    return pipeline.kernels._for_gpu(torch.device("cuda", 0))


def test_plain_torch_takes_over_if_triton_cannot_compile(monkeypatch, said):
    class Failing:
        def __getitem__(self, grid):
            raise RuntimeError("ptxas fatal")

    monkeypatch.setattr("pipeline.kernels.gpu.sampling.mix_kernel", Failing())
    assert choose_kernels() is plain
    assert "Triton cannot run here" in said.text and "ptxas fatal" in said.text


def test_a_wrong_shape_is_raised_and_not_taken_for_a_broken_triton(kernels, said):
    chosen = choose_kernels()
    with pytest.raises(ValueError, match="coefficients"):
        chosen.sum_rows(torch.eye(3), torch.tensor([[2, 1]]), torch.ones(1, 3))
    assert chosen is gpu and "Triton" not in said.text


def test_a_hub_whose_partial_sums_are_a_hub_themselves(kernels, monkeypatch):
    monkeypatch.setattr("pipeline.kernels.gpu.full_graph.EDGES_PER_SEGMENT", 4)
    arguments, expected = hubs()
    kernels.accumulate(*arguments)
    torch.testing.assert_close(arguments[0], expected)


def test_offsets_past_2_to_the_31(kernels, tmp_path):
    """The table is a sparse file, of which the stand-in touches one row."""
    rows = 2**31 // 602 + 2
    table = torch.from_numpy(np.memmap(tmp_path / "table", np.float32, "w+", shape=(rows, 602)))
    table[-1] = torch.arange(602, device="cpu")
    if standin.active():
        from tests.gpu.standin.operators import adopt

        table = adopt(table, 0)
    table, graph, out = table.cuda(), adjacency_of([[rows - 1]]), torch.zeros(1, 602)
    assert torch.equal(kernels.sum_rows(table, graph.indices[None], torch.ones(1, 1)), table[-1:])
    kernels.accumulate(out, table, 0, EdgeCursor(graph.indptr[:-1].clone(), graph.indptr, graph.indices), "sum")
    assert torch.equal(out, table[-1:])


def test_every_triton_kernel_compiles_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": "", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    printed = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert set(printed.splitlines()) == {
        f"{name}_kernel sm_{sm}"
        for name in (
            "mix",
            "sample",
            "coefficients",
            "normalize",
            "sum_rows",
            "fold",
            "linked",
            "count_before",
            "adamw",
            "adagrad",
        )
        for sm in (80, 90)
    }
