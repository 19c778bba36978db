"""A trained model as a folder: `model.safetensors`, and a manifest that says how to use it."""

from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch

from partitioning.errors import InputError
from partitioning.inventory import WEIGHTS, Inventory
from partitioning.storage import Folder
from pipeline.model.imported import warn_if_edited
from pipeline.model.profile import PROFILE
from pipeline.model.sage import Sage
from pipeline.settings import TrainSettings
from pipeline.stores.encoding import Encoding
from pipeline.stores.features import Scaler


@dataclass(frozen=True)
class Model:
    network: Sage
    scaler: Scaler
    profile: torch.Tensor  # of the training graph's features

    def save(self, folder: Folder) -> None:
        tensors = {"input.mean": self.scaler.mean, "input.scale": self.scaler.scale, PROFILE: self.profile}
        tensors |= self.network.state_dict()
        data = safetensors.torch.save(
            {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        )
        folder.write(WEIGHTS, data)

    @classmethod
    def load(cls, folder: Folder, manifest: dict[str, Any]) -> "Model":
        """This imports the class of a model made with --layer, so the caller must have called `check_layer_named`."""
        tensors = safetensors.torch.load(Inventory.of(folder, "model", manifest).read(WEIGHTS))
        warn_if_edited(folder, manifest)
        profile = tensors.pop(PROFILE)
        scaler = Scaler(Encoding(**manifest["encoding"]), tensors.pop("input.mean"), tensors.pop("input.scale"))
        with torch.random.fork_rng([]):
            network = Sage(TrainSettings(**manifest["settings"]), len(scaler.mean), len(manifest["classes"] or ()))
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            raise InputError(f"The tensors of {folder} no longer fit its --layer. {error}") from None
        return cls(network, scaler, profile)
