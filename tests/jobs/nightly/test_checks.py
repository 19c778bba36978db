import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import sagepipe
from pipeline.inference import writing


def half_the_edge_shards(lake):
    for shard in (0, 1):
        os.remove(f"{lake.tables['edges']}/part-{shard}.parquet")


def in_features(change):
    def apply(lake):
        lake.nodes["features"][:, 3] = change(lake.nodes["features"][:, 3])
        lake.write()

    return apply


def all_alike(lake):
    lake.nodes["features"][:] = 1
    lake.write()


def shuffled_rows(lake):
    lake.nodes["features"] = np.roll(lake.nodes["features"], 1, axis=0)
    lake.write()


def overflowing(lake):
    lake.nodes["features"][0] = 3e38
    lake.write()


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (half_the_edge_shards, "edge_change: there are"),
        (in_features(lambda x: x * 100), r"feature_shift: feature features\[3\]"),
        (in_features(lambda x: x / 100), r"features\[3\] differs from training in the size"),
        (in_features(lambda x: x + 273), r"features\[3\] differs from training in its mean"),
        (in_features(lambda x: x * np.nan), "zero, missing or unknown"),
        (all_alike, "spread: the embeddings have collapsed"),
        (shuffled_rows, "drift: the embeddings have drifted"),
        (overflowing, "not_finite"),
    ],
)
def test_a_broken_night_is_held_back(lake, fault, check):
    lake.night(1)
    fault(lake)
    with pytest.raises(sagepipe.HeldBackError, match=check):
        lake.night(2)
    assert (lake.latest(), lake.days(), len(pq.read_table(lake.root))) == (1, [1], 600)
    assert len(pq.read_table(lake.root / "_held" / "2026-03-02")) == 600


def test_a_held_night_is_no_baseline_and_force_publishes_it(lake, command):
    lake.night(1)
    half_the_edge_shards(lake)
    tables = "--nodes", lake.tables["nodes"], "--edges", lake.tables["edges"]
    held = command("nightly", *tables, "--model", lake.model, "--root", lake.root, "--date", "2026-03-02")
    assert (held.returncode, "--max-edge-change: 0.25" in held.stderr) == (3, True)
    with pytest.raises(sagepipe.HeldBackError, match="where 2026-03-01 had"):
        lake.night(3)
    assert lake.night(3, force=True)["status"] == "forced"
    lake.write()
    assert lake.night(4, max_edge_change=2)["follows"] == "2026-03-03"


def test_a_node_written_twice_is_found(lake, monkeypatch):
    write = writing.write_part
    monkeypatch.setattr(
        writing, "write_part", lambda out, name, table: write(out, name, table.take([0, *range(len(table))]))
    )
    with pytest.raises(sagepipe.HeldBackError, match="not_once"):
        lake.night(1)


def test_tables_with_no_labels_other_column_order_and_new_ids_pass(lake):
    lake.night(1)
    lake.nodes = {"features": lake.nodes["features"][5:], "id": np.array([*map(str, range(5, 599)), "new"])}
    kept = np.all([(ids >= 5) & (ids < 599) for ids in lake.edges.values()], axis=0)
    lake.edges = {end: ids[kept] for end, ids in lake.edges.items()}
    lake.write()
    night = lake.night(2)
    feed = pq.read_table(f"{night['path']}/_changes").to_pylist()
    assert {row["id"] for row in feed if row["change"] == "gone"} == {"0", "1", "2", "3", "4", "599"}
    assert [row["id"] for row in feed if row["change"] == "new"] == ["new"]


def test_a_forced_night_can_be_repaired(lake):
    lake.night(1)
    half_the_edge_shards(lake)
    forced = lake.night(2, force=True)
    lake.write()
    repaired = lake.night(2, overwrite=True)
    assert (forced["status"], repaired["status"], repaired["follows"]) == ("forced", "passed", "2026-03-02")
    assert repaired["changes"]["moved"] == forced["changes"]["moved"]


def test_a_damaged_night_is_never_reused_and_can_be_made_again(lake):
    part = Path(lake.night(1)["path"], "part-00001.parquet")
    is_intact = part.read_bytes()
    part.write_bytes(is_intact[:-100])
    with pytest.raises(sagepipe.InputError, match=r"part-00001\.parquet is damaged.*--date 2026-03-01"):
        lake.night(2)
    lake.night(1)
    assert Path(lake.night(2)["path"], part.name).read_bytes() == is_intact


@pytest.mark.parametrize(
    ("name", "error"), [("_job.json", sagepipe.HeldBackError), ("_manifest.json", sagepipe.InputError)]
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")], ids=["deleted", "emptied"])
def test_no_damage_to_the_last_night_turns_the_checks_off(lake, name, error, damage):
    damage(Path(lake.night(1)["path"], name))
    lake.edges = {end: column[:300] for end, column in lake.edges.items()}
    lake.write()
    with pytest.raises(error, match=r"edge_change|_manifest\.json"):
        lake.night(2)
    assert (lake.latest(), lake.days()) == (1, [1])


@pytest.mark.parametrize("mended", [[3], [1, 2, 3]])
def test_several_damaged_nights_can_be_mended(lake, mended):
    for day in (1, 2, 3):
        night = lake.night(day)
    for part in lake.root.glob("date=*/part-00000.parquet"):
        part.write_bytes(b"damage")
    for day in mended:
        assert sagepipe.info(lake.night(day)["path"], verify=True)["space"] == night["space"]
    assert lake.night(4)["follows"] == "2026-03-03"


def test_a_damaged_pointer_is_named_and_written_anew(lake):
    lake.night(1)
    (lake.root / "_latest.json").write_text('{"date": "2026-')
    with pytest.raises(sagepipe.InputError, match=r"_latest\.json is cut off"):
        sagepipe.similar(0, embeddings=lake.root)
    lake.night(1)
    assert lake.latest() == 1


def test_a_label_that_a_night_does_not_use_cannot_stop_it(lake):
    lake.nodes["label"][:5] = -1
    lake.write()
    assert lake.night(1)["status"] == "passed"


def test_a_night_logs_no_split_since_it_reads_none(lake, said):
    lake.night(1)
    assert "Classes" in said.text
    assert "Split:" not in said.text
