"""Weights, optimiser and position in one safetensors file, so that a resumed run ends as an unbroken one."""

import hashlib
import json
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from partitioning.errors import InputError
from partitioning.progress import log
from partitioning.storage import Folder

CHECKPOINTS = "_checkpoints"
FORMAT_VERSION = 2  # version 1 had no buffers, and no workers in its position
_KEPT = 2

Checkpoint = tuple[dict[str, Tensor], dict[str, Any]]  # the tensors, and the loop's position


class Checkpoints:
    def __init__(self, out: Folder, run: str) -> None:
        """`run` is the fingerprint of the graph and settings that these checkpoints belong to."""
        self._folder, self._run = out / CHECKPOINTS, run

    def save(self, steps: int, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        header = json.dumps({"format_version": FORMAT_VERSION, "run": self._run, "position": position}).encode()
        tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
        data = safetensors.torch.save(tensors | {"header": torch.frombuffer(bytearray(header), dtype=torch.uint8)})
        self._folder.write(f"step-{steps:012}-{_digest(data)}.safetensors", data)
        for name in self._names()[:-_KEPT]:
            self._folder.remove(name)

    def latest(self) -> Checkpoint | None:
        for name in reversed(self._names()):
            data = self._folder.read(name)
            if not name.endswith(f"-{_digest(data)}.safetensors"):
                log.warning("The checkpoint %s/%s is damaged, and is passed over.", self._folder, name)
                self._folder.remove(name)
                continue
            tensors = safetensors.torch.load(data)
            header = json.loads(tensors.pop("header").numpy().tobytes())
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self._folder}/{name} was written by a newer sagepipe. Upgrade sagepipe.")
            if header["run"] == self._run:
                return tensors, header["position"]
        return None

    def _names(self) -> list[str]:
        return [name for name in self._folder.names() if name.startswith("step-")]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
