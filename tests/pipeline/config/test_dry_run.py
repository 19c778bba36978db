"""--dry-run says what the same command would then do, and writes nothing."""

import json

import pandas as pd
import pytest
from click.testing import CliRunner

import sagepipe
from jobs.cli.main import parser
from partitioning.io import InputError
from tests.pipeline.helpers import manifest

BRIEFLY = {"epochs": 1, "max_steps": 1, "no_report": True, "parts": 1}


@pytest.fixture(scope="module")
def done(lake, tmp_path_factory):
    """A finished `run` of link prediction with times, and its flags."""
    flags = lake.tables["bank"] | BRIEFLY | {"relation": "paid", "dim": 4, "out": tmp_path_factory.mktemp("done")}
    sagepipe.run(**flags)
    return flags


def files_in(*folders):
    return {path: path.stat().st_mtime_ns for folder in folders for path in [folder, *folder.rglob("*")]}


def test_no_command_writes_an_output_a_lease_or_a_cache(lake, done, tmp_path):
    graph = done["out"] / "graph"
    model = done["out"] / "model"
    before = files_in(tmp_path, done["out"])
    dry = {"dry_run": True, "cache_dir": tmp_path / "cache"}
    frame = pd.DataFrame({"src": [1, 2], "dst": [2, 3]})
    plans = [
        sagepipe.run(edges=frame, out=tmp_path / "run", workers=2, **dry),
        sagepipe.run(**done, overwrite=True, **dry),
        sagepipe.train(graph=graph, out=tmp_path / "model", init_from=model, track="tensorboard", **dry),
        sagepipe.embed(graph=graph, model=model, out=tmp_path / "embeddings", **dry),
        sagepipe.nightly(**lake.tables["bank"], model=model, root=tmp_path / "nights", **dry),
    ]
    assert files_in(tmp_path, done["out"]) == before
    assert [set(plan["outputs"].values()) for plan in plans] == [{"new"}, {"replaced"}, {"new"}, {"new"}, {"new"}]
    assert [plan["graph"]["estimated"] for plan in plans] == [True, True, False, False, True]


def test_the_plan_from_the_tables_is_what_the_run_then_did(done, tmp_path):
    plan = sagepipe.run(**done | {"out": tmp_path}, dry_run=True)
    model = manifest(done["out"] / "model")
    assert {name: plan["settings"][name]["value"] for name in model["settings"]} == model["settings"]
    for name in ("objective", "metric", "device", "workers", "store", "sampler"):
        assert plan[name]["value"] == model[name]
    with_ids = {name: encoding["id_dim"] for name, encoding in model["encodings"].items() if encoding["id_dim"]}
    assert plan["id_vectors"]["value"] == with_ids
    assert plan["clock"]["value"] is None
    assert any("--batch-size" in text for text in plan["after_partition"])


def test_once_there_is_a_graph_nothing_is_left_open_and_other_settings_are_refused(done):
    plan = sagepipe.run(**done, dry_run=True)
    assert list(plan["outputs"].values()) == ["finished"] * 3
    assert (plan["after_partition"], plan["clock"]["value"]) == ([], "2025-01-01 to 2025-04-10")
    with pytest.raises(InputError, match="--dim was 4, and is now 5"):
        sagepipe.run(**done | {"dim": 5}, dry_run=True)
    with pytest.raises(InputError, match="--at was the default, and is now 2025-03-01"):
        sagepipe.run(**done, at="2025-03-01", dry_run=True)


@pytest.mark.parametrize("flags", [{"metric": "roc_auc"}, {"target_precision": 0.8}, {"positive_class": 1}], ids=str)
def test_flags_for_two_classes_are_refused_for_three(lake, tmp_path, flags):
    job = {"graph": lake.graph("classes"), "out": tmp_path, "dry_run": True}
    assert sagepipe.train(**job)["metric"]["value"] == "micro_f1"
    with pytest.raises(InputError, match="two classes"):
        sagepipe.train(**job, **flags)


def test_it_lists_the_nights_that_keep_then_deletes(lake, tmp_path):
    sagepipe.train(graph=lake.graph("classes"), out=tmp_path / "model", dim=4, epochs=1, report=False)
    job = lake.tables["classes"] | {"model": tmp_path / "model", "root": tmp_path / "root", "force": True}
    for date in ("2026-03-01", "2026-03-02"):
        sagepipe.nightly(**job, date=date)
    outputs = sagepipe.nightly(**job, date="2026-03-03", keep=2, dry_run=True)["outputs"]
    assert [url for url, state in outputs.items() if state == "removed"] == [f"{tmp_path}/root/date=2026-03-01"]
    sagepipe.nightly(**job, date="2026-03-03", keep=2)
    assert sorted(path.name for path in tmp_path.glob("root/date=*")) == ["date=2026-03-02", "date=2026-03-03"]


def test_naming_the_type_of_the_targets_keeps_the_graph(lake, tmp_path):
    sagepipe.partition(**lake.tables["bank"], out=tmp_path / "graph", parts=1)
    job = lake.tables["bank"] | {"targets": lake.targets, "target_type": "account", "parts": 1}
    assert sagepipe.run(**job, out=tmp_path, dry_run=True)["outputs"][f"{tmp_path}/graph"] == "finished"


