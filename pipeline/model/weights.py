"""A model's file of tensors, for readers that need no torch."""

import hashlib
from typing import Any

from partitioning.errors import InputError
from partitioning.storage import Folder

WEIGHTS = "model.safetensors"
PROFILE = "input.profile"


def weights_fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def read_weights(folder: Folder, manifest: dict[str, Any]) -> bytes:
    data = folder.read(WEIGHTS) if folder.exists(WEIGHTS) else b""
    if weights_fingerprint(data) != manifest["fingerprint"]:
        raise InputError(f"{folder}/{WEIGHTS} is missing, damaged or another model's. Restore it, or train again.")
    return data
