"""The model that training starts from: random from the seed, or with the weights of --init-from."""

from dataclasses import replace

import torch

from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError, listed, log
from pipeline.heads.head import head_of
from pipeline.heads.numbers import NumberHead
from pipeline.inference.saved_model import load_saved_model
from pipeline.nn.layer_edits import edited_modules
from pipeline.nn.model import Model, new_model
from pipeline.training.pretraining.id_vectors import can_pretrain_ids, pretrain_ids
from pipeline.training.run import TrainingRun
from pipeline.workflows.encoders import edge_encodings, new_id_tables, node_encoders


def starting_model(run: TrainingRun) -> Model:
    """Returns the same model on every worker, on its device and with the task's head. A collective."""
    spec = run.spec
    task = run.task
    earlier = _load_earlier(*spec.init_from) if spec.init_from else None
    encoders = node_encoders(run)
    label_fields = task.head.manifest_fields()
    with torch.random.fork_rng([]):
        torch.manual_seed(spec.settings.seed)
        model = new_model(
            encoders,
            edge_encodings(spec),
            spec.settings,
            spec.graph.manifest,
            task.head,
            task.seeds.node_type,
            label_fields=label_fields,
            labelled_relation=task.labelled_relation,
        )
    task.objective.init_layers(model)
    task.head.init_weights(head_of(earlier) if earlier else None)
    if run.checkpoint and not run.checkpoint.has_link and isinstance(task.head, NumberHead):
        task.head.label_scale = replace(task.head.label_scale, link=None)
    if earlier:
        try:
            model.start_from(earlier)
        except RuntimeError as error:
            raise InputError(f"The tensors of --init-from do not fit --layer. {error}") from None
    model.to(run.worker.device)
    model.id_tables = new_id_tables(spec, run.worker, task.split.training_view, encoders)
    if not run.checkpoint and can_pretrain_ids(run, model):
        pretrain_ids(run, model)
    return model


def _load_earlier(folder: Folder, manifest: ModelManifest) -> Model:
    model = load_saved_model(folder, manifest, allow_edits=True)
    edited = edited_modules(manifest)
    if edited:
        log.warning("The code of %s has changed since --init-from was trained. The new code trains.", listed(edited))
    return model
