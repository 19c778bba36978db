"""Each default comes from the right layer, and each refusal comes before the work that it would waste."""

import dataclasses
import subprocess
import sys

import pytest

import sagepipe
from jobs.commands.partition import Partitioning, PartitionRequest
from jobs.commands.train import TrainJobSettings
from jobs.common.request import open_request
from partitioning.construct.outline import GraphOutline
from partitioning.formats.graph import Graph
from partitioning.formats.types import NodeSchema, RelationSchema
from partitioning.io import Folder, InputError, PartitionSettings
from pipeline.config.plan import plan_run
from pipeline.config.registry import TASKS, TaskEntry
from pipeline.config.search_space import candidates
from tests.graphs import ROOT


def planned(graph, **flags):
    with open_request(TrainJobSettings, (), flags) as request:
        return plan_run(request, Graph.open(Folder(graph)))


def resolved(plan, *names):
    return [plan.all_settings()[name] for name in names]


@pytest.mark.parametrize(
    ("kind", "flags", "expected"),
    [
        ("classes", {}, {"dim": (256, "built-in")}),
        ("classes", {"dim": 256, "preset": "strong"}, {"dim": (256, "flag"), "dropout": (0, "built-in")}),
        ("two types", {"preset": "strong"}, {"dim": (128, "link")}),
        ("two types", {}, {"batch_size": (128, "link"), "negatives": (20, "built-in")}),
        ("two types", {"batch_size_per_worker": 8}, {"batch_size": (512, "built-in")}),
        ("bank", {"relation": "paid"}, {"negatives": (4, "link"), "fanouts": ((25,), "link")}),
    ],
    ids=str,
)
def test_each_setting_has_the_value_and_the_origin_of_the_highest_layer(lake, kind, flags, expected):
    assert resolved(planned(lake.graph(kind), **flags), *expected) == list(expected.values())


def test_a_flag_beats_a_config_file_which_beats_the_defaults_of_targets(lake, tmp_path):
    (tmp_path / "run.yaml").write_text("dim: 32\nseed: 3\n")
    plan = planned(lake.graph("bank"), targets=lake.targets, config=tmp_path / "run.yaml", seed=4)
    assert resolved(plan, "seed", "dim", "dropout") == [(4, "flag"), (32, "config file"), (0.3, "targets")]


def test_overrides_bring_the_defaults_that_the_same_flags_would(lake):
    graph = lake.graph("classes")
    tried = planned(graph, dim=8).with_overrides({"objective": "link", "dropout": 0.1})
    assert tried.settings == planned(graph, dim=8, objective="link", dropout=0.1).settings
    assert resolved(tried, "dim", "dropout", "patience") == [(8, "flag"), (0.1, "tune"), (2, "link")]
    assert tried.with_overrides({}).settings == planned(graph, dim=8).settings


@pytest.mark.parametrize(
    ("kind", "flags", "objective", "head", "with_ids"),
    [
        ("classes", {}, "supervised", "classification", []),
        ("classes", {"task": "regression", "id_embeddings": "on"}, "supervised", "regression", ["node"]),
        ("numbers", {"objective": "both"}, "both", "regression", []),
        ("unlabelled", {}, "unsupervised", None, []),
        ("two types", {}, "link", None, ["item", "user"]),
        ("shop", {"relation": "bought"}, "link", None, ["item", "tag", "user"]),
        ("shop", {"id_embeddings": "off"}, "supervised", "classification", []),
    ],
    ids=str,
)
def test_the_objective_the_head_and_the_id_vectors(lake, kind, flags, objective, head, with_ids):
    plan = planned(lake.graph(kind), **flags)
    assert (plan.objective, plan.head) == (objective, head)
    assert sorted(name for name, width in plan.id_dims.items() if width) == with_ids


@pytest.mark.parametrize(
    ("flags", "memory", "useful"),
    [
        ({}, 1e9, 1),
        ({"batch_size": 2048}, 1e9, 4),
        ({"batch_size": 2048, "id_embeddings": "on"}, 1e9, 1),
        ({"batch_size_per_worker": 512}, 1e9, None),
        ({"store": "partitioned"}, 1e9, None),
        ({}, 1e3, None),
        ({"memory_gb": 1e-6}, 1e9, None),
        ({"store": "replicated"}, 1e3, 1),
    ],
    ids=str,
)
def test_the_gpus_that_training_gains_from(lake, flags, memory, useful):
    assert planned(lake.graph("classes"), **flags).useful_gpus(memory) == useful


