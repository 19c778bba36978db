"""Embedding as of a time: against a brute force, alike by every route, and blind to the future."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import sagepipe
from tests.graphs import shared
from tests.pipeline.helpers import assert_same_weights, train_until_its_first_checkpoint, weights
from tests.timed import SMALL, Bank, assert_same_rows, day, embedded, rows_in
from tests.worker_group import on_worker_group


def test_the_documented_formula_on_each_rows_latest_edges(tmp_path):
    random = np.random.default_rng(0)
    x, src = random.normal(size=(20, 3)), random.integers(20, size=200)
    edges = pd.DataFrame(
        {
            "src": src,
            "dst": (src + random.integers(1, 20, 200)) % 20,
            "t": random.permutation(200),
            "amount": random.normal(size=200),
        }
    )
    pd.DataFrame({"id": range(20), "features": list(x)}).to_parquet(tmp_path / "nodes")
    edges.to_parquet(tmp_path / "edges")
    pd.DataFrame({"id": src[:90], "time": random.permutation(220)[:90], "label": random.random(90)}).to_parquet(
        targets := tmp_path / "targets"
    )
    tables = {
        "nodes": tmp_path / "nodes",
        "edges": tmp_path / "edges",
        "time_column": "t",
        "edge_feature_columns": "amount",
    }
    sagepipe.run(
        **tables,
        directed=True,
        targets=targets,
        static="nodes",
        horizon=0,
        out=tmp_path / "out",
        history=False,
        **SMALL,
    )
    w = {name: tensor.double().numpy() for name, tensor in weights(tmp_path / "out" / "model").items()}
    knots, mean, scale = (w[f"edges.encoders.node:edge:node.{name}"] for name in ("ages.knots", "mean", "scale"))

    def h(node, time, layers):
        if not layers:
            return (x[node] - w["input.mean"]) / w["input.scale"]
        fanout, own, of_edges = (
            (4, 3)[layers - 1],
            f"layers.{layers - 1}.",
            f"edges.layers.{layers - 1}.node:edge:node.",
        )
        visible = edges[(edges["dst"] == node) & (edges["t"] < time)].sort_values("t")
        out = w[own + "fc_self.weight"] @ h(node, time, layers - 1) + w[own + "fc_self.bias"]
        for edge in (latest := visible[-fanout:]).itertuples():
            codes = ((np.log(time - edge.t) - knots[0, :-1]) / np.diff(knots[0]).clip(min=1e-3)).clip(0, 1) - 0.5
            message = (
                w[of_edges + "fc_message.weight"] @ [*(edge.amount - mean) / scale, *codes]
                + w[of_edges + "fc_message.bias"]
            ).clip(min=0)
            inputs = [*message, *message * len(latest) / fanout, np.log1p(len(visible)) / 4]
            out += (
                w[own + "fc_neigh.weight"] @ h(edge.src, time, layers - 1) + w[of_edges + "fc_edges.weight"] @ inputs
            ) / len(latest)
        out = out.clip(min=0) if layers == 1 else out
        return out / max(np.linalg.norm(out), 1e-12)

    rows = embedded(tmp_path / "out" / "graph", tmp_path / "out" / "model", tmp_path / "rows", targets=targets)
    np.testing.assert_allclose(
        np.stack(rows["embedding"]), [h(row.id, row.time, 2) for row in rows.itertuples()], atol=2e-4
    )
    np.testing.assert_allclose(
        np.stack(rows_in(tmp_path / "out" / "embeddings")["embedding"]),
        [h(node, 200, 2) for node in range(20)],
        atol=2e-4,
    )


CASES = [
    {},
    {"neighbours": "uniform", "dropout": 0.3, "id_embeddings": "on"},
    {"aggregator": "pool", "feature_transform": "log"},
]
CASES += [{"aggregator": "attention"}, {"layer": "dgl.nn:SAGEConv", "layer_options": {"aggregator_type": "mean"}}]


@pytest.mark.slow
@pytest.mark.parametrize("settings", CASES, ids=str)
def test_targets_at_only_workers_and_stores_agree(bank, tmp_path, settings):
    (graph, targets, _), model, named = bank, tmp_path / "model", {"layer": settings.get("layer")}
    one = sagepipe.train(graph=graph, targets=targets, out=model, **SMALL | settings)
    at = embedded(graph, model, tmp_path / "at", at=day(55), predictions=True, **named)
    pd.DataFrame({"id": at["id"], "time": day(55)}).to_csv(asked := tmp_path / "asked.csv", index=False)
    assert_same_rows(embedded(graph, model, tmp_path / "rows", targets=asked, **named), at)
    assert_same_rows(
        embedded(graph, model, tmp_path / "only", at="2025-02-25", only="0,1", type="account", **named), at[:2]
    )
    with on_worker_group(2):
        store = "replicated" if "aggregator" in settings else "partitioned"
        two = sagepipe.train(graph=graph, targets=targets, out=tmp_path / "two", store=store, **SMALL | settings)
        assert_same_rows(embedded(graph, model, tmp_path / "at-2", at=day(55), **named), at)
        assert_same_rows(embedded(graph, model, tmp_path / "rows-2", targets=asked, **named), at)
    assert two["losses"] == pytest.approx(one["losses"], abs=2e-4)
    assert two["test"] == pytest.approx(one["test"], abs=0.02)


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (1, {}),
        (2, {"neighbours": "uniform", "dropout": 0.3, "id_embeddings": "on", "degree_features": True}),
        (3, {"aggregator": "meanpool"}),
    ],
)
def test_rewriting_the_future_changes_no_weight_embedding_or_prediction(tmp_path, seed, settings):
    found, cut = [], 70 + 5 * seed
    for name, bank in {"true": Bank(seed), "rewritten": Bank(seed).rewrite_from(cut)}.items():
        (graph, targets), model = bank.partition(tmp_path / name), tmp_path / name / "model"
        sagepipe.train(graph=graph, targets=targets, out=model, **SMALL | {"epochs": 2} | settings)
        rows, at = (
            embedded(graph, model, tmp_path / name / "rows", targets=targets),
            embedded(graph, model, tmp_path / name / "at", at=day(cut)),
        )
        found.append((rows[rows["time"] <= day(cut)], at[at["id"] < 60], rows[rows["time"] > day(cut + 3)]))
    true, rewritten = (
        {name: tensor for name, tensor in weights(tmp_path / each / "model").items() if "profile" not in name}
        for each in ("true", "rewritten")
    )
    torch.testing.assert_close(true, rewritten, rtol=0, atol=0)
    assert_same_rows(found[0][0], found[1][0], atol=1e-6)
    assert_same_rows(found[0][1], found[1][1], atol=1e-6)
    assert np.abs(np.stack(found[0][2]["embedding"]) - np.stack(found[1][2]["embedding"])).max() > 0.01


@pytest.mark.slow
def test_rewriting_the_future_of_f1_changes_no_prediction(tmp_path):
    data, cut = shared("f1")["nodes"].removesuffix("nodes"), pd.Timestamp("2008-01-01")
    schema, targets = yaml.safe_load(Path(data, "schema.yaml").read_text()), f"{data}targets-position.parquet"
    schema["nodes"]["driver"]["path"] = f"{data}driver.parquet"
    for name, entry in schema["edges"].items():
        edges = pd.read_parquet(data + entry["path"])
        future = edges[edges["at"] >= cut].sample(frac=2, replace=True, random_state=0)
        future[entry["dst-column"]] += 5000
        future["points"] = 999.0
        pd.concat([edges[edges["at"] < cut], future]).to_parquet(tmp_path / f"{name}.parquet")
    (tmp_path / "schema.yaml").write_text(yaml.safe_dump(schema))
    found = []
    for name, file in {"true": f"{data}schema.yaml", "rewritten": tmp_path / "schema.yaml"}.items():
        out = tmp_path / name
        sagepipe.run(
            schema=file, targets=targets, target_type="driver", static="driver", out=out, **SMALL | {"max_steps": 20}
        )
        sagepipe.embed(graph=out / "graph", model=out / "model", targets=targets, out=out / "rows")
        found.append(rows_in(out / "rows" / "type=driver"))
    past, gaps = found[0]["time"] <= cut, (found[0]["prediction"] - found[1]["prediction"]).abs()
    assert gaps[past].max() < 1e-4 < 0.01 < gaps[~past].max()


def test_a_cut_off_run_resumes_with_its_fitted_encoders(bank, tmp_path):
    graph, targets, _ = bank
    settings = SMALL | {"targets": targets, "epochs": 2}
    train_until_its_first_checkpoint(graph, tmp_path / "cut", **settings)
    for name in ("cut", "whole"):
        sagepipe.train(graph=graph, out=tmp_path / name, **settings)
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")


def test_a_night_is_as_of_its_date_and_recommends_from_what_was_known(bank, tmp_path):
    (graph, _, model), root = bank, tmp_path / "root"
    for number in (60, 61):
        date = str(day(number).date())
        sagepipe.nightly(
            schema=graph.parent / "schema.yaml",
            model=model,
            root=root,
            date=date,
            predictions=True,
            recommend=12,
            relation="paid",
            include_linked=False,
        )
        assert_same_rows(
            rows_in(root / f"date={date}" / "type=account"),
            embedded(graph, model, tmp_path / date, at=date, predictions=True),
        )
    paid, top = Bank().tables["paid"], pd.read_parquet(root / f"date={date}" / "_recommendations")
    known = set(paid[paid["at"] < day(61)][["src", "dst"]].itertuples(index=False))
    assert (
        set(top[["src", "dst"]].itertuples(index=False))
        == {(src, dst) for src in range(60) for dst in range(12)} - known
    )


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"id": [0, 999]}, "row 2: .* has no account with the id 999"),
        ({"time": [day(5), None]}, "row 2: the time in column 'time' is missing"),
        ({"time": [day(5).tz_localize("UTC")] * 2}, "without a time zone, and .* with a time zone"),
        ({"time": [1.7e9] * 2}, "plain numbers"),
        ({"time": [day(-9)] * 2}, "2 of the 2 rows .* see no timed edge"),
        ({"label": None}, "null in every row"),
    ],
)
def test_targets_that_cannot_be_right_are_refused(bank, tmp_path, columns, cause):
    pd.DataFrame({"id": [0, 1], "time": [day(5), day(6)], "label": [0, 1]} | columns).to_parquet(tmp_path / "t")
    with pytest.raises(sagepipe.InputError, match=cause):
        sagepipe.train(graph=bank[0], targets=tmp_path / "t", horizon=0, out=tmp_path / "model", **SMALL)


def test_a_target_before_all_edges_is_embedded_without_them(bank, tmp_path, said):
    pd.DataFrame({"id": [3, 3, 3], "time": day([-400, -500, 50])}).to_parquet(tmp_path / "t")
    rows = embedded(bank[0], bank[2], tmp_path / "rows", targets=tmp_path / "t")
    assert list(rows) == ["id", "time", "embedding", "prediction", "probabilities", "score", "split"]
    assert rows["score"][0] == pytest.approx(rows["score"][1], abs=1e-6) != rows["score"][2]
    assert "2 of the 3 rows" in said.text


@pytest.mark.parametrize(
    ("command", "settings", "cause"),
    [
        ("embed", {"at": "1735689600"}, "is not a valid time for the graph"),
        ("embed", {"at": "2025-02-01T00:00+01:00"}, "with a time zone"),
        ("train", {"sampler": "dgl"}, "the graph has times"),
        ("train", {"aggregator": "lstm"}, "does not go with the times"),
        ("train", {"objective": "link"}, "Leave out --objective"),
    ],
)
def test_flags_that_do_not_go_with_times(bank, tmp_path, command, settings, cause):
    settings |= {"model": bank[2]} if command == "embed" else {"targets": bank[1]}
    with pytest.raises(sagepipe.InputError, match=cause):
        getattr(sagepipe, command)(graph=bank[0], out=tmp_path / "out", **settings)
