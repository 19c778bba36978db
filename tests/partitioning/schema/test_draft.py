"""What `sagepipe schema` guesses."""

import numpy as np
import pandas as pd
import pytest
import yaml

import sagepipe
from sagepipe import InputError
from tests.graphs import ROOT
from tests.shop import shop

SHARED = ROOT.parent / "shared" / "data"
ODD = "a: #b\n'c\" 😀"


def test_a_draft_finds_the_links_and_leaves_out_what_would_leak(tmp_path):
    frames = shop()
    customers = frames["customers"].rename(columns={"customer": "id"})
    customers["orders"] = customers["id"].map(frames["orders"]["customer"].value_counts())
    customers[["lifetime_value", ODD, "no", f"total {ODD}"]] = np.random.default_rng(0).random((30, 4))
    customers["last_seen"] = customers["joined"] - pd.Timedelta(days=1)
    customers.to_parquet(tmp_path / "customers.parquet")
    orders = frames["orders"].rename(columns={"customer": "buyer_of_it"})
    orders.assign(paid=orders["at"] + pd.Timedelta(days=2), total=1.5).to_csv(tmp_path / "orders.csv", index=False)
    (tmp_path / "order lines").mkdir()
    frames["lines"].to_parquet(tmp_path / "order lines" / "part-0.parquet")
    (tmp_path / "broken.parquet").write_text("no")

    result = sagepipe.schema(tmp_path, out=tmp_path / "schema.yaml")
    text = (tmp_path / "schema.yaml").read_text()
    tables = yaml.safe_load(text)["tables"]
    assert tables == result["tables"]
    assert tables == {
        "skus": {"key": "sku"},
        "customers": {
            "path": "customers.parquet",
            "key": "id",
            "time-column": "joined",
            "feature-columns": ["age", ODD, "no"],
        },
        "order_lines": {
            "path": "order lines",
            "time-from": "order",
            "references": {"order": "orders", "sku": "skus"},
            "feature-columns": ["quantity", "price"],
        },
        "orders": {
            "path": "orders.csv",
            "key": "order",
            "time-column": "at",
            "references": {"buyer_of_it": "customers"},
            "feature-columns": ["total"],
        },
    }
    for column in ("orders", "lifetime_value", "last_seen", "paid"):
        assert any(f"# Left out: {column}" in line and "leak" in line for line in text.splitlines())
    assert list(result["skipped"]) == ["broken.parquet"]

    (tmp_path / "schema.yaml").write_text(text.replace("# questions", "questions").replace("#   churn", "  churn"))
    with pytest.raises(InputError, match="may have your edits"):
        sagepipe.schema(tmp_path, out=tmp_path / "schema.yaml")
    sagepipe.run(schema=tmp_path / "schema.yaml", question="churn", out=tmp_path / "out", dry_run=True)


def test_tables_without_links_are_refused(tmp_path):
    pd.DataFrame({"id": range(50)}).to_parquet(tmp_path / "things.parquet")
    pd.DataFrame({"quantity": [*range(50), 3]}).to_parquet(tmp_path / "counts.parquet")
    with pytest.raises(InputError, match="No column of counts, things"):
        sagepipe.schema(tmp_path, out=tmp_path / "schema.yaml")


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/data")
@pytest.mark.parametrize("data", ["retail", "ergast"])
def test_public_databases_get_the_links_and_times_of_their_own_schemas(tmp_path, data):
    drafted = sagepipe.schema(SHARED / data, out=tmp_path / "schema.yaml")["tables"]
    written = yaml.safe_load((SHARED / data / "schema.yaml").read_text())["tables"]
    assert set(drafted) == set(written)
    for name, entry in written.items():
        for key in ("references", "time-column", "time-from", "static"):
            assert drafted[name].get(key) == entry.get(key), (name, key)
