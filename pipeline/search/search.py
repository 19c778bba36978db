"""A worker's whole part in a search: it ranks all candidates for its own files of sources, and writes Parquet.

The candidates are decoded once on each machine, into the cache. Embeddings and a graph are matched by id, so the
embeddings may be those of another night.
"""

import functools
import math
from typing import NamedTuple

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
from pipeline.runtime.device import choose_device
from pipeline.runtime.process_group import ProcessGroup
from pipeline.search.exact import TopK, exact_top_k
from pipeline.search.spec import SearchSpec, check_results_fit
from pipeline.stores import Cache, as_tensor
from pipeline.stores.cache import Chunks

_TUNING_SOURCES = 2000  # to tune an approximate index, and to measure its recall


class _Excluded(NamedTuple):
    """The results that some sources must not get."""

    pairs: Tensor  # [pairs, 2]: a position among the sources and a candidate's row, sorted by the former
    num_unknown: int  # sources that the graph lacks, so that their links are not known


@torch.no_grad()
def search(spec: SearchSpec, settings: WorkerSettings) -> RecommendationsManifest:
    """Runs on every worker, and writes one file of results for each file of sources. An earlier try's are kept."""
    source_files = spec.sources.files
    sources_per_file = math.ceil(spec.num_sources / max(len(source_files), 1))
    check_results_fit(sources_per_file, spec.k, spec.candidates.num_nodes, settings.memory_gb)

    group = ProcessGroup()
    searcher = Searcher(spec, settings)
    own_file_numbers = range(group.rank, len(source_files), group.size)
    own_receipts = []
    for number in track(own_file_numbers, "search", len(own_file_numbers)):
        write = functools.partial(searcher.write, source_files[number], part_file(number))
        own_receipts.append(once(spec.out, part_file(number), write))
    receipts = [receipt for worker_receipts in group.all_gather_object(own_receipts) for receipt in worker_receipts]

    contents: dict[str, Digest] = {name: digest for receipt in receipts for name, digest in receipt.files.items()}
    num_sources, num_rows, num_unknown = np.sum([receipt.result for receipt in receipts], axis=0).tolist()
    if num_unknown and spec.linked_in:
        log.warning(
            f"{num_unknown:,} of the sources are not in {spec.linked_in.folder}, so nothing is left out for them."
        )
    return RecommendationsManifest(
        sources=num_sources,
        rows=num_rows,
        k=spec.k,
        files=sorted(contents),
        relation=spec.relation,
        src_type=spec.sources.node_type,
        dst_type=spec.candidates.node_type,
        approximate=searcher.approximation,
        contents=contents,
    )


