"""Saves and loads a model's `model.safetensors`. Its manifest says how to rebuild the modules."""

import numpy as np
import safetensors.torch
import torch

from partitioning.formats.inventory import PROFILE, WEIGHTS
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError
from pipeline.nn.dgl_layer import warn_if_edited
from pipeline.nn.encoder import FeatureEncoder
from pipeline.nn.model import GraphSAGE, Model
from pipeline.settings import TASKS, TrainSettings, resolve


def save_model(folder: Folder, model: Model, profile: np.ndarray) -> None:
    """Writes the model's tensors, with the `profile` of its training features that `nightly` checks against."""
    tensors = model.encoder.tensors | {PROFILE: torch.from_numpy(profile)} | model.state_dict()
    copies = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    folder.write(WEIGHTS, safetensors.torch.save(copies))


def load_saved_model(folder: Folder, manifest: ModelManifest) -> Model:
    """Returns the model on the CPU. This imports the class of its --layer, so call `check_layer_named` first."""
    tensors = safetensors.torch.load(manifest.inventory(folder).read(WEIGHTS))
    warn_if_edited(folder, manifest)
    del tensors[PROFILE]
    encoder, settings = FeatureEncoder.from_tensors(manifest.encoding, tensors), TrainSettings(**manifest.settings)
    with torch.random.fork_rng([]):
        head = resolve(TASKS, manifest.objective).new_head(settings.dim, len(manifest.classes or ()))
        model = Model(encoder, GraphSAGE(encoder.out_feats, settings), head)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"The tensors of {folder} no longer fit its --layer. {error}") from None
    return model
