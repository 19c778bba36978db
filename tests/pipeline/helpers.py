"""Small graphs from arrays, and the documented formula computed with DGL's own layers."""

import contextlib
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import sagepipe
from partitioning.formats.manifest import Encoding
from partitioning.formats.types import EDGE_TYPE, NODE_TYPE
from pipeline.encoders.columns import ColumnSchema
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.heads.classes import ClassHead
from pipeline.heads.labels import Classes
from pipeline.nn.graphsage import GraphSAGE
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import LocalBatch
from pipeline.sampling.dgl_import import import_dgl
from pipeline.stores import Seeds
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.book import PartitionBook
from pipeline.stores.features import FeatureTable
from pipeline.stores.replicated import ReplicatedStore
from pipeline.training.checkpoints import Checkpoints
from pipeline.workflows import train as training
from tests.graphs import write_tables
from tests.worker_group import on_worker_group

QUICK = {"dim": 16, "epochs": 2, "device": "cpu", "no_report": True}


class Sample:
    """A random graph with ids from 0, whose features and edges tell of its labels. Change it, then partition it."""

    def __init__(self, nodes=300, edges=1500, features=9, classes=3, seed=0):
        random = np.random.default_rng(seed)
        self.labels = np.arange(nodes) % classes
        self.x = (random.normal(size=(nodes, features)) + np.eye(classes, features)[self.labels]).astype(np.float32)
        self.split = random.choice(["train", "val", "test"], nodes, p=[0.6, 0.2, 0.2])
        linked = nodes - 5 - (nodes - 5) % classes  # the last few have no neighbours
        self.src = random.integers(linked, size=edges)
        self.dst = (self.src + classes * random.integers(nodes, size=edges) + (random.random(edges) < 0.3)) % linked
        self.directed, self.weights = False, None

    def partition(self, folder, **settings):
        nodes = {"id": np.arange(len(self.x)), "features": self.x, "label": self.labels, "split": self.split}
        edges = {"src": self.src, "dst": self.dst} | ({} if self.weights is None else {"weight": self.weights})
        tables = write_tables(folder, nodes, edges)
        if self.weights is not None:
            settings["weight_column"] = "weight"
        sagepipe.partition(**tables, out=folder / "graph", directed=self.directed, **{"parts": 4} | settings)
        return folder / "graph"

    def dgl_graph(self):
        """By id, and without the self-loops and repeats that `partition` drops."""
        pairs = np.stack([self.src, self.dst], 1)[self.src != self.dst]
        pairs = torch.from_numpy(np.unique(pairs if self.directed else np.vstack([pairs, pairs[:, ::-1]]), axis=0))
        return import_dgl().graph(tuple(pairs.T.contiguous()), num_nodes=len(self.x))

    @torch.no_grad()
    def formula(self, model):
        """The embeddings that `model` must give, by id."""
        dgl, tensors, graph = import_dgl(), weights(model), self.dgl_graph()
        h = ((torch.from_numpy(self.x) - tensors["input.mean"]) / tensors["input.scale"]).nan_to_num().float()
        settings = manifest(model)["settings"]
        for depth in range(layers := len(settings["fanouts"])):
            layer, prefix = dgl.nn.SAGEConv(h.shape[1], settings["dim"], settings["aggregator"]), f"layers.{depth}."
            layer.load_state_dict({k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)})
            h = layer(graph, h)
            h = F.normalize(h if depth == layers - 1 else h.relu())
        return h.numpy()


def bag_of_words(nodes=300, words=900):
    """A sample whose features are sparse, but for what real tables have too: a gap, a full row and a large column."""
    sample, random = Sample(nodes), np.random.default_rng(1)
    chances = 0.003 + 0.015 * (np.arange(words) % 3 == sample.labels[:, None])
    sample.x = (random.random((nodes, words)) < chances) * random.integers(1, 4, (nodes, words)).astype(np.float32)
    sample.x[3], sample.x[4], sample.x[5:20, 1] = 1, 0, np.nan
    sample.x[:, 0] = 50_000 + random.normal(size=nodes)
    return sample


def manifest(folder):
    return json.loads((folder / "_manifest.json").read_text())


def weights(model):
    """The model's tensors, without the sample of its tables that `nightly` compares with."""
    tensors = load_file(model / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("profile.")}


def on(workers):
    return on_worker_group(workers) if workers > 1 else contextlib.nullcontext()


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def train(graph, out, **settings):
    return sagepipe.train(graph=graph, out=out, **QUICK | settings)


def train_until_its_first_checkpoint(graph, out, **settings):
    save = Checkpoints.save
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Checkpoints, "save", lambda *given: (save(*given), 1 / 0))
        train(graph, out, **settings)


def until_the_second_checkpoint(*arguments):
    """A worker's part in training, which fails there on all workers."""
    save, left = Checkpoints.save, iter([1, 0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoints, "save", lambda *given: (save(*given), ProcessGroup().total(0), 1 / next(left)))
        return training.train(*arguments)


def embed(graph, model, out, **settings):
    """The written columns as arrays, by id, once it is seen that each id came back exactly once."""
    result = sagepipe.embed(graph=graph, model=model, out=out, **{"device": "cpu"} | settings)
    columns = {name: np.array(values) for name, values in pq.read_table(out).sort_by("id").to_pydict().items()}
    np.testing.assert_array_equal(columns["id"], np.arange(result["nodes"]))
    return columns


def adjacency_of(lists):
    indptr = torch.tensor([0, *map(len, lists)]).cumsum(0)
    return Adjacency(0, indptr, torch.tensor([node for row in lists for node in sorted(row)], dtype=torch.int32))


def store_of(sampler, lists, table, device=None):
    """A store of neighbour `lists` and a `table` of features, without files."""
    adjacency, device = adjacency_of(lists), device or table.device
    group = ProcessGroup("graph")
    features, books = (
        {NODE_TYPE: FeatureTable(table, device)},
        {NODE_TYPE: PartitionBook([range(len(lists))] * group.size, group)},
    )
    return ReplicatedStore(
        {EDGE_TYPE: sampler(adjacency)}, features, books, {EDGE_TYPE: adjacency.max_degree()}, device
    )


def seeds_of(nodes):
    return Seeds(NODE_TYPE, nodes)


def batch_of(nodes, key=0):
    return LocalBatch(seeds_of(nodes), len(nodes), key)


def unscaled(width):
    """An encoder that changes nothing."""
    return NodeEncoder(ColumnSchema(numbers=["x"] * width), Encoding())


def new_model(settings, width, classes):
    layers = GraphSAGE({NODE_TYPE: width}, settings)
    head = ClassHead(settings.dim, Classes(list(range(classes))))
    head.reset_parameters()
    return Model({NODE_TYPE: unscaled(width)}, layers, head)


def ragged(nodes=200):
    """Neighbour lists of every length from 0 to 39."""
    random = np.random.default_rng(0)
    return [random.choice(nodes, node % 40, replace=False).tolist() for node in range(nodes)]