TARGETS = object()  # stands for the table that fits the graph
REFUSED_IN_TRAINING = [
    ("classes", {"track": "tensorboard", "track_dir": "s3://bucket/runs"}, "--track-dir .* is a URL"),
    ("classes", {"init_from": "no-such-model"}, "no-such-model does not exist"),
    ("classes", {"minutes": 0}, "--minutes 0 .* no checkpoint"),
    ("classes", {"horizon": "3 days"}, "are for --targets"),
    ("classes", {"relation": "edge"}, "--relation is for learning from edges"),
    ("classes", {"relation_fanouts": {"edge": [3]}}, "gives edge 1 layers"),
    ("classes", {"metric": "mae"}, "--metric mae needs numbers"),
    ("classes", {"objective": "link", "metric": "roc_auc"}, "use recall_at_20 or ndcg_at_20 or mrr"),
    ("classes", {"objective": "link", "task": "regression"}, "--task is for learning from labels"),
    ("classes", {"objective": "both", "label_inputs": True}, "--label-inputs needs"),
    ("classes", {"sampler": "dgl", "store": "partitioned"}, "the store is partitioned"),
    ("classes", {"layer": "no_such_module:Layer"}, "no_such_module"),
    ("weighted", {"aggregator": "pool"}, "cannot use the edge weights"),
    ("numbers", {"class_weight": "balanced"}, "--class-weight needs classes"),
    ("numbers", {"task": "classification"}, "fractions cannot be classes"),
    ("numbers", {"threshold": "auto"}, "--threshold is for a model of two classes"),
    ("words", {"task": "regression"}, "--task regression needs a number"),
    ("lists", {"positive_class": 1}, "these labels are lists"),
    ("unlabelled", {"objective": "supervised"}, "needs labels"),
    ("unlabelled", {"class_weight": "balanced"}, "the objective is unsupervised"),
    ("unlabelled", {"target_recall": 0.9}, "--target-recall is for a model of two classes"),
    ("unlabelled", {"metric": "micro_f1"}, "use mrr or roc_auc"),
    ("counted", {"objective": "both"}, "back and forth in time"),
    ("counted", {"aggregator": "lstm"}, "random order"),
    ("counted", {"sampler": "dgl"}, "the graph has times"),
    ("counted", {"targets": TARGETS, "horizon": 0}, "--static nodes"),
    ("counted", {"targets": TARGETS, "static": "all"}, "Give --horizon"),
    ("bank", {}, "several relations"),
    ("bank", {"relation": "pays"}, "has no 'pays'"),
    ("bank", {"targets": TARGETS, "horizon": "soon"}, "not a span of time"),
    ("bank", {"targets": TARGETS, "static": "acount"}, "has no 'acount'"),
    ("bank", {"targets": TARGETS, "inductive": True}, "Leave out --inductive"),
    ("bank", {"targets": "no-such-table"}, "no-such-table"),
]
REFUSED_IN_EMBEDDING = [
    ("classes", {"predictions": True, "objective": "link"}, "--predictions needs .* is link\\."),
    ("two types", {"predictions": True}, "--predictions needs .* is link by default"),
    ("unlabelled", {"predictions": True}, "--predictions needs .* is unsupervised by default"),
    ("classes", {"at": "2025-01-01"}, "--at needs times"),
    ("bank", {"relation": "paid", "at": "tomorrow"}, "--at 'tomorrow' is not a valid time"),
    ("counted", {"at": "tomorrow"}, "--at 'tomorrow' is not a valid time"),
]


