"""Writes a trained model's files, and makes the manifest that describes them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from partitioning.formats.layout import PAIR_HEAD, WEIGHTS, edge_profile_tensor, input_tensor
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Digest, fingerprint, log
from pipeline.config.clock import model_timeline
from pipeline.config.settings import TrainSettings
from pipeline.inference.id_files import IdFiles, save_id_vectors
from pipeline.inference.saved_model import load_saved_model, save_model
from pipeline.nights.feature_shift import edge_profile, node_profile
from pipeline.nights.training_profile import training_profile
from pipeline.nn.layer_edits import layer_outputs
from pipeline.nn.model import Model
from pipeline.search.pair_head import PairHead
from pipeline.training.run import TrainingRun


class SavedFiles(NamedTuple):
    id_files: IdFiles
    digests: dict[str, Digest]  # of all files only on the first worker


def save(run: TrainingRun, model: Model) -> SavedFiles:
    """Every worker writes its own id vectors, and the first the rest, which sets its model's fingerprint."""
    out = run.spec.out
    id_files, digests = save_id_vectors(out, model, run.worker)
    if run.worker.group.rank == 0:
        with out.recording() as weights:
            save_model(out, model, _profiles(run, model))
        digests = weights | digests
        model.fingerprint = _fingerprint(run, model, digests)
        with out.recording() as record:  # no part of the fingerprint, since it changes no embedding
            run.trained_on.write(out)
        digests |= record
    log.info("The weights are saved, and are now scored as `embed` would use them.")
    return SavedFiles(id_files, digests)


def with_pair_head(run: TrainingRun, saved: SavedFiles, head: PairHead | None) -> SavedFiles:
    """Writes any pair head. It is no part of the fingerprint, since it changes no embedding."""
    if head is None:
        return saved
    with run.spec.out.recording() as record:
        run.spec.out.write(PAIR_HEAD, head.to_bytes())
    return saved._replace(digests=saved.digests | record)


def _fingerprint(run: TrainingRun, model: Model, digests: dict[str, Digest]) -> str:
    of_weights: str = fingerprint(sorted(digests.items())) if model.id_tables else digests[WEIGHTS]["sha256"][:32]
    if run.spec.settings.positive_class is None:
        return of_weights
    # The same weights give other scores for the other class.
    return fingerprint([of_weights, run.task.head.manifest_fields().get("positive_class")])


def _profiles(run: TrainingRun, model: Model) -> dict[str, np.ndarray]:
    """Returns what the training data looked like, which `nightly` checks each night's against."""
    graph = run.spec.graph
    hidden_type = run.task.split.training_view.inductive
    profiles = {}
    for name, nodes in graph.node_sets.items():
        profiles[input_tensor(name, "profile")] = node_profile(nodes, model.encoders[name], name == hidden_type).figures
    for name, relation in graph.manifest.relations.items():
        if relation.has_features:
            assert model.edges is not None
            encoders = [model.edges.of_type[edge_type] for edge_type in relation.edge_types(name)]
            profiles[edge_profile_tensor(name)] = edge_profile(graph.predicted(name), encoders).figures
    return profiles | training_profile(graph, hidden_type)


def describe(run: TrainingRun, model: Model, saved: SavedFiles, **results: Any) -> ModelManifest:
    """Returns the manifest of the saved model, on the first worker. `results` are its fields from the other steps."""
    spec = run.spec
    task = run.task
    graph = spec.graph.manifest
    schema = graph.schema_fields()
    schema["timeline"] = model_timeline(graph, task.split.target_split)
    manifest = ModelManifest(
        fingerprint=str(model.fingerprint),
        contents=saved.digests,
        id_files=saved.id_files,
        graph=graph.fingerprint,
        init_from=spec.init_from[1].fingerprint if spec.init_from else None,
        settings=spec.settings.values(TrainSettings),
        layer_source=run.layer_source,
        layer_imports=run.layer_imports,
        encodings={name: encoder.encoding for name, encoder in model.encoders.items()},
        edge_encodings=model.edge_encodings,
        encoding=model.encoders[task.seeds.node_type].encoding,
        target_type=task.seeds.node_type,
        relation=task.relation,
        labelled_relation=task.labelled_relation,
        trained_until=task.split.training_view.before,
        target_split=task.split.target_split,
        question=spec.targets.question if spec.targets else None,
        future_dates=not run.has_own_times,
        objective=spec.objective,
        head=task.head.name,
        metric=task.metric,
        device=run.worker.device.type,
        workers=run.worker.group.size,
        store=run.worker.store_name,
        stage_seconds=run.clock.laps,
        **schema,
        **task.head.manifest_fields(),
        **results,
    )
    if not manifest.layer:
        return manifest
    reloaded = load_saved_model(spec.out, manifest, allow_edits=True)  # on the CPU, as it will be checked
    return replace(manifest, layer_outputs=layer_outputs(manifest, reloaded))
