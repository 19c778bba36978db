import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import sagepipe
from partitioning.construct import partition
from tests.graphs import cli, communities, write_tables

pytestmark = pytest.mark.usefixtures("two_parts")

NODES = "nodes/part-1.parquet"
EDGES = "edges/part-1.parquet"


def rewritten(name, rows, value):
    def damage():
        nodes, edges = ({key: column.tolist() for key, column in table.items()} for table in communities())
        for row in rows:
            (nodes | edges)[name][row] = value
        write_tables(".", nodes, edges, shards=2)

    return damage


def without(file, column):
    return lambda: pq.write_table(pq.read_table(file).drop_columns(column), file)


DAMAGE = {
    "no id": (without(NODES, "id"), [NODES, "'id'", "--id-column"]),
    "no dst": (without(EDGES, "dst"), [EDGES, "'dst'", "--dst-column"]),
    "no path": (lambda: shutil.rmtree("edges"), ["edges does not exist", "Check the path"]),
    "repeated id": (rewritten("id", [400], 7), [NODES, "nodes/part-0.parquet", "id 7 ", "Keep one row"]),
    "null id": (rewritten("id", [400], None), [NODES, "row 101", "Drop the rows"]),
    "ragged": (rewritten("features", [400], [1.0]), [NODES, "node 400", "'features'", "the same number"]),
    "infinite": (rewritten("features", [400], [np.inf] * 12), [NODES, "node 400", "'features'", "a finite number"]),
    "unknown ids": (rewritten("dst", range(2000, 2031), 9999), [EDGES, "9999", "'dst'", "--max-dangling"]),
    "cut off": (lambda: Path(EDGES).write_bytes(Path(EDGES).read_bytes()[:-99]), [EDGES, "cut off", "Write it again"]),
    "unknown split": (rewritten("split", [400], "dev"), [NODES, "'dev'", "Use train, val or test"]),
}


def assert_refused(result, words, out="out"):
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert [word for word in words if word not in result.stderr] == [], result.stderr
    assert "Traceback" not in result.stderr
    assert not [*Path(out).rglob("_manifest.json")]


@pytest.mark.parametrize("case", DAMAGE)
def test_a_bad_table_is_refused_and_the_mended_one_needs_no_overwrite(command, tables, case):
    damage, words = DAMAGE[case]
    damage()
    assert_refused(command("run", *tables, "--out", "out"), words)
    write_tables(".", *communities(), shards=2)
    assert command("partition", *tables, "--out", "out/graph").returncode == 0


def test_the_real_process_exits_with_2(tables):
    DAMAGE["ragged"][0]()
    assert_refused(cli("partition", *tables, "--out", "out", "--json"), DAMAGE["ragged"][1])


def test_unknown_ids_up_to_the_limit_only_warn(command, tables):
    rewritten("dst", range(30), 9999)()
    result = command("partition", *tables, "--out", "out")
    assert result.returncode == 0
    assert "Warning: 30 of 3,000 edge rows" in result.stderr


@pytest.mark.parametrize("stage", ["_write_nodes", "_prepare_edges", "_write_edges"])
def test_a_file_rewritten_mid_job(command, tables, monkeypatch, stage):
    original = getattr(partition, stage)

    def rewrite_first(*arguments):
        pq.write_table(pq.read_table(EDGES).slice(100), EDGES)
        return original(*arguments)

    monkeypatch.setattr(partition, stage, rewrite_first)
    assert_refused(command("run", *tables, "--out", "out"), [EDGES, "changed while", "run again"])


def test_labels_with_a_single_class(command, tables):
    rewritten("label", range(600), 1)()
    result = command("run", *tables, "--out", "out")
    assert_refused(result, [str(Path.cwd() / "nodes"), "single class", "--label-column"], out="out/model")
    assert not Path("out/embeddings").exists()


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--epochs 0", "from 1 up"),
        ("--workers two", "a whole number"),
        ("--fanouts 25,x", "a whole number"),
        ("--device tpu", "one of auto, cpu, cuda"),
        ("--max-dangling nan", "from 0 to 1"),
        ("--seed 1 --seed 2", "more than once"),
        ("--feature-columns age", "no column 'age'"),
        ("--config absent.yaml", "Check the path"),
        ("--epoch 3", "--epochs"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_work(command, tables, flags, fix):
    assert_refused(command("run", *tables, "--out", "out", *flags.split()), [flags.split()[0], fix])
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("partition --nodes nodes --edges edges", ["--out is required"]),
        ("partition --nodes nodes --edges edges --out nodes/graph", ["nodes/graph", "another output"]),
        ("train --graph nodes --out out", ["nodes holds no finished graph", "sagepipe partition"]),
        ("info absent", ["absent does not exist"]),
    ],
)
def test_a_wrong_place_is_refused(command, tables, line, words):
    assert_refused(command(*line.split()), words, out=".")


def test_a_ray_task_reports_bad_input_as_itself(tables, cluster):
    DAMAGE["repeated id"][0]()
    with pytest.raises(sagepipe.InputError, match=r"^Node id 7 is repeated"):
        sagepipe.partition(nodes="nodes", edges="edges", out="out", workers=2)
    assert not Path("out/_manifest.json").exists()
