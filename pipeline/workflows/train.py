"""A worker's whole part in `train`, and in a trial of a search. Every step but the last is a collective."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from partitioning.formats.manifest import ModelManifest
from partitioning.io import InputError
from partitioning.io.events import emit
from pipeline.config.settings import WorkerSettings
from pipeline.config.train_spec import TrainSpec
from pipeline.nn.matmul_backends import fastest_backend, using_backend
from pipeline.nn.model import Model
from pipeline.reports.evidence import Evidence
from pipeline.stores import Store
from pipeline.stores.features import SparseFeatureTable
from pipeline.stores.out_of_memory import explaining_out_of_memory
from pipeline.training.events import TrialEnded
from pipeline.training.fit import fit
from pipeline.training.run import TrainingRun
from pipeline.workflows.calibration import calibrate
from pipeline.workflows.exact_scores import final_scores, score_exactly
from pipeline.workflows.label_evidence import label_evidence
from pipeline.workflows.open_stores import OpenStores
from pipeline.workflows.ranking import fit_ranking
from pipeline.workflows.report import Findings, inspect_model, typical_inputs
from pipeline.workflows.saving import describe, save, with_pair_head
from pipeline.workflows.set_up import set_up
from pipeline.workflows.starting_model import starting_model

if TYPE_CHECKING:
    from pipeline.reports.baselines import BaselineRows

_TO_SAVE_MEMORY = "lower --batch-size, --fanouts or --dim"


class Trained(NamedTuple):
    """What the first worker returns. The last two are for the report, and are None without one."""

    manifest: ModelManifest
    evidence: Evidence | None
    baseline_rows: "BaselineRows | None"  # the driver fits them, so that no GPU waits for that


def train(spec: TrainSpec, machine: WorkerSettings) -> Trained | None:
    """Runs on every worker. The first writes the weights, and returns their manifest."""
    run = set_up(spec, machine)
    backend = fastest_backend(run.worker, training=False)
    with explaining_out_of_memory(run.worker, _TO_SAVE_MEMORY), using_backend(backend):
        model = starting_model(run)
        stores = OpenStores(run, model)
        history = fit(run, model, stores.in_view, functools.partial(score_exactly, run, model))
        calibrate(run, history)
        saved = save(run, model)

        # These two sample neighbours, so they come while the stores that training opened are still there.
        references = typical_inputs(run, model, stores)
        findings = inspect_model(run, model, stores, history, references) if spec.report else Findings()
        stores.close()

        scores = final_scores(run, model)
        ranking = fit_ranking(run, model)
        evidence = replace(ranking.evidence, comparison=ranking.evidence.comparison or scores.against_degree)
        if findings.baseline_rows:
            num_compared = run.worker.group.total(findings.baseline_rows.num_compared)
            evidence = label_evidence(run, model, stores, scores.labelled, references, num_compared)
            run.clock.lap("examples for the report")
    if run.worker.group.rank:
        return None
    results = history.manifest_fields() | findings.manifest_fields() | scores.manifest_fields()
    results = ranking.added_to(results)
    saved = with_pair_head(run, saved, ranking.head)
    manifest = describe(run, model, saved, sampler=stores.sampler.name, references=references, **results)
    return Trained(
        manifest, replace(evidence, projection=scores.projection) if spec.report else None, findings.baseline_rows
    )


def try_settings(spec: TrainSpec, machine: WorkerSettings, needs_validation: bool) -> None:
    """Only trains, for a trial. It logs each epoch, saves no model, and never scores the test."""
    run = set_up(spec, machine)
    if needs_validation and not run.task.split.validation:
        raise InputError(f"`tune` chooses by validation scores, and {spec.graph.folder} gives none. Check its split.")
    with explaining_out_of_memory(run.worker, _TO_SAVE_MEMORY):
        model = starting_model(run)
        stores = OpenStores(run, model)
        score = functools.partial(score_exactly, run, model)
        history = fit(run, model, stores.in_view, score, logs_earlier_epochs=True)
    store, _ = stores.in_view(run.task.split.training_view, run.task.seeds[:0])
    in_feats, nonzeros = _input_size(run, model, store)
    emit(TrialEnded(history.stopped_at_minutes is not None, in_feats, nonzeros))


def _input_size(run: TrainingRun, model: Model, store: Store) -> tuple[float, float | None]:
    """Returns the width of the average node's input, and if any are sparse, its number of stored values."""
    group = run.worker.group
    graph = run.spec.graph
    in_feats = 0.0
    stored = 0.0
    is_sparse = False
    for node_type, nodes in graph.node_sets.items():
        share = nodes.num_nodes / graph.manifest.nodes
        width = model.encoders[node_type].out_feats
        in_feats += share * width
        table = store.features.get(node_type)
        if isinstance(table, SparseFeatureTable):
            is_sparse = True
            stored += share * group.total(len(table.rows.values)) / max(group.total(len(table.rows)), 1)
        else:
            stored += share * width
    return in_feats, stored if is_sparse else None
