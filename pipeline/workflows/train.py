"""A worker's whole part in `train`, and in a trial of `tune`. Every step but the last is a collective."""

import functools
from typing import TYPE_CHECKING, NamedTuple

from partitioning.formats.manifest import ModelManifest
from partitioning.io import InputError
from pipeline.config.settings import WorkerSettings
from pipeline.config.train_spec import TrainSpec
from pipeline.nn.matmul_backends import fastest_backend, using_backend
from pipeline.reports.projection import Projection
from pipeline.stores.out_of_memory import explaining_out_of_memory
from pipeline.training.fit import fit
from pipeline.workflows.exact_scores import final_scores, score_exactly
from pipeline.workflows.open_stores import OpenStores
from pipeline.workflows.report import Findings, inspect_model, typical_inputs
from pipeline.workflows.saving import describe, save
from pipeline.workflows.set_up import set_up
from pipeline.workflows.starting_model import starting_model

if TYPE_CHECKING:
    from pipeline.reports.baselines import BaselineRows

_TO_SAVE_MEMORY = "lower --batch-size, --fanouts or --dim"


class Trained(NamedTuple):
    """What the first worker returns. The last two are for the report, and are None without one."""

    manifest: ModelManifest
    projection: Projection | None
    baseline_rows: "BaselineRows | None"  # the driver fits them, so that no GPU waits for that


def train(spec: TrainSpec, machine: WorkerSettings) -> Trained | None:
    """Runs on every worker. The first writes the weights, and returns their manifest."""
    run = set_up(spec, machine)
    backend = fastest_backend(run.worker, training=False)
    with explaining_out_of_memory(run.worker, _TO_SAVE_MEMORY), using_backend(backend):
        model = starting_model(run)
        stores = OpenStores(run, model)
        history = fit(run, model, stores.in_view, functools.partial(score_exactly, run, model))
        saved = save(run, model)

        # These two sample neighbours, so they come while the stores that training opened are still there.
        references = typical_inputs(run, model, stores)
        findings = inspect_model(run, model, stores, history, references) if spec.report else Findings()
        stores.close()

        scores = final_scores(run, model)
    if run.worker.group.rank:
        return None
    results = history.manifest_fields() | findings.manifest_fields() | scores.manifest_fields()
    manifest = describe(run, model, saved, sampler=stores.sampler.name, references=references, **results)
    return Trained(manifest, scores.projection, findings.baseline_rows)


def try_settings(spec: TrainSpec, machine: WorkerSettings) -> None:
    """Only trains, for a trial of `tune`. It logs each epoch, saves no model, and never scores the test."""
    run = set_up(spec, machine)
    if not run.task.split.validation:
        raise InputError(f"`tune` chooses by validation scores, and {spec.graph.folder} gives none. Check its split.")
    with explaining_out_of_memory(run.worker, _TO_SAVE_MEMORY):
        model = starting_model(run)
        stores = OpenStores(run, model)
        fit(run, model, stores.in_view, functools.partial(score_exactly, run, model), logs_earlier_epochs=True)
