"""--layer trains DGL's layers and the user's own, and `to_dgl` hands any model back as such layers."""

import dataclasses
import json
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sagepipe
from jobs.cluster.submission import Submission
from jobs.common.flags import parse
from partitioning.formats.manifest import ModelManifest
from partitioning.io.storage import Folder
from pipeline.inference import full_block
from pipeline.sampling.dgl_import import import_dgl
from tests.graphs import read_embeddings, write_tables
from tests.pipeline.helpers import (
    Sample,
    assert_same_weights,
    embed,
    manifest,
    on,
    train,
    train_until_its_first_checkpoint,
    weights,
)
from tests.pipeline.own_layers import Mixer
from tests.worker_group import on_worker_group

pytestmark = pytest.mark.slow

dgl = import_dgl()
SAGE_CONV = {"layer": "dgl.nn:SAGEConv", "layer_options": "{aggregator_type: mean}"}
MIXER = {"layer": "tests.pipeline.own_layers:Mixer", "layer_options": {"dropout": 0.3}}
LAYERS = {
    "SAGEConv": (SAGE_CONV, lambda inputs: dgl.nn.SAGEConv(inputs, 16, "mean")),
    "GATConv": (
        {"layer": "dgl.nn:GATConv", "layer_options": "{num_heads: 2, residual: true, attn_drop: 0.2}"},
        lambda inputs: dgl.nn.GATConv(inputs, 16, 2, residual=True, allow_zero_in_degree=True),
    ),
    "GINConv": (
        {"layer": "dgl.nn:GINConv", "layer_options": {"learn_eps": True}},
        lambda inputs: dgl.nn.GINConv(
            torch.nn.Sequential(torch.nn.Linear(inputs, 16), torch.nn.ReLU(), torch.nn.Linear(16, 16)), learn_eps=True
        ),
    ),
    "own": (MIXER, lambda inputs: Mixer(inputs, 16)),
}


@pytest.mark.parametrize(
    ("aggregator", "weighted", "sampler", "workers", "store"),
    [
        ("mean", False, "dgl", 1, "replicated"),
        ("mean", True, "keyed", 2, "partitioned"),
        ("gcn", True, "dgl", 2, "replicated"),
        ("pool", False, "keyed", 1, "replicated"),
    ],
)
def test_sageconv_gives_our_losses_from_the_same_weights(tmp_path, aggregator, weighted, sampler, workers, store):
    sample = Sample()
    sample.weights = np.arange(len(sample.src)) % 4 if weighted else None
    graph, start = sample.partition(tmp_path), tmp_path / "start"
    train(graph, start, aggregator=aggregator, epochs=1)
    settings = {"init_from": start, "sampler": sampler, "store": store, "batch_size": 64, "fanouts": "5,4"}
    named = {"layer": "dgl.nn:SAGEConv", "layer_options": {"aggregator_type": aggregator}}
    with on(workers):
        ours, theirs = (
            train(graph, tmp_path / "ours", **settings),
            train(graph, tmp_path / "theirs", **settings, **named),
        )
    assert theirs["losses"] == pytest.approx(ours["losses"], abs=1e-4)
    assert theirs["test"] == pytest.approx(ours["test"], abs=1e-4)
    torch.testing.assert_close(weights(tmp_path / "theirs"), weights(tmp_path / "ours"), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_learns_and_its_chunks_equal_dgl_on_the_whole_graph(tmp_path, monkeypatch, name):
    (settings, build), sample, model = LAYERS[name], Sample(), tmp_path / "model"
    sample.src[:280], sample.dst[:280] = np.arange(280), 0  # a hub with more edges than a chunk
    graph, named = sample.partition(tmp_path), {"layer": settings["layer"]}
    assert train(graph, model, epochs=10, batch_size=64, **settings)["test"]["micro_f1"] > 0.7
    tensors = weights(model)
    h = (torch.from_numpy(sample.x) - tensors["input.mean"]) / tensors["input.scale"]
    for depth in range(2):
        layer, prefix = build(h.shape[1]).eval(), f"layers.{depth}."
        layer.load_state_dict({k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)})
        h = layer(sample.dgl_graph(), (h, h)).detach().view(300, -1, 16).mean(1)
        h = F.normalize(h if depth else h.relu())
    with on_worker_group(2):
        spread = embed(graph, model, tmp_path / "spread", store="partitioned", memory_gb=2e-4, **named)["embedding"]
    monkeypatch.setitem(full_block._MESSAGE_BYTES, "cpu", 64 * 100)
    chunked = embed(graph, model, tmp_path / "chunked", **named)["embedding"]
    exported = sagepipe.load_model(model, **named).to_dgl()(sample.dgl_graph(), torch.from_numpy(sample.x))
    for vectors in (spread, chunked, exported.detach()):
        np.testing.assert_allclose(vectors, h, atol=1e-4, equal_nan=False)
    sagepipe.embed(graph=graph, model=model, out=tmp_path / "some", only="0,299", **named)
    np.testing.assert_allclose(read_embeddings(tmp_path / "some")[1], h[[0, 299]], atol=1e-4)


