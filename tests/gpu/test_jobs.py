"""`train` and `embed` on GPUs give what they give on a CPU."""

import contextlib
import itertools
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import sagepipe
from benchmarks.reddit_shape import RedditShape
from jobs.cluster.launcher import Launcher
from jobs.commands import run as run_command
from jobs.commands.embed import make_embeddings
from jobs.common.settings import LaunchSettings
from pipeline.config.registry import AGGREGATORS
from pipeline.nn.model import Model
from pipeline.reports.baselines import BaselineRows
from pipeline.runtime.device import to_host_later
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.samplers import DglSampler, dgl_obstacle
from pipeline.stores import opening as store_module
from pipeline.stores import worker as worker_module
from pipeline.stores.row_cache import RowCache
from tests.graphs import ROOT, read_embeddings
from tests.jobs.on_workers import count_gpus
from tests.pipeline.helpers import (
    Sample,
    bag_of_words,
    embed,
    manifest,
    train,
    train_until_its_first_checkpoint,
    weights,
)
from tests.typed import Shop
from tests.worker_group import on_worker_group

OBJECTIVES = {
    "supervised": {},
    "unsupervised": {"objective": "unsupervised"},
    "both": {"objective": "both", "walk_loss": "paper"},
}
PLACES = list(itertools.product(["device", "host"], ["replicated", "partitioned"]))
SMALL = {"sampler": "keyed", "batch_size": 89, "max_steps": 2, "fanouts": "4,3", "lstm_dim": 8, "precision": "float32"}
SMALL |= {"walk_length": 2, "dropout": 0.1}
SAGE_CONV = {"layer": "dgl.nn:SAGEConv", "layer_options": {"aggregator_type": "mean"}}


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return Sample().partition(tmp_path_factory.mktemp("sample"))


def on_gpus(workers):
    return on_worker_group(workers, gpus=True) if workers > 1 else contextlib.nullcontext()


def assert_as_on_the_cpu(graph, folder, workers, places, **settings):
    settings, named = SMALL | settings, {"layer": settings.get("layer")}
    expected = train(graph, folder / "cpu", **settings)
    written = embed(
        graph, folder / "cpu", folder / "cpu-out", predictions=bool(expected["val"].get("micro_f1")), **named
    )
    for where, store in places:
        machine, out = (
            {"device": "cuda", "workers": workers, "placement": where, "store": store},
            folder / f"{where}-{store}",
        )
        with on_gpus(workers):
            found = train(graph, out / "model", **settings, **machine)
            again = embed(graph, folder / "cpu", out / "out", predictions="prediction" in written, **named, **machine)
        assert [manifest(out / "model")[key] for key in ("device", "workers", "store")] == ["cuda", workers, store]
        assert found["losses"] == pytest.approx(expected["losses"], abs=1e-4)
        for ours, theirs in zip(*(manifest(model)["epochs"] for model in (out / "model", folder / "cpu")), strict=True):
            assert ours["val"]["loss"] == pytest.approx(theirs["val"]["loss"], abs=1e-3)
        assert found["test"]["loss"] == pytest.approx(expected["test"]["loss"], abs=1e-3)
        for column in written.keys() - {"split"}:
            np.testing.assert_allclose(again[column], written[column], atol=1e-5, equal_nan=False)
    return manifest(out / "model")


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_every_aggregator_objective_placement_and_store(graph, tmp_path, full, workers, aggregator, objective):
    """With --full, each case runs in every place. Without, half of the cases take the places in turn."""
    turn = list(AGGREGATORS).index(aggregator) + list(OBJECTIVES).index(objective) + 2 * workers
    if not full and aggregator != "mean" and (turn + workers) % 2:
        pytest.skip("it runs with --full")
    places = PLACES if full else [PLACES[turn % len(PLACES)]]
    model = assert_as_on_the_cpu(graph, tmp_path, workers, places, aggregator=aggregator, **OBJECTIVES[objective])
    assert model["cuda_graph"] == (aggregator in ("mean", "gcn") and model["store"] == "replicated")