class Searcher:
    """Holds the candidates, as rows numbered file after file, and searches them for one file of sources at a time.

    Attributes:
        approximation: The measured recall and the settings of the approximate index, or None if the search is exact.
    """

    def __init__(self, spec: SearchSpec, settings: WorkerSettings) -> None:
        self._spec = spec
        self._cache = Cache(settings)
        self._edge_set = spec.linked_in.predicted(spec.relation) if spec.linked_in else None
        arrays = self._load_candidates()
        self._candidates = arrays["rows"]
        self._file_starts = np.append(0, arrays["counts"].cumsum(0))
        self._row_of_node = self._invert(arrays["nodes"]) if self._edge_set else None
        self._device = choose_device(settings.device)

        self._index = None
        self.approximation = None
        if spec.approximate:
            from pipeline.search.approximate import ApproximateIndex  # faiss is optional

            self._index = ApproximateIndex(self._candidates, spec.k)
            self.approximation = self._index.tune(*self._tuning_sample())

    def write(self, source_file: str, out_file: str) -> list[int]:
        """Searches for one file's sources. Returns how many they are, the rows written, and those not in the graph."""
        spec = self._spec
        ids = spec.sources.read(source_file, ["id"])["id"].combine_chunks()
        rows = np.arange(len(ids))
        if spec.only is not None:
            rows = rows[np.isin(hash_ids(ids), spec.only)]
        if not len(rows):
            return [0, 0, 0]
        ids = ids.take(rows)
        excluded = self._excluded(source_file, ids, rows)
        best = self._top_k(self._read_sources(source_file, rows), excluded.pairs)

        is_result = best.scores.isfinite()
        source_positions, ranks = is_result.nonzero().T.numpy()
        columns = {
            "src": ids.take(source_positions),
            "dst": self._candidate_ids(best.candidates[is_result].numpy()),
            "rank": ranks.astype(np.int32) + 1,
            "score": best.scores[is_result].numpy(),
        }
        write_part(spec.out, out_file, pa.table(columns))
        return [len(rows), len(source_positions), excluded.num_unknown]

    def _read_sources(self, source_file: str, rows: np.ndarray) -> Tensor:
        table = self._spec.sources.read(source_file, ["embedding"])
        return as_tensor(as_rows(table["embedding"])[rows])

    def _top_k(self, sources: Tensor, excluded_pairs: Tensor) -> TopK:
        if self._index is not None:
            return self._index.search(sources, excluded_pairs)
        return exact_top_k(sources, self._candidates, excluded_pairs, self._spec.k, self._device)

    def _load_candidates(self) -> dict[str, Tensor]:
        """Returns their vectors, their number in each file, and if links are excluded, their nodes in the graph."""
        candidates = self._spec.candidates
        node_set = self._edge_set.dst if self._edge_set else None

        def build() -> Chunks:
            for name in track(candidates.files, "load candidates", len(candidates.files)):
                table = candidates.read(name, ["id", "embedding"])
                yield {"rows": as_rows(table["embedding"]), "counts": np.array([len(table)])}
                if node_set:
                    yield {"nodes": node_set.find(hash_ids(table["id"].combine_chunks())).astype(np.int32)}

        digests = [candidates.inventory.digest(name) for name in candidates.files]
        graph_key = [node_set.type, node_set.fingerprint] if node_set else None
        size = 4 * candidates.num_nodes * candidates.manifest.dim
        return self._cache.get(["candidates", digests, graph_key], size, build)

    def _invert(self, node_of_row: Tensor) -> np.ndarray:
        """Returns, for each of the graph's destination nodes, its row among the candidates or -1."""
        assert self._edge_set
        # A candidate that the graph lacks has the node -1, which lands in one extra entry at the end.
        row_of_node = np.full(self._edge_set.dst.num_nodes + 1, -1, np.int32)
        row_of_node[node_of_row.numpy()] = np.arange(len(node_of_row))
        return row_of_node

    def _tuning_sample(self) -> tuple[Tensor, Tensor]:
        """Returns the embeddings of the first sources, and their excluded pairs."""
        first_file = self._spec.sources.files[0]
        table = self._spec.sources.read(first_file, ["id", "embedding"]).slice(0, _TUNING_SOURCES)
        excluded = self._excluded(first_file, table["id"].combine_chunks(), np.arange(len(table)))
        return as_tensor(as_rows(table["embedding"])), excluded.pairs

    def _excluded(self, source_file: str, ids: pa.Array, rows: np.ndarray) -> _Excluded:
        """Finds what the sources in some `rows` of a file must not get: themselves, and what they are linked to."""
        spec = self._spec
        parts = [np.empty((0, 2), np.int64)]
        num_unknown = 0
        if spec.sources.node_type == spec.candidates.node_type:
            own_rows = self._file_starts[spec.candidates.files.index(source_file)] + rows
            parts.append(np.stack([np.arange(len(rows)), own_rows], 1))
        if spec.linked_in and self._edge_set and self._row_of_node is not None:
            nodes = self._edge_set.src.find(hash_ids(ids))
            order = nodes.argsort()
            sorted_nodes = nodes[order]
            num_unknown = int((nodes < 0).sum())  # those are -1, and so come first
            src, dst = spec.linked_in.edges_from(self._edge_set, sorted_nodes[num_unknown:], spec.sources.manifest.at)
            linked = np.stack([order[np.searchsorted(sorted_nodes, src)], self._row_of_node[dst]], 1)
            parts.append(linked[linked[:, 1] >= 0])
        pairs = np.concatenate(parts)
        return _Excluded(torch.from_numpy(pairs[pairs[:, 0].argsort(stable=True)]), num_unknown)

    def _candidate_ids(self, rows: np.ndarray) -> pa.ChunkedArray:
        """Returns the ids of any rows of the candidates. It holds all ids of only one file at a time."""
        candidates = self._spec.candidates
        distinct_rows, inverse = np.unique(rows, return_inverse=True)
        rows_by_file = np.split(distinct_rows, np.searchsorted(distinct_rows, self._file_starts[1:-1]))
        tables = [
            candidates.read(name, ["id"]).take(file_rows - file_start)
            for name, file_start, file_rows in zip(candidates.files, self._file_starts, rows_by_file, strict=False)
        ]
        return pa.concat_tables(tables)["id"].take(inverse)
