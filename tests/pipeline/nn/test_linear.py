"""Every backend computes the same linear map, and a run keeps the one that was measured to be fastest."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pipeline.nn import matmul_backends
from pipeline.nn.linear import linear
from tests.pipeline.helpers import Sample, assert_same_weights, manifest, train, train_until_its_first_checkpoint


@pytest.mark.parametrize(("backend", "tolerance"), [("onednn", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.parametrize("count", [1024, 4200])
def test_a_backend_gives_torchs_output_and_gradients(backend, tolerance, count):
    if backend not in matmul_backends._backends():
        pytest.skip(f"this CPU has no {backend}")
    torch.manual_seed(0)
    inputs, direction = (
        [torch.randn(shape, requires_grad=True) for shape in ((count, 37), (9, 37), (9,))],
        torch.randn(count, 9),
    )
    with matmul_backends.using_backend(backend):
        ours, theirs = linear(*inputs), F.linear(*inputs)
    assert type(ours.grad_fn) is not type(theirs.grad_fn)
    for one, other in zip(
        *([out, *torch.autograd.grad(out, inputs, direction)] for out in (ours, theirs)), strict=True
    ):
        assert (one - other).abs().max() <= tolerance * other.abs().max()


@pytest.fixture
def measured(tmp_path, monkeypatch):
    """A graph that counts as large, on a machine where backend `measured.fastest` is twice as fast as the others."""
    machine = SimpleNamespace(
        graph=Sample(nodes=3000, edges=20_000).partition(tmp_path), fastest=matmul_backends._backends()[-1]
    )
    monkeypatch.setattr(matmul_backends, "MEASURED_NODES", 0)
    monkeypatch.setattr(
        matmul_backends, "_time", lambda backends, _: np.array([2.0 - (r == machine.fastest) for r in backends])
    )
    return machine


def test_the_choice_is_kept_on_the_machine_and_with_a_run(measured, tmp_path):
    first, graph = measured.fastest, measured.graph
    train(graph, tmp_path / "unbroken", cache_dir=tmp_path / "one")
    measured.fastest = "torch"
    train_until_its_first_checkpoint(graph, tmp_path / "resumed", cache_dir=tmp_path / "one")
    for name in ("resumed", "new"):
        train(graph, tmp_path / name, cache_dir=tmp_path / "other")
    assert [manifest(tmp_path / name)["products"] for name in ("unbroken", "resumed", "new")] == [first, first, "torch"]
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")


def test_float32_precision_never_takes_bfloat16(measured, tmp_path):
    train(measured.graph, tmp_path / "model", precision="float32", cache_dir=tmp_path / "cache")
    assert manifest(tmp_path / "model")["products"] in ("torch", "onednn")


def test_measuring_leaves_torchs_threads_and_random_state_alone():
    before = torch.get_num_threads(), torch.get_rng_state().tolist()
    assert (matmul_backends._time(matmul_backends._backends(), training=True) > 0).all()
    assert (torch.get_num_threads(), torch.get_rng_state().tolist()) == before