def test_weights_several_labels_and_hidden_nodes(tmp_path, workers):
    sample = Sample()
    sample.weights = np.arange(len(sample.src)) % 4
    sample.labels = [[number for number, value in enumerate(row[:3]) if value > 0] for row in sample.x]
    graph, settings = (
        sample.partition(tmp_path),
        {"inductive": True, "degree_features": True, "class_weight": "balanced"},
    )
    expected = train(graph, tmp_path / "cpu", **SMALL | settings)
    with on_gpus(workers):
        found = train(graph, tmp_path / "gpu", **SMALL | settings, device="cuda", workers=workers)
    assert found["losses"] == pytest.approx(expected["losses"], abs=1e-4)
    assert found["test"]["loss"] == pytest.approx(expected["test"]["loss"], abs=1e-3)


@pytest.mark.parametrize("where", ["device", "host"])
def test_dgls_sampler_is_captured(graph, tmp_path, dgl_build, where):
    """The fanouts are above every degree, so that there is only one sample."""
    settings = {"sampler": "auto" if dgl_build else "dgl", "fanouts": "25,25"}
    model = assert_as_on_the_cpu(graph, tmp_path, 1, [(where, "replicated")], **settings)
    assert (model["sampler"], model["cuda_graph"]) == ("dgl", True)


def test_dgls_layers(graph, tmp_path, dgl_build, workers):
    if not dgl_build:
        with pytest.raises(sagepipe.InputError, match=r"cannot put them on cuda.*--device cpu"):
            train(graph, tmp_path / "model", device="cuda", **SAGE_CONV)
        return
    assert_as_on_the_cpu(graph, tmp_path / "sage", workers, [PLACES[0], PLACES[-1]], **SAGE_CONV)
    gat = {"layer": "dgl.nn:GATConv", "layer_options": {"num_heads": 2}}
    assert_as_on_the_cpu(graph, tmp_path / "gat", workers, PLACES[:1], **gat)


def test_validation_is_captured_and_no_cuda_graph_captures_nothing(graph, tmp_path, monkeypatch):
    replay, replayed = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replayed.append(id(graph)), replay(graph)))
    eager = train(graph, tmp_path / "eager", device="cuda", **SMALL, no_cuda_graph=True)
    assert not replayed
    assert train(graph, tmp_path / "captured", device="cuda", **SMALL)["losses"] == pytest.approx(eager["losses"])
    step, validation = dict.fromkeys(replayed)
    assert replayed == [step, step, validation] * 2


def test_a_resumed_run_ends_as_an_unbroken_one(graph, tmp_path, said):
    settings = SMALL | {"device": "cuda", "precision": "auto", "warmup_steps": 3}
    train(graph, tmp_path / "unbroken", **settings)
    train_until_its_first_checkpoint(graph, tmp_path / "resumed", **settings)
    train(graph, tmp_path / "resumed", **settings)
    assert "Resuming at epoch 2" in said.text
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "unbroken"))


def test_some_nodes(graph, tmp_path):
    train(graph, tmp_path / "model")
    sagepipe.embed(graph=graph, model=tmp_path / "model", out=tmp_path / "some", only="3,200", device="cuda")
    whole = embed(graph, tmp_path / "model", tmp_path / "all")["embedding"]
    np.testing.assert_allclose(read_embeddings(tmp_path / "some")[1], whole[[3, 200]], atol=1e-5)


@pytest.mark.parametrize("degrees", [False, True])
def test_hiding_nodes_puts_the_features_on_the_device_once(graph, tmp_path, monkeypatch, degrees):
    table, tables = store_module.FeatureTable, []
    monkeypatch.setattr(
        store_module, "FeatureTable", lambda rows, *rest: (tables.append(rows.is_cuda), table(rows, *rest))[1]
    )
    train(graph, tmp_path / "model", device="cuda", inductive=True, degree_features=degrees, **SMALL)
    assert sum(tables) == 1