def test_a_chunk_is_bounded_by_its_edges(graph, tmp_path, monkeypatch):
    train(graph, tmp_path / "model", **SAGE_CONV)
    forward, sizes = dgl.nn.SAGEConv.forward, []
    monkeypatch.setitem(full_block._MESSAGE_BYTES, "cpu", 4 * 16 * 200)
    monkeypatch.setattr(
        dgl.nn.SAGEConv, "forward", lambda *given: (sizes.append(given[1].num_edges()), forward(*given))[1]
    )
    embed(graph, tmp_path / "model", tmp_path / "out", layer=SAGE_CONV["layer"])
    assert 150 < max(sizes) < 230


def test_dropout_and_buffers_resume_and_leave_the_callers_generator_alone(graph, tmp_path):
    settings, state = MIXER | {"epochs": 3, "batch_size": 64}, torch.get_rng_state()
    train(graph, tmp_path / "unbroken", **settings)
    assert torch.equal(torch.get_rng_state(), state)
    train_until_its_first_checkpoint(graph, tmp_path / "resumed", **settings)
    train(graph, tmp_path / "resumed", **settings)
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")
    best = manifest(tmp_path / "resumed")
    assert (
        weights(tmp_path / "resumed")["layers.0.norm.num_batches_tracked"]
        == best["best_epoch"] * best["steps_per_epoch"]
    )


@pytest.mark.parametrize("settings", [{}, {"objective": "unsupervised"}])
def test_an_empty_share_and_nodes_with_no_neighbours(tmp_path, settings):
    graph = Sample(edges=0 if not settings else 30).partition(tmp_path, parts=1)
    with on_worker_group(2):
        result = train(graph, tmp_path / "model", store="partitioned", **LAYERS["GATConv"][0], **settings)
    assert np.isfinite(result["losses"]).all()


