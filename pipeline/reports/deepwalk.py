"""DeepWalk (Perozzi, Al-Rfou and Skiena, 2014), the baseline: gensim's skip-gram over random walks."""

import tempfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from partitioning.construct.union import Union
from partitioning.formats.graph import Graph
from partitioning.formats.types import NodeType
from partitioning.io import InputError, track
from pipeline.config.sizing import Workload
from pipeline.runtime.hashing import random_key
from pipeline.stores import Adjacency
from pipeline.stores.cache import Cache

WALKS = 10  # from each node
LENGTH = 40
WINDOW = 5
DIM = 128


class DeepWalk:
    """Learns a vector for each node from the graph's structure alone."""

    def __init__(self, seed: int) -> None:
        try:
            from gensim.models import Word2Vec
        except ImportError:
            raise InputError("DeepWalk needs gensim: pip install gensim, or sagepipe's extra 'deepwalk'.") from None
        self._seed = seed
        threads = torch.get_num_threads()
        self._model = Word2Vec(vector_size=DIM, window=WINDOW, min_count=1, sg=1, workers=threads, seed=seed % 2**32)

    def fit(self, adjacency: Adjacency, starts: Tensor) -> None:
        """Trains on one pass over walks from `starts`. Called again, it takes in new nodes."""
        model = self._model
        with tempfile.NamedTemporaryFile("w") as corpus:
            for round_ in track(range(WALKS), "walk", WALKS):
                generator = torch.Generator().manual_seed(random_key(self._seed, "deepwalk", round_))
                walks = [starts[torch.randperm(len(starts), generator=generator)]]
                for _ in range(LENGTH - 1):
                    walks.append(_step(adjacency, walks[-1], generator))
                np.savetxt(corpus, torch.stack(walks, 1).numpy(), "%d")
            corpus.flush()
            model.build_vocab(corpus_file=corpus.name, update=len(model.wv) > 0)
            model.train(corpus_file=corpus.name, total_words=model.corpus_total_words, epochs=1)

    def vectors(self, nodes: Tensor) -> np.ndarray:
        vectors: np.ndarray = self._model.wv[[str(node) for node in nodes.tolist()]]
        return vectors


def homogeneous(graph: Graph, cache: Cache) -> tuple[Adjacency, dict[NodeType, int]]:
    """Returns all edges, with the node types numbered one after another, and the first number of each type."""
    union = Union(graph)

    def build() -> Iterator[dict[str, np.ndarray]]:
        yield {"degrees": np.zeros(1, np.int64)}
        for shard in union.shards:
            span = union.span(range(shard, shard + 1))
            batches = list(union.edges(shard))
            no_edges = np.empty(0, np.int32)
            dst = np.concatenate([no_edges, *(batch[0] for batch in batches)])
            src = np.concatenate([no_edges, *(batch[1] for batch in batches)])
            degrees = np.bincount(dst - span.start, minlength=len(span))
            yield {"degrees": degrees, "indices": src[dst.argsort(stable=True)]}

    arrays = cache.get(["homogeneous", graph.manifest.fingerprint], Workload.of(graph).edge_bytes, build)
    return Adjacency(0, arrays["degrees"].cumsum(0), arrays["indices"]), union.firsts


def _step(adjacency: Adjacency, nodes: Tensor, generator: torch.Generator) -> Tensor:
    """Moves each walk on by one edge. The keyed sampler would not do: long walks that once meet would go on as one."""
    first_edges = adjacency.indptr[nodes]
    degrees = adjacency.indptr[nodes + 1] - first_edges
    moves = degrees > 0
    places = torch.randint(2**62, (int(moves.sum()),), generator=generator) % degrees[moves]
    next_nodes = nodes.clone()
    next_nodes[moves] = adjacency.indices[first_edges[moves] + places].long()
    return next_nodes
