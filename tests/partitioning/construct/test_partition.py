from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import sagepipe
from partitioning.construct import edges as edge_tasks
from partitioning.construct import partition, runs, shuffle
from partitioning.construct.plan import BuildPlan, InputTables
from partitioning.io.settings import PartitionSettings, TableSettings
from partitioning.io.storage import Folder
from partitioning.io.tasks import StageRunner, in_threads
from partitioning.schema.schema import Schema
from tests.graphs import communities, write_tables
from tests.partitioning.construct.brute_force import check, messy


def shrink(monkeypatch, nodes_per_group):
    """Makes a small graph take the paths of one that is larger than memory."""
    for module in (partition, runs):
        monkeypatch.setattr(module, "EDGES_PER_RUN", 2500)
    for module in (partition, shuffle):
        monkeypatch.setattr(module, "SPILL_BYTES", 10_000)
    monkeypatch.setattr(shuffle, "MOST_BLOCKS", 2)
    monkeypatch.setattr(partition, "_BLOCKS_PER_TASK", 2)
    monkeypatch.setattr(runs, "EDGES_PER_MERGE", 1)
    monkeypatch.setattr(edge_tasks, "_BATCH_ROWS", 300)
    monkeypatch.setattr(edge_tasks, "NODES_PER_GROUP", nodes_per_group)


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("weight", [None, "w"])
def test_the_graph_equals_brute_force_in_one_group_or_many(tmp_path, monkeypatch, text, directed, weight):
    nodes, edges = messy(text)
    settings = write_tables(tmp_path, nodes, edges, 3) | {"directed": directed, "weight_column": weight}
    sagepipe.partition(**settings, out=tmp_path / "one")
    one = check(tmp_path / "one", nodes, edges, directed)
    shrink(monkeypatch, nodes_per_group=250)
    assert edge_tasks.NodeIndex.of(one.folder, one.nodes.offsets).groups == 3
    sagepipe.partition(**settings, out=tmp_path / "many")
    assert check(tmp_path / "many", nodes, edges, directed).manifest.fingerprint == one.manifest.fingerprint


@pytest.mark.parametrize("method", ["metis", "propagation"])
def test_moved_nodes_keep_their_edges_in_one_group_or_many(tmp_path, monkeypatch, method):
    nodes, edges = messy()
    settings = write_tables(tmp_path, nodes, edges, 3) | {"weight_column": "w", "method": method}
    sagepipe.partition(**settings, out=tmp_path / "one")
    shrink(monkeypatch, nodes_per_group=250)
    sagepipe.partition(**settings, out=tmp_path / "many")
    assert len({check(tmp_path / name, nodes, edges).manifest.fingerprint for name in ("one", "many")}) == 1


def test_a_shuffles_blocks_grow_with_the_data_and_not_with_its_square(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "MOST_BLOCKS", 8)
    monkeypatch.setattr(shuffle, "SPILL_BYTES", 1 << 15)
    stages, counts = StageRunner(Folder(tmp_path), in_threads(1)), []
    for size in (16, 64):  # as many inputs as buckets
        values = np.random.default_rng(0).integers(2**62, size=(size, 2048))
        tables = [pa.table({"value": rows, shuffle.BUCKET: rows % size}) for rows in values]
        files = [shuffle.scatter(stages.scratch, f"{size}-{n}", [table], size) for n, table in enumerate(tables)]
        buckets = shuffle.by_bucket(stages, f"of {size}", files, size)
        for bucket, blocks in enumerate(buckets):
            found = pa.concat_tables(shuffle.collect(stages.scratch, blocks))["value"].to_numpy()
            np.testing.assert_array_equal(found, values[values % size == bucket])
        counts.append(sum(map(len, buckets)))
    assert counts[1] <= 10 * counts[0] and counts[1] < 64 * 64 / 4


