"""A worker's whole part in a search: its files of sources against all candidates, and out to Parquet.

The candidates are decoded once on each machine, into the cache. Embeddings and a graph are matched by id, so the
embeddings may be those of another night.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.formats.embeddings import as_rows, part_file, write_part
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.manifest import RecommendationsManifest
from partitioning.io import Digest, InputError, log, track
from partitioning.io.tasks import once
from pipeline.config.settings import WorkerSettings
from pipeline.config.sizing import allowed_memory, describe_allowed, room
from pipeline.runtime.device import choose_device
from pipeline.runtime.process_group import ProcessGroup
from pipeline.search.exact import TopK, exact_top_k
from pipeline.search.spec import SearchSpec
from pipeline.stores import Cache, as_tensor

_SAMPLE = 2000  # sources, to tune an approximate index and to measure its recall
_BYTES_PER_RESULT = 100  # its score, rank and two ids, in the search and in the table that is written


@torch.no_grad()
def search(spec: SearchSpec, settings: WorkerSettings) -> RecommendationsManifest:
    """Runs on every worker. Whole files of an earlier try are kept."""
    _check_memory(spec, settings)
    group, searcher, files = ProcessGroup(), Searcher(spec, settings), spec.sources.files
    own = range(group.rank, len(files), group.size)
    receipts = [
        once(spec.out, part_file(number), functools.partial(searcher.write, files[number], part_file(number)))
        for number in track(own, "search", len(own))
    ]
    receipts = [receipt for of_worker in group.all_gather_object(receipts) for receipt in of_worker]
    contents: dict[str, Digest] = {name: digest for receipt in receipts for name, digest in receipt.files.items()}
    sources, rows, unknown = np.sum([receipt.result for receipt in receipts], axis=0).tolist()
    if unknown and spec.linked_in:
        log.warning(f"{unknown:,} of the sources are not in {spec.linked_in.folder}, so nothing is left out for them.")
    return RecommendationsManifest(
        sources=sources,
        rows=rows,
        k=spec.k,
        files=sorted(contents),
        relation=spec.relation,
        src_type=spec.sources.node_type,
        dst_type=spec.candidates.node_type,
        approximate=searcher.approximation,
        contents=contents,
    )


def _check_memory(spec: SearchSpec, settings: WorkerSettings) -> None:
    """Refuses a search whose results for one file of sources would not fit in memory."""
    sources = spec.sources.num_nodes if spec.only is None else min(len(spec.only), spec.sources.num_nodes)
    sources_per_file = -(-sources // max(len(spec.sources.files), 1))
    needed = sources_per_file * min(spec.k, spec.candidates.num_nodes) * _BYTES_PER_RESULT
    if needed > room(allowed_memory(settings.memory_gb)):
        raise InputError(
            f"{spec.k:,} results for each of the {sources_per_file:,} sources in one file need {needed / 1e9:,.1f} GB, "
            f"and {describe_allowed(settings.memory_gb)}. Ask for fewer with --k (--top of `similar`, --recommend of "
            "`nightly`), or partition with more --parts and embed again."
        )


class Searcher:
    """Holds the candidates, as rows numbered file after file, and searches them for one file of sources at a time."""

    def __init__(self, spec: SearchSpec, settings: WorkerSettings) -> None:
        self._spec, self._cache = spec, Cache(settings)
        self._edge_set = spec.linked_in.predicted(spec.relation) if spec.linked_in else None
        arrays = self._load_candidates()
        self._candidates, self._starts = arrays["rows"], np.append(0, arrays["counts"].cumsum(0))
        self._row_of_node = self._rows_of_nodes(arrays["nodes"]) if self._edge_set else None
        device, self.approximation = choose_device(settings.device), None
        self._top_k: Callable[[Tensor, Tensor], TopK] = lambda sources, left_out: exact_top_k(
            sources, self._candidates, left_out, spec.k, device
        )
        if spec.approximate:
            from pipeline.search.approximate import ApproximateIndex

            index, first = ApproximateIndex(self._candidates, spec.k), spec.sources.files[0]
            table = spec.sources.read(first, ["id", "embedding"]).slice(0, _SAMPLE)
            left_out, _ = self._left_out(first, table["id"].combine_chunks(), np.arange(len(table)))
            self._top_k, self.approximation = index.search, index.tune(as_tensor(as_rows(table["embedding"])), left_out)

    def _load_candidates(self) -> dict[str, Tensor]:
        """Returns their vectors, the number in each file, and if pairs are left out, each one's node in the graph."""
        candidates, node_set = self._spec.candidates, self._edge_set and self._edge_set.dst

        def build() -> Iterator[dict[str, np.ndarray]]:
            for name in track(candidates.files, "load candidates", len(candidates.files)):
                table = candidates.read(name, ["id", "embedding"])
                yield {"rows": as_rows(table["embedding"]), "counts": np.array([len(table)])}
                if node_set:
                    yield {"nodes": node_set.find(hash_ids(table["id"].combine_chunks())).astype(np.int32)}

        digests = [candidates.inventory.digest(name) for name in candidates.files]
        cache_key = ["candidates", digests, node_set and [node_set.type, node_set.fingerprint]]
        return self._cache.get(cache_key, 4 * candidates.num_nodes * candidates.manifest.dim, build)

    def _rows_of_nodes(self, nodes: Tensor) -> np.ndarray:
        """Returns, for each of the graph's destination nodes, its row among the candidates or -1."""
        assert self._edge_set
        rows = np.full(self._edge_set.dst.num_nodes + 1, -1, np.int32)  # the last takes those that the graph lacks
        rows[nodes.numpy()] = np.arange(len(nodes))
        return rows

    def write(self, name: str, out: str) -> list[int]:
        """Searches for one file's sources, and counts those, the rows written, and the sources not in the graph."""
        spec, rows = self._spec, np.arange(len(ids := self._spec.sources.read(name, ["id"])["id"].combine_chunks()))
        rows = rows if spec.only is None else rows[np.isin(hash_ids(ids), spec.only)]
        if not len(rows):
            return [0, 0, 0]
        left_out, unknown = self._left_out(name, ids := ids.take(rows), rows)
        best = self._top_k(as_tensor(as_rows(spec.sources.read(name, ["embedding"])[0])[rows]), left_out)
        source, rank = (found := best.scores.isfinite()).nonzero().T.numpy()
        columns = {"src": ids.take(source), "dst": self._ids_of(best.candidates[found].numpy())}
        write_part(
            spec.out, out, pa.table(columns | {"rank": rank.astype(np.int32) + 1, "score": best.scores[found].numpy()})
        )
        return [len(rows), len(source), unknown]

    def _left_out(self, name: str, ids: pa.Array, rows: np.ndarray) -> tuple[Tensor, int]:
        """Returns sorted pairs of a position in `ids` and a candidate, and how many of the ids the graph lacks.

        The ids are those of some `rows` of the file `name`. No node is its own candidate.
        """
        spec, pairs, unknown = self._spec, [np.empty((0, 2), np.int64)], 0
        if spec.sources.node_type == spec.candidates.node_type:
            pairs.append(np.stack([np.arange(len(rows)), self._starts[spec.candidates.files.index(name)] + rows], 1))
        if spec.linked_in and self._edge_set and self._row_of_node is not None:
            nodes = self._edge_set.src.find(hash_ids(ids))
            order, unknown = nodes.argsort(), int((nodes < 0).sum())
            src, dst = spec.linked_in.edges_from(self._edge_set, nodes[order][unknown:], spec.sources.manifest.at)
            linked = np.stack([order[np.searchsorted(nodes[order], src)], self._row_of_node[dst]], 1)
            pairs.append(linked[linked[:, 1] >= 0])
        every = np.concatenate(pairs)
        return torch.from_numpy(every[every[:, 0].argsort(stable=True)]), unknown

    def _ids_of(self, rows: np.ndarray) -> pa.ChunkedArray:
        """Returns the ids of any candidates, and holds those of only one file at a time."""
        candidates, (distinct, places) = self._spec.candidates, np.unique(rows, return_inverse=True)
        by_file = zip(
            candidates.files,
            self._starts,
            np.split(distinct, np.searchsorted(distinct, self._starts[1:-1])),
            strict=False,
        )
        tables = [candidates.read(name, ["id"]).take(own - start) for name, start, own in by_file]
        return pa.concat_tables(tables)["id"].take(places)