def test_a_manifest_cannot_make_anything_be_imported(graph, model, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    real = ModelManifest.read(Folder(model))
    dataclasses.replace(real, settings=real.settings | {"layer": "planted:Layer"}).write(
        Folder(forged := tmp_path / "forged")
    )
    tables = {name: graph.parent / name for name in ("nodes", "edges")}
    for named in ({}, {"layer": "dgl.nn:SAGEConv"}):
        for opening in (
            lambda named=named: sagepipe.load_model(forged, **named),
            lambda named=named: embed(graph, forged, tmp_path / "out", **named),
            lambda named=named: train(graph, tmp_path / "next", init_from=forged, **named),
            lambda named=named: sagepipe.nightly(**tables, model=forged, root=tmp_path / "root", **named),
        ):
            with pytest.raises(sagepipe.InputError, match=r"'planted:Layer'.*name it again"):
                opening()
    assert "planted" not in sys.modules
    with pytest.raises(sagepipe.InputError, match="not made with --layer"):
        sagepipe.load_model(model, layer="planted:Layer")


def test_a_module_in_the_working_directory_through_run_nightly_and_submit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    (tmp_path / "my_layers.py").write_text("from tests.pipeline.own_layers import Mixer")
    (tmp_path / "c.yaml").write_text("layer: my_layers:Mixer\nlayer-options: {dropout: 0.5}\nepochs: 1\ndim: 4")
    Sample().partition(tmp_path)
    sagepipe.run(nodes="nodes", edges="edges", out="out", config="c.yaml")
    assert manifest(tmp_path / "out" / "model")["settings"]["layer_options"] == {"dropout": 0.5}
    assert "my_layers:Mixer layers" in (tmp_path / "out" / "model" / "report.html").read_text()
    night = sagepipe.nightly(nodes="nodes", edges="edges", model="out/model", root="root", config="c.yaml")
    np.testing.assert_allclose(read_embeddings(night["path"])[1], read_embeddings("out/embeddings")[1], atol=1e-5)
    sagepipe.train(graph="out/graph", out="next", init_from="out/model", layer="my_layers:Mixer", epochs=1)
    assert manifest(tmp_path / "next")["settings"]["layer_options"] == {"dropout": 0.5}
    with Submission.of(["train", "--graph", "s3://a/g", "--out", "s3://a/m", "--config", "c.yaml"]).packed(
        "", None
    ) as job:
        assert "Mixer" in (tmp_path / job["runtime_env"]["working_dir"] / "my_layers.py").read_text()


EDITABLE = """
import torch

class Mine(torch.nn.Linear):
    def forward(self, block, features):
        from . import steps
        return super().forward({sign}steps.prepare(features[1]))  {comment}
"""


@pytest.mark.parametrize("edit", [{"sign": "-"}, {"limit": 3}, {"comment": "# harmless"}], ids=str)
def test_an_edit_of_a_layer_or_of_what_it_imports_is_noticed(graph, tmp_path, monkeypatch, said, edit):
    def write(sign="", limit=1000, comment=""):
        (tmp_path / "mine" / "layers.py").write_text(EDITABLE.format(sign=sign, comment=comment))
        (tmp_path / "mine" / "steps.py").write_text(
            "from my_limit import LIMIT\nprepare = lambda h: h.clamp(max=LIMIT)"
        )
        (tmp_path / "my_limit.py").write_text(f"LIMIT = {limit}")
        for name in ("mine", "mine.layers", "mine.steps", "my_limit"):
            sys.modules.pop(name, None)

    (tmp_path / "mine").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write()
    job = {"layer": "mine.layers:Mine"}
    model = tmp_path / "model"
    train(graph, model, **job)
    train_until_its_first_checkpoint(graph, tmp_path / "cut-off", **job)
    write(**edit)
    changed = f"The code of {'my_limit' if 'limit' in edit else 'mine.layers'} has changed"
    if "comment" in edit:
        embed(graph, model, tmp_path / "embeddings", **job)
    else:
        with pytest.raises(sagepipe.InputError, match=changed):
            embed(graph, model, tmp_path / "embeddings", **job)
    with pytest.raises(sagepipe.InputError, match=f"{changed}.*--overwrite"):
        train(graph, model, **job)
    train(graph, tmp_path / "cut-off", **job)
    assert "Resuming" not in said.text
    train(graph, tmp_path / "next", init_from=model, **job)
    sagepipe.load_model(tmp_path / "next", **job)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer": "SAGEConv"}, "a module and a class"),
        ({"layer": torch.nn.Linear}, "its name, 'torch.nn.modules.linear:Linear'"),
        ({"layer": "no_such_module:Layer"}, "cannot be imported.*no_such_module"),
        ({"layer": "dgl.nn:SageConv"}, "is not in its module.*SageConv"),
        ({"layer": "os:system"}, "not a subclass of torch.nn.Module"),
        ({"layer": "dgl.nn:SAGEConv"}, "cannot be built.*--layer-options.*aggregator_type"),
        ({"layer": "torch.nn:Linear"}, "fails when called"),
        ({"layer": "tests.pipeline.own_layers:TooWide"}, r"gave the shape \(4, 512\)"),
        ({"layer": "dgl.nn:GraphConv"}, "depends on the other nodes.*norm: right"),
        ({"layer": "dgl.nn:SAGEConv", "layer_options": "aggregator_type=mean"}, "must map names"),
        ({"layer": "dgl.nn:SAGEConv", "layer_options": {"activation": F.relu}}, "must map names"),
        ({"layer_options": "{a: 1}"}, "needs --layer"),
        (SAGE_CONV | {"aggregator": "gcn"}, "takes the place of --aggregator"),
    ],
)
def test_a_layer_that_cannot_work_is_refused_before_any_work(graph, tmp_path, settings, message):
    with pytest.raises(sagepipe.InputError, match=message):
        sagepipe.run(nodes=graph.parent / "nodes", edges=graph.parent / "edges", out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_weights_and_tensors_that_a_layer_cannot_take_are_refused(graph, model, tmp_path):
    with pytest.raises(sagepipe.InputError, match="do not fit --layer"):
        train(graph, tmp_path / "next", init_from=model, **LAYERS["GATConv"][0])
    sample = Sample()
    sample.weights = np.ones(len(sample.src))
    with pytest.raises(sagepipe.InputError, match="Mixer cannot use the edge weights"):
        train(sample.partition(tmp_path), tmp_path / "model", **MIXER)


def test_options_on_the_command_line_are_yaml():
    flags = ["--layer", "dgl.nn:GATConv", "--layer-options", "{num_heads: 4, residual: true}"]
    options = parse(["train", "--graph", "g", "--out", "m", *flags]).layer_options
    assert json.dumps(options) == '{"num_heads": 4, "residual": true}'


@pytest.mark.parametrize("aggregator", ["mean", "gcn", "pool"])
def test_to_dgl_gives_the_embeddings_and_predictions_on_a_graph_and_on_blocks(graph, tmp_path, aggregator):
    train(graph, tmp_path / "model", aggregator=aggregator)
    written, sample = embed(graph, tmp_path / "model", tmp_path / "out", predictions=True), Sample()
    model, x = sagepipe.load_model(tmp_path / "model"), torch.from_numpy(sample.x)
    module = model.to_dgl()
    assert [type(layer) for layer in module.layers] == [dgl.nn.SAGEConv] * 2
    z = module(sample.dgl_graph(), x).detach()
    np.testing.assert_allclose(z, written["embedding"], atol=1e-4)
    assert [model.classes[number] for number in module.head(z).argmax(1)] == written["prediction"].tolist()
    sampler = dgl.dataloading.NeighborSampler([-1, -1], fused=False)
    inputs, seeds, blocks = sampler.sample_blocks(sample.dgl_graph(), torch.tensor([7, 299, 3]))
    torch.testing.assert_close(module(blocks, x[inputs]), z[seeds])
    with pytest.raises(sagepipe.InputError, match="needs 9 features, and was given 1"):
        module(sample.dgl_graph(), x[:, :1])


def test_to_dgl_encodes_as_training_did(tmp_path):
    sample = Sample()
    sample.x[::7, 2], city = np.nan, [["Oslo", "Lima", None][node % 3] if node else "Rome" for node in range(300)]
    graph = sample.dgl_graph()
    src, dst = (end.numpy() for end in graph.edges())
    nodes = {"id": np.arange(300), "label": sample.labels, "features": 100 * sample.x, "city": city}
    tables = write_tables(tmp_path, nodes, {"src": src, "dst": dst, "w": (weight := src % 3 * 1.5)})
    reading = {"categorical_columns": "city", "weight_column": "w", "directed": True}
    learning = {"feature_transform": "log", "degree_features": True, "epochs": 1, "dim": 8, "no_report": True}
    sagepipe.run(**tables, out=tmp_path / "out", **reading, **learning)
    module, x = sagepipe.load_model(tmp_path / "out" / "model").to_dgl(), torch.from_numpy(100 * sample.x)
    z = module(graph, x, categories={"city": city}, edge_weight=torch.from_numpy(weight))
    np.testing.assert_allclose(z.detach(), read_embeddings(tmp_path / "out" / "embeddings")[1], atol=1e-4)
    with pytest.raises(sagepipe.InputError, match="with `edge_weight`"):
        module(graph, x, categories={"city": city})


@pytest.mark.parametrize("aggregator", ["attention", "lstm"])
def test_to_dgl_refuses_what_sageconv_cannot_hold(graph, tmp_path, aggregator):
    train(graph, tmp_path / "model", aggregator=aggregator, epochs=1, lstm_dim=4, fanouts="2")
    with pytest.raises(sagepipe.InputError, match=f"nothing like this model's {aggregator}"):
        sagepipe.load_model(tmp_path / "model").to_dgl()