@pytest.mark.parametrize(("kind", "flags", "message"), REFUSED_IN_TRAINING + REFUSED_IN_EMBEDDING, ids=str)
@pytest.mark.parametrize("dry_run", [False, True])
def test_run_refuses_before_it_partitions(lake, tmp_path, kind, flags, message, dry_run):
    with pytest.raises(InputError, match=message):
        sagepipe.run(**lake.tables[kind] | _with_targets(lake, kind, flags), out=tmp_path / "out", dry_run=dry_run)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("kind", "flags", "message"), REFUSED_IN_TRAINING, ids=str)
def test_train_refuses_on_the_driver(lake, tmp_path, no_workers, kind, flags, message):
    with pytest.raises(InputError, match=message):
        sagepipe.train(graph=lake.graph(kind), out=tmp_path / "model", **_with_targets(lake, kind, flags))


def _with_targets(lake, kind, flags):
    table = lake.targets if kind == "bank" else lake.numbered_targets
    return {name: table if value is TARGETS else value for name, value in flags.items()}


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("bank", {"relation": "paid", "at": "2020-01-01"}, "no shop from before 2020-01-01"),
        ("counted", {"at": "2025-01-01"}, "is not a valid time for the graph"),
        ("counted", {"targets": TARGETS, "static": "all", "horizon": "3 days"}, "plain numbers"),
    ],
    ids=str,
)
def test_what_needs_the_times_themselves_is_refused_before_training(lake, tmp_path, no_workers, kind, flags, message):
    with pytest.raises(InputError, match=message):
        sagepipe.run(**lake.tables[kind] | _with_targets(lake, kind, flags), out=tmp_path, parts=1)
    assert [path.name for path in tmp_path.iterdir()] == ["graph"]


@pytest.mark.parametrize("folder", ["model", "embeddings"])
def test_run_refuses_a_foreign_folder_of_a_later_stage_at_once(lake, tmp_path, folder):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        sagepipe.run(**lake.tables["classes"], out=tmp_path)
    assert not (tmp_path / "graph").exists()


@pytest.mark.parametrize("kind", ["words", "lists", "weighted", "counted", "edges only", "shop", "bank"])
def test_an_outline_has_the_columns_of_the_graph_that_is_then_made(lake, tmp_path, kind):
    request = PartitionRequest(**lake.tables[kind], out=tmp_path)
    tables = Partitioning(request, Folder(tmp_path), request.subset(PartitionSettings), request).build_plan
    outline = GraphOutline(Folder(tmp_path), tables)
    graph = Graph.open(Folder(lake.graph(kind)))

    def columns(of_graph):
        found = {"times": of_graph.manifest.timeline and of_graph.manifest.timeline.kind}
        for name, nodes in of_graph.manifest.node_types.items():
            found[name] = [_fields(nodes, NodeSchema), nodes.label_type]
        for name, relation in of_graph.manifest.relations.items():
            found[name] = _fields(relation, RelationSchema)
        return found

    assert columns(outline) == columns(graph)
    assert outline.edge_sets.keys() == graph.edge_sets.keys()
    assert graph.manifest.edges <= outline.manifest.edges < 1.5 * graph.manifest.edges


def _fields(stats, schema):
    """But for the delay, which only the rows can tell."""
    names = {field.name for field in dataclasses.fields(schema)} - {"delay"}
    return {name: getattr(stats, name) for name in names}


@pytest.mark.parametrize(("from_labels", "tries_recipes"), [(True, True), (False, False)])
def test_an_added_objective_has_settings_to_tune(lake, monkeypatch, from_labels, tries_recipes):
    monkeypatch.setitem(TASKS, "both", TaskEntry("mine:task", from_labels))
    plan = planned(lake.graph("classes"), objective="both", dim=8)
    tried = list(zip(range(10), candidates(plan), strict=False))
    names = {name for _, flags in tried for name in flags}
    assert ("architecture" in names, "learning_rate" in names, "dim" in names) == (tries_recipes, True, False)


def test_a_refusal_by_the_plan_needs_no_torch(lake):
    code = (
        "import sys, sagepipe\n"
        "try: sagepipe.train(graph=sys.argv[1], out=sys.argv[1] + '-model', metric='mae')\n"
        "except sagepipe.InputError as error: print(error, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, lake.graph("classes")], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.startswith("--metric mae needs") and done.stdout.endswith("False\n"), done.stderr