@pytest.mark.parametrize("weight", [None, "w"])
def test_a_hub_is_merged_in_rounds_smaller_than_its_degree(tmp_path, monkeypatch, weight):
    nodes, edges = communities(nodes=12_000, edges=30_000, features=1)
    edges["dst"][::2] = 0
    edges["w"] = np.ones(30_000)
    shrink(monkeypatch, nodes_per_group=12_000)
    monkeypatch.setattr(runs, "EDGES_PER_RUN", 20_000)
    rounds, merged = [], runs._merged
    monkeypatch.setattr(runs, "_merged", lambda *given: (rounds.append(len(r[0])) or r for r in merged(*given)))
    sagepipe.partition(**write_tables(tmp_path, nodes, edges), out=tmp_path / "graph", parts=2, weight_column=weight)
    assert max(rounds) < check(tmp_path / "graph", nodes, edges).manifest.max_degree


@pytest.mark.parametrize(("size", "rows", "parts"), [(1, 0, 8), (1, 3, 1), (3, 9, 32), (50, 0, 3)])
def test_tiny_graphs_and_empty_shards(tmp_path, size, rows, parts):
    nodes, edges = communities(nodes=size, edges=rows)
    edges["w"] = np.ones(rows)
    sagepipe.partition(**write_tables(tmp_path, nodes, edges, 2), out=tmp_path / "graph", parts=parts)
    assert len(check(tmp_path / "graph", nodes, edges).nodes.shards) == parts


@pytest.mark.parametrize("split_column", [None, ""])
def test_shuffled_rows_and_renamed_shards_change_no_byte(tmp_path, split_column):
    tables, rng = messy(text=True), np.random.default_rng(1)
    orders = [rng.permutation(len(tables[0]["id"])), rng.permutation(len(tables[1]["src"]))]
    shuffled = [{name: rows[order] for name, rows in t.items()} for t, order in zip(tables, orders, strict=True)]
    first, second = write_tables(tmp_path / "a", *tables), write_tables(tmp_path / "b", *shuffled, shards=5)
    for url in second.values():
        Path(url, "part-0.parquet").rename(Path(url, "z.snappy.parquet"))
    files = []
    for urls, out in [(first, tmp_path / "first"), (second, tmp_path / "second")]:
        sagepipe.partition(**urls, out=out, split_column=split_column, weight_column="w")
        files.append({path.relative_to(out): path.read_bytes() for path in out.glob("*/*.parquet")})
    assert len(files[0]) == 16
    assert files[0] == files[1]


@pytest.mark.parametrize("stage", ["read-nodes", "write-nodes", "index-ids", "read-edges", "write-edges"])
def test_a_build_resumes_from_its_scratch_without_redoing_tasks(tmp_path, monkeypatch, stage):
    nodes, edges = messy()
    shrink(monkeypatch, nodes_per_group=250)
    tables = write_tables(tmp_path, nodes, edges, 3)
    plan = BuildPlan.of(
        InputTables.find(Schema.from_flags([tables["nodes"]], tables["edges"], TableSettings())), PartitionSettings()
    )
    out, scratch = Folder(tmp_path / "cut"), tmp_path / "cut" / partition.SCRATCH

    def until_cut_off(tasks):
        for task in tasks:
            yield task()
            if any(scratch.glob(f"{stage}-*.done")):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        partition.build_graph(plan, out, until_cut_off)
    done = {path: path.stat().st_mtime_ns for path in scratch.rglob("*") if path.is_file()}
    resumed = partition.build_graph(plan, out, in_threads(2))
    assert resumed == partition.build_graph(plan, Folder(tmp_path / "whole"), in_threads(2))
    assert {path: path.stat().st_mtime_ns for path in done} == done


def test_many_small_files_give_the_graph_of_one_and_a_fault_names_its_own_file(tmp_path):
    nodes, edges = communities()
    graphs = [
        sagepipe.partition(**write_tables(tmp_path / f"{n}", nodes, edges, n), out=tmp_path / f"graph-{n}")
        for n in (1, 60)
    ]
    assert len({sagepipe.info(graph["path"])["fingerprint"] for graph in graphs}) == 1
    for column, value, message in [("features", np.inf, "infinite"), ("label", np.inf, "huge numbers")]:
        faulty = nodes | {column: nodes[column].astype(np.float32)}
        faulty[column][373] = value
        with pytest.raises(sagepipe.InputError, match=rf"part-37.parquet, row 4: .*{message}"):
            sagepipe.partition(**write_tables(tmp_path / column, faulty, edges, 60), out=tmp_path / f"graph-{column}")
