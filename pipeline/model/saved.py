"""A trained model as a folder: `model.safetensors`, and a manifest that says how to use it."""

import hashlib
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch

from partitioning.errors import InputError
from partitioning.storage import Folder
from pipeline.model.sage import Sage
from pipeline.settings import TrainSettings
from pipeline.stores.features import Encoding, Scaler

WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Model:
    network: Sage
    scaler: Scaler

    def save(self, folder: Folder) -> str:
        """Writes the weights, and returns their fingerprint."""
        tensors = {"input.mean": self.scaler.mean, "input.scale": self.scaler.scale, **self.network.state_dict()}
        data = safetensors.torch.save({name: tensor.cpu().clone() for name, tensor in tensors.items()})
        folder.write(WEIGHTS, data)
        return _fingerprint(data)

    @classmethod
    def load(cls, folder: Folder, manifest: dict[str, Any]) -> "Model":
        data = folder.read(WEIGHTS) if folder.exists(WEIGHTS) else b""
        if _fingerprint(data) != manifest["fingerprint"]:
            raise InputError(f"{folder}/{WEIGHTS} is missing, damaged or another model's. Restore it, or train again.")
        tensors = safetensors.torch.load(data)
        scaler = Scaler(Encoding(**manifest["encoding"]), tensors.pop("input.mean"), tensors.pop("input.scale"))
        with torch.random.fork_rng([]):
            network = Sage(TrainSettings(**manifest["settings"]), len(scaler.mean), len(manifest["classes"] or ()))
        network.load_state_dict(tensors)
        return cls(network, scaler)


def _fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
