"""A flag is named as having no effect exactly where it has none."""

import re

import pytest

import sagepipe
from pipeline.config.unused_flags import RULES
from tests.pipeline.helpers import assert_same_weights, train

# Each flag with a value; a graph and flags with which it has no effect; and ones with which it has.
OF_RUN = [
    ({"header": "yes", "separator": ";", "quoting": "none"}, ("classes", {}), ("text", {})),
    ({"split_column": ""}, ("edges only", {}), ("classes", {})),
    ({"both_directions": True}, ("two types", {}), ("classes", {})),
    ({"lstm_dim": 8}, ("classes", {}), ("classes", {"aggregator": "lstm"})),
    ({"dropout": 0.5}, ("two types", {}), ("two types", {"fanouts": "3,3"})),
    ({"dropout": 0.5}, ("classes", {"fanouts": "3"}), ("classes", {"fanouts": "3", "architecture": "residual"})),
    ({"id_dim": 4, "id_dropout": 0.1, "id_learning_rate": 0.1}, ("classes", {}), ("shop", {})),
    ({"quantile_codes": 4}, ("wide", {}), ("classes", {})),
    ({"feature_transform": "log"}, ("edges only", {}), ("edges only", {"edge_feature_columns": "weight"})),
    ({"neighbours": "uniform"}, ("classes", {}), ("counted", {})),
    ({"history": True}, ("classes", {}), ("counted", {})),
    ({"walk_loss": "paper", "walk_length": 2}, ("two types", {}), ("unlabelled", {})),
    ({"temperature": 0.1}, ("classes", {}), ("two types", {})),
    ({"temperature": 0.1}, ("unlabelled", {"walk_loss": "paper"}), ("classes", {"objective": "both"})),
    ({"negatives": 3}, ("unlabelled", {}), ("unlabelled", {"walk_loss": "paper"})),
    ({"negatives": 3}, ("bank", {"relation": "owns"}), ("bank", {"relation": "paid"})),
    ({"target_type": "item"}, ("shop", {"objective": "link"}), ("shop", {})),
    ({"patience": 1}, ("classes", {"epochs": 3}), ("classes", {})),
    ({"patience": 1}, ("classes", {"schedule": "cosine"}), ("classes", {"preset": "strong"})),
    ({"batch_size": 512}, ("classes", {"batch_size_per_worker": 8}), ("classes", {})),
    ({"track_dir": "runs"}, ("classes", {}), ("classes", {"track": "tensorboard"})),
    ({"placement": "host", "no_cuda_graph": True}, ("classes", {"device": "cpu"}), ("classes", {})),
    ({"row_cache_gb": 1}, ("classes", {"device": "cpu"}), ("classes", {"device": "cpu", "workers": 2})),
    (
        {"wait_seconds": 5, "stall_seconds": 5, "max_restarts": 1},
        ("classes", {"workers": 1}),
        ("classes", {"workers": 1, "address": "auto"}),
    ),
]
OF_NIGHTLY = [
    ({"store": "replicated"}, ("classes", {}), None),
    ({"max_score_shift": 1}, ("classes", {}), ("classes", {"predictions": True})),
    ({"max_flagged_change": 1}, ("classes", {"predictions": True}), ("bank", {"predictions": True})),
    ({"max_feature_shift": 1, "max_new_nodes_shift": 1, "max_column_change": 1}, ("edges only", {}), ("classes", {})),
    ({"max_edge_feature_shift": 1, "max_new_rows_shift": 1, "max_new_rows_change": 1}, ("classes", {}), ("bank", {})),
]
OF_EMBED = {"workers": 2, "address": "auto"}


def named(plan):
    warnings = [text for text in plan["warnings"] if "no effect" in text]
    flags = re.findall(r"--([a-z-]+)", " ".join(text.partition(" no effect")[0] for text in warnings))
    return {flag.replace("-", "_") for flag in flags}


@pytest.fixture(scope="module")
def models(lake, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind, flags in {"classes": {}, "edges only": {}, "bank": {"targets": lake.targets}}.items():
        train(lake.graph(kind), folder / kind, epochs=1, max_steps=1, dim=4, fanouts="2", **flags)
    return folder


@pytest.mark.parametrize(("flags", "unused", "used"), OF_RUN, ids=str)
def test_run_names_a_flag_only_where_it_has_no_effect(lake, tmp_path, flags, unused, used):
    (tmp_path / "edges.csv").write_text("src;dst\n1;2\n2;3\n")
    tables = lake.tables | {"text": {"edges": tmp_path / "edges.csv"}}
    for (kind, others), expected in [(unused, set(flags)), (used, set())]:
        assert named(sagepipe.run(**tables[kind] | others | flags, out=tmp_path / "out", dry_run=True)) == expected


@pytest.mark.parametrize(("flags", "unused", "used"), OF_NIGHTLY, ids=str)
def test_so_does_nightly(lake, models, tmp_path, flags, unused, used):
    def warned(kind, others):
        return named(
            sagepipe.nightly(**lake.tables[kind] | others | flags, model=models / kind, root=tmp_path, dry_run=True)
        )

    assert warned(*unused) == set(flags)
    if used:
        assert warned(*used) == set()


def test_so_does_embed_but_not_for_a_file_that_training_shares(lake, models, tmp_path):
    (tmp_path / "job.yaml").write_text("store: partitioned\n")
    job = {"graph": lake.graph("classes"), "model": models / "classes", "out": tmp_path / "out", "dry_run": True}
    assert named(sagepipe.embed(**job, **OF_EMBED, only="1,2")) == set(OF_EMBED)
    assert named(sagepipe.embed(**job, **OF_EMBED, config=tmp_path / "job.yaml")) == set()


def test_every_rule_has_a_case():
    tried = {name.removeprefix("no_") for flags, _, _ in OF_RUN + OF_NIGHTLY for name in flags} | set(OF_EMBED)
    assert tried == {name for rule in RULES for name in rule.names.split()}


@pytest.mark.parametrize(
    ("kind", "flags", "unused"),
    [
        (
            "wide",
            {"fanouts": "3"},
            {"lstm_dim": 3, "dropout": 0.5, "id_dim": 3, "id_dropout": 0.9, "id_learning_rate": 1, "negatives": 2}
            | {"quantile_codes": 4, "neighbours": "uniform", "walk_loss": "paper", "walk_length": 1, "temperature": 9}
            | {"patience": 1, "placement": "host", "row_cache_gb": 0},
        ),
        (
            "two types",
            {"objective": "link"},
            {"negatives": 2, "walk_length": 1, "feature_transform": "log", "target_type": "user"},
        ),
        ("unlabelled", {"walk_loss": "paper"}, {"temperature": 9}),
    ],
)
def test_the_flags_that_a_real_run_warns_of_change_no_weight(lake, tmp_path, said, kind, flags, unused):
    train(lake.graph(kind), tmp_path / "without", **flags)
    assert "no effect" not in said.text
    train(lake.graph(kind), tmp_path / "with", **flags | unused)
    assert named({"warnings": said.messages}) == set(unused)
    assert_same_weights(tmp_path / "with", tmp_path / "without")