def test_what_init_from_brings_is_named(done, tmp_path):
    job = {"graph": done["out"] / "graph", "init_from": done["out"] / "model", "out": tmp_path, "dry_run": True}
    settings = sagepipe.train(**job, temperature=0.3)["settings"]
    assert [tuple(settings[name].values()) for name in ("dim", "relation", "temperature", "patience")] == [
        (4, "--init-from"),
        ("paid", "--init-from"),
        (0.3, "flag"),
        (2, "link"),
    ]


@pytest.mark.parametrize(
    ("flags", "store", "sampler"),
    [
        ({}, "replicated", "dgl"),
        ({"workers": 2, "memory_gb": 1e-6}, "partitioned", "keyed"),
        ({"address": "auto"}, None, None),
        ({"address": "auto", "workers": 4, "memory_gb": 1}, "replicated", None),
    ],
    ids=str,
)
def test_the_store_and_the_sampler_follow_the_machines_where_those_are_known(lake, tmp_path, flags, store, sampler):
    plan = sagepipe.train(graph=lake.graph("classes"), out=tmp_path, device="cpu", dry_run=True, **flags)
    assert (plan["store"]["value"], plan["sampler"]["value"]) == (store, sampler)


def test_the_memory_is_that_of_sagepipe_plan_and_a_model_that_cannot_fit_is_refused(lake, tmp_path):
    sizes = {"graph": lake.graph("classes"), "dim": 4096, "fanouts": "25"}
    plan = sagepipe.train(**sizes, out=tmp_path, dry_run=True)
    expected = sagepipe.plan(**sizes, workers=1)["each_worker"]["train_memory_gb"]
    assert plan["train_memory_gb"]["value"] == pytest.approx(expected, abs=0.005)
    with pytest.raises(InputError, match="weights or more"):
        sagepipe.train(**sizes | {"fanouts": "25,25"}, out=tmp_path, memory_gb=1, dry_run=True)


def test_embed_counts_the_rows_that_it_would_write(done, tmp_path):
    job = {"graph": done["out"] / "graph", "model": done["out"] / "model", "out": tmp_path, "at": "2025-01-02"}
    plan = sagepipe.embed(**job, dry_run=True)
    assert plan["rows"]["value"] == sagepipe.embed(**job)["nodes"] < plan["graph"]["nodes"]
    assert plan["embed_as_of"]["value"] == "2025-01-02"


def test_nightly_says_what_would_become_of_each_date(lake, done, tmp_path):
    job = lake.tables["bank"] | {"model": done["out"] / "model", "root": tmp_path}
    sagepipe.nightly(**job, date="2025-04-05")
    plans = [sagepipe.nightly(**job, date=f"2025-04-0{day}", dry_run=True) for day in (4, 5, 6)]
    assert [state for plan in plans for state in plan["outputs"].values()] == ["backfill", "finished", "new"]
    assert (plans[2]["checked_against"]["value"], plans[2]["embed_as_of"]["value"]) == ("2025-04-05", "2025-04-06")
    with pytest.raises(InputError, match="--move-threshold was"):
        sagepipe.nightly(**job, date="2025-04-05", move_threshold=1, dry_run=True)


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_night_whose_columns_do_not_fit_is_refused_before_it_is_partitioned(
    lake, done, tmp_path, monkeypatch, dry_run
):
    bank = lake.tables["bank"]["schema"]
    schema = (
        bank.read_text()
        .replace("both-directions: true", "both-directions: false")
        .replace("path: ", f"path: {bank.parent}/")
    )
    (tmp_path / "schema.yaml").write_text(schema)
    monkeypatch.setattr("jobs.nightly.builder.build_graph", lambda *_: pytest.fail("Partitioning began."))
    with pytest.raises(InputError, match=r"does not fit.*--both-directions"):
        sagepipe.nightly(
            schema=tmp_path / "schema.yaml", model=done["out"] / "model", root=tmp_path / "nights", dry_run=dry_run
        )


def test_the_command_prints_it_as_text_or_json_without_secrets(lake, tmp_path):
    command = ["train", "--graph", str(lake.graph("classes")), "--out", str(tmp_path), "--dry-run"]
    command += ["--preset", "strong", "--lstm-dim", "8", "--address", "ray://me:hunter2@head:10001"]
    text = CliRunner().invoke(parser(), command).stdout
    lines = {line.split()[0]: line for line in text.splitlines() if line}
    assert "default: no other flags; residual: --architecture residual --dim 64" in lines["recipes"]
    assert "--lstm-dim has no effect" in text
    assert "not yet known" in lines["device"]
    as_json = CliRunner().invoke(parser(), [*command, "--json"]).stdout
    assert json.loads(as_json)["settings"]["dim"] == {"value": 256, "origin": "built-in"}
    assert json.loads(as_json)["recipes"]["value"]["residual"]["dim"] == 64
    assert "hunter2" not in text + as_json


def test_it_recognises_a_run_from_frames(tmp_path):
    job = BRIEFLY | {"edges": pd.DataFrame({"src": range(30), "dst": range(1, 31)}), "dim": 4, "out": tmp_path}
    sagepipe.run(**job)
    assert set(sagepipe.run(**job, dry_run=True)["outputs"].values()) == {"finished"}
