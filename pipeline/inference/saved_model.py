"""Saves and loads a model's `model.safetensors`. Its manifest says how to rebuild the modules."""

import numpy as np
import safetensors.torch
import torch

from partitioning.formats.layout import WEIGHTS, edge_profile_tensor, input_tensor
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError
from pipeline.config.settings import TrainSettings
from pipeline.encoders.columns import ColumnSchema
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.heads.head import load_head
from pipeline.nn.layer_edits import check_unedited
from pipeline.nn.model import Model, new_model


def save_model(folder: Folder, model: Model, profiles: dict[str, np.ndarray]) -> None:
    """Writes the model's tensors, with the `profiles` of its training features that `nightly` checks against."""
    tensors = model.stored_tensors() | {name: torch.from_numpy(profile) for name, profile in profiles.items()}
    copies = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    folder.write(WEIGHTS, safetensors.torch.save(copies))


def load_saved_model(folder: Folder, manifest: ModelManifest, allow_edits: bool = False) -> Model:
    """Returns the model on the CPU, without id vectors. This imports any --layer, so call `check_layer_named` first.

    `allow_edits` is for training on from its weights, since those may then adapt to a layer that was edited.
    """
    tensors = safetensors.torch.load(manifest.inventory(folder).read(WEIGHTS))
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("profile.")}
    settings = TrainSettings(**manifest.settings)
    encoders = {}
    for node_type, encoding in manifest.encodings.items():
        schema = ColumnSchema.of_nodes(manifest.node_types[node_type], manifest.future_dates)
        encoders[node_type] = NodeEncoder.from_tensors(schema, encoding, node_type, tensors)
        del tensors[input_tensor(node_type, "profile")]
    for relation in manifest.relations:
        tensors.pop(edge_profile_tensor(relation), None)
    with torch.random.fork_rng([]):
        model = new_model(
            encoders,
            manifest.edge_encodings,
            settings,
            manifest,
            load_head(manifest),
            manifest.target_type,
            label_fields=vars(manifest),
            labelled_relation=manifest.labelled_relation,
        )
    try:
        model.load_stored_tensors(tensors)
    except RuntimeError as error:
        raise InputError(f"The tensors of {folder} no longer fit its --layer. Restore its code. {error}") from None
    if not allow_edits:
        check_unedited(folder, manifest, model)
    model.fingerprint = manifest.fingerprint
    return model