def test_the_row_cache_of_features_on_the_host_is_on_the_device(graph, tmp_path, monkeypatch):
    fill, caches = RowCache.fill, []
    monkeypatch.setattr(RowCache, "fill", lambda *given: caches.append(fill(*given)) or caches[-1])
    settings = {"device": "cuda", "placement": "host", "precision": "float32", "sampler": "keyed"}
    cached, plain = (train(graph, tmp_path / f"{gb}", row_cache_gb=gb, **settings) for gb in (None, 0))
    assert [(len(cache.nodes), cache.table.rows.is_cuda) for cache in caches] == [(30, True)]
    assert cached["losses"] == pytest.approx(plain["losses"], abs=1e-4)


def test_what_does_not_fit_stays_on_the_host(graph, tmp_path, monkeypatch, said):
    monkeypatch.setattr(worker_module, "free_memory", lambda device: 1000)
    assert_as_on_the_cpu(graph, tmp_path, 1, [("auto", "replicated")])
    assert "The edges (0.0 GB) stay in host memory" in said.text


def test_a_full_gpu_names_the_sizes_and_the_settings(graph, tmp_path, monkeypatch):
    def full(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(Model, "forward", full)
    with pytest.raises(sagepipe.SagepipeError, match=r"edges take .* GB.*--placement host.*--batch-size.*2\.00 GiB"):
        train(graph, tmp_path / "model", device="cuda")


def gpus_touched_by_a_writer():
    (thread := threading.Thread(target=to_host_later(torch.ones(3, device="cuda")))).start()
    thread.join()
    return [index for index in range(2) if torch._C._cuda_hasPrimaryContext(index)]


def test_a_worker_and_its_threads_touch_no_other_gpu(stand_in):
    with on_worker_group(2, gpus=True) as group:
        assert group.run(gpus_touched_by_a_writer) == [[0], [1]]


def test_a_gpu_that_torch_has_no_kernels_for(stand_in, graph, tmp_path, monkeypatch):
    assert sagepipe.doctor()["device"] == "cuda"
    monkeypatch.setenv("STANDIN_CAPABILITY", "7.0")
    report = sagepipe.doctor()
    assert report["device"] == "cpu"
    assert "no kernels for the Stand-in GPU (sm_70)" in report["fixes"][0]
    with pytest.raises(sagepipe.InputError, match=r"sm_70.*--device cpu"):
        train(graph, tmp_path / "model", device="cuda")
    train(graph, tmp_path / "model", device="auto")
    assert [manifest(tmp_path / "model")[key] for key in ("device", "workers")] == ["cpu", 1]


def test_by_default_training_takes_only_the_gpus_that_its_batch_can_use(stand_in, graph, tmp_path, said):
    assert train(graph, tmp_path / "model", device="auto", epochs=1)["workers"] == 1
    assert "takes 1 of the 2 GPUs" in said.text


@pytest.mark.long
def test_ray_workers_on_cpus_see_no_gpu():
    """CUDA keeps the first CUDA_VISIBLE_DEVICES that it reads, and Ray Train asks it something as it starts."""
    pytest.importorskip("ray")
    with Launcher(LaunchSettings(workers=2)) as launcher, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        assert launcher.run_on_workers(count_gpus, "cpu", [], "test") == 0


def test_a_dgl_that_would_ignore_torchs_streams_never_samples_on_the_gpu(stand_in, graph, tmp_path, monkeypatch, said):
    from tests.gpu.standin import dgl_cuda

    monkeypatch.setenv(dgl_cuda.ENABLED, dgl_cuda.WITHOUT_ADAPTER)
    build, devices = DglSampler.__init__, []
    monkeypatch.setattr(DglSampler, "__init__", lambda *given: (devices.append(given[-1].type), build(*given))[1])
    dgl_obstacle.cache_clear()
    try:
        assert train(graph, tmp_path / "auto", device="cuda", epochs=1)["sampler"] == "keyed"
        assert train(graph, tmp_path / "dgl", device="cuda", epochs=1, sampler="dgl")["sampler"] == "dgl"
    finally:
        dgl_obstacle.cache_clear()
    assert devices == ["cpu"] and "would ignore its CUDA streams" in said.text


def nccl_groups_of_all_purposes():
    return {
        ProcessGroup(purpose)._group_for(torch.zeros(1, device="cuda")) for purpose in ("compute", "graph", "features")
    }


def test_all_collectives_on_a_gpu_share_the_default_communicator():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    with on_worker_group(2, gpus=True) as group:
        assert group.run(nccl_groups_of_all_purposes) == [{None}, {None}]


def test_small_jobs_take_one_gpu_and_start_no_ray(stand_in, tmp_path, monkeypatch, said):
    graph, model, embeddings = Shop().partition(tmp_path), tmp_path / "model", tmp_path / "embeddings"
    monkeypatch.setattr(Launcher, "_connect", lambda *_: pytest.fail("Ray was started"))
    train(graph, model, device="auto", objective="link", batch_size=1024, epochs=1)
    sagepipe.embed(graph=graph, model=model, out=embeddings)
    sagepipe.recommend(graph=graph, embeddings=embeddings, out=tmp_path / "top")
    assert [manifest(model)[key] for key in ("workers", "cuda_graph")] == [1, True]
    assert all(f"`{name}` takes 1 of the 2 GPUs" in said.text for name in ("train", "embed", "recommend"))


def test_sparse_features(tmp_path, full, workers):
    places = PLACES if full else [PLACES[0], PLACES[-1]] if workers == 1 else [PLACES[1]]
    assert_as_on_the_cpu(bag_of_words().partition(tmp_path), tmp_path, workers, places)


def test_baselines_are_fitted_while_the_gpu_embeds(tmp_path, monkeypatch):
    Sample().partition(tmp_path)
    fit, embedded = BaselineRows.fit, threading.Event()
    monkeypatch.setattr(BaselineRows, "fit", lambda *given: fit(*given) if embedded.wait(120) else 1 / 0)
    monkeypatch.setattr(run_command, "make_embeddings", lambda *given: (make_embeddings(*given), embedded.set())[0])
    tables, out = {name: next(tmp_path.glob(f"{name}*")) for name in ("nodes", "edges")}, tmp_path / "out"
    result = sagepipe.run(**tables, out=out, device="cuda", workers=1, epochs=1, dim=16)
    assert result["train"]["baselines"]["trees"]["micro_f1"] > 0.5
    assert manifest(out / "embeddings")["model"] == manifest(out / "model")["fingerprint"]


def test_the_main_job(tmp_path, workers):
    """The command itself: on one worker without what a bare GPU machine lacks, and on two with Ray."""
    if workers > 1:
        pytest.importorskip("ray")
    RedditShape.generate(torch.device("cpu"), 0.02).write_tables(tmp_path)
    flags = ["--nodes", tmp_path / "nodes", "--edges", tmp_path / "edges", "--out", out := tmp_path / "out"]
    flags += ["--device", "cuda", "--epochs", 3, "--dim", 64, "--workers", workers, "--json"]
    flags += [] if workers == 1 else ["--batch-size-per-worker", 256, "--warmup-steps", 3]
    absent = ["ray", "dgl", "pydantic", "duckdb"] if workers == 1 else []
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import sagepipe; sagepipe.main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "run", *map(str, flags)], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    model = manifest(out / "model")
    assert [model[key] for key in ("device", "workers", "batch_size", "cuda_graph")] == ["cuda", workers, 512, True]
    assert json.loads(result.stdout)["train"]["test"]["micro_f1"] > model["baselines"]["raw_features"]["micro_f1"] + 0.2
    ids, vectors = read_embeddings(out / "embeddings")
    assert len(set(ids)) == len(ids) == 4659
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)
