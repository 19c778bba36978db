"""A worker's whole part in a search: it ranks the candidates for its own files of sources, and writes Parquet."""

import functools
import math
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.formats.embeddings import as_rows, write_part
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.layout import part_file
from partitioning.formats.manifest import RecommendationsManifest
from partitioning.io import Digest, log, track
from partitioning.io.tasks import once
from pipeline.config.settings import WorkerSettings
from pipeline.nn.matmul_backends import backend_for_pairs, using_backend
from pipeline.runtime.device import choose_device
from pipeline.runtime.process_group import ProcessGroup
from pipeline.search.catalogue import StoredCatalogue
from pipeline.search.exact import TopK, exact_top_k
from pipeline.search.recommender import Recommender
from pipeline.search.retrieval import Catalogue, Sources
from pipeline.search.spec import SearchSpec, check_results_fit
from pipeline.stores import Cache, as_tensor

_TUNING_SOURCES = 2000  # to tune an approximate index, and to measure its recall


@torch.no_grad()
def search(spec: SearchSpec, settings: WorkerSettings) -> RecommendationsManifest:
    """Runs on every worker, and writes one file of results for each file of sources. An earlier try's are kept."""
    sources_per_file = math.ceil(spec.num_sources / max(len(spec.sources.files), 1))
    check_results_fit(sources_per_file, spec.k, spec.candidates.num_nodes, settings.memory_gb)

    group = ProcessGroup()
    cache = Cache(settings)
    searcher = Searcher(spec, settings, cache)
    num_files = len(spec.sources.files) + (spec.unknown is not None)
    own_file_numbers = range(group.rank, num_files, group.size)
    own_receipts = []
    with using_backend(backend_for_pairs(spec.num_sources * spec.candidates.num_nodes, cache)):
        for number in track(own_file_numbers, "search", len(own_file_numbers)):
            own_receipts.append(once(spec.out, part_file(number), functools.partial(searcher.write, number)))
    receipts = [receipt for worker_receipts in group.all_gather_object(own_receipts) for receipt in worker_receipts]

    contents: dict[str, Digest] = {name: digest for receipt in receipts for name, digest in receipt.files.items()}
    num_sources, num_rows, num_absent, num_cold = np.sum([receipt.result for receipt in receipts], axis=0).tolist()
    if num_absent and spec.graph:
        log.warning(f"{num_absent:,} of the sources are not in {spec.graph.folder}, so their edges are not known.")
    recommender = searcher.recommender
    return RecommendationsManifest(
        sources=num_sources,
        rows=num_rows,
        k=spec.k,
        files=sorted(contents),
        relation=spec.relation,
        src_type=spec.sources.node_type,
        dst_type=spec.candidates.node_type,
        approximate=searcher.approximation,
        ranked_by=recommender.rule if recommender else "cosine",
        include_linked=recommender.include_linked if recommender else None,
        cold_start=num_cold,
        contents=contents,
    )


class Searcher:
    """Holds the candidates, and searches them for one file of sources at a time.

    Attributes:
        recommender: What ranks along a relation. Without one, the results are a node's nearest.
        approximation: The measured recall and the settings of the approximate index, or None if the search is exact.
    """

    def __init__(self, spec: SearchSpec, settings: WorkerSettings, cache: Cache) -> None:
        self._spec = spec
        self._stored = StoredCatalogue(spec, cache)
        self._device = choose_device(settings.device)
        self.recommender = None
        if spec.graph:
            catalogue = Catalogue(self._stored.vectors, self._stored.nodes, self._nearest)
            at = spec.sources.manifest.at
            self.recommender = Recommender(spec.graph, spec.relation, at, spec.model, spec.include_linked, cache)
            self._retriever = self.recommender.retriever(catalogue, spec.k)

        self._index = None
        self.approximation = None
        if spec.approximate:
            from pipeline.search.approximate import ApproximateIndex  # faiss is optional

            self._index = ApproximateIndex(self._stored.vectors, spec.k)
            table = spec.sources.read(spec.sources.files[0], ["id", "embedding"]).slice(0, _TUNING_SOURCES)
            sample = self._sources(table["id"].combine_chunks(), as_tensor(as_rows(table["embedding"])))
            self.approximation = self._index.tune(sample.vectors, self._excluded_pairs(sample))

    def write(self, number: int) -> list[int]:
        """Searches for the sources of one file, or after the last file for those that have no embedding.

        Returns:
            How many they are, the rows written, the embedded ones that the graph lacks, and those that start cold.
        """
        ids, vectors = self._read(number)
        if not len(ids):
            return [0, 0, 0, 0]
        sources = self._sources(ids, vectors)
        is_embedded = number < len(self._spec.sources.files)
        num_cold = 0
        more_columns: dict[str, Any] = {}
        if self.recommender:
            top = self.recommender.top_k(self._retriever, sources, is_embedded)
            best = TopK(top.scores, top.rows)
            more_columns = self.recommender.reason_columns(top)
            num_cold = int(top.is_cold.sum())
        else:
            best = self._nearest(vectors, self._excluded_pairs(sources), self._spec.k)

        is_result = best.scores.isfinite()
        source_positions, ranks = is_result.nonzero().T.numpy()
        columns = {
            "src": ids.take(source_positions),
            "dst": self._stored.ids(best.candidates[is_result].numpy()),
            "rank": ranks.astype(np.int32) + 1,
            "score": best.scores[is_result].numpy(),
        }
        write_part(self._spec.out, part_file(number), pa.table(columns | more_columns))
        num_absent = int((sources.nodes < 0).sum()) if is_embedded else 0
        return [len(ids), len(source_positions), num_absent, num_cold]

    def _read(self, number: int) -> tuple[pa.Array, Tensor]:
        """Returns the ids and the embeddings of a file's wanted sources."""
        spec = self._spec
        if spec.unknown is not None and number == len(spec.sources.files):
            return spec.unknown, torch.zeros(len(spec.unknown), spec.sources.manifest.dim)
        name = spec.sources.files[number]
        ids = spec.sources.read(name, ["id"])["id"].combine_chunks()
        rows = np.arange(len(ids))
        if spec.only is not None:
            rows = rows[np.isin(hash_ids(ids), spec.only)]
        if not len(rows):
            return ids.take(rows), torch.empty(0)
        return ids.take(rows), as_tensor(as_rows(spec.sources.read(name, ["embedding"])["embedding"])[rows])

    def _sources(self, ids: pa.Array, vectors: Tensor) -> Sources:
        spec = self._spec
        hashes = hash_ids(ids)
        nodes = spec.graph.predicted(spec.relation).src.find(hashes) if spec.graph else np.full(len(ids), -1)
        return Sources(vectors, torch.from_numpy(nodes), self._stored.own_rows(hashes))

    def _excluded_pairs(self, sources: Sources) -> Tensor:
        if self.recommender:
            return self._retriever.excluded_pairs(sources)
        return torch.stack([torch.arange(len(sources)), sources.own_rows], 1)

    def _nearest(self, vectors: Tensor, excluded_pairs: Tensor, k: int) -> TopK:
        if self._index is not None:
            return self._index.search(vectors, excluded_pairs, k)
        return exact_top_k(vectors, self._stored.vectors, excluded_pairs, k, self._device)
