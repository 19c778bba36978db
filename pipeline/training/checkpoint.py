"""Weights, optimiser, scaler and position in one safetensors file, so that a resumed run ends as an unbroken one."""

import contextlib
import hashlib
import json
import re
from dataclasses import asdict
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from partitioning.errors import InputError
from partitioning.progress import log
from partitioning.storage import Folder
from pipeline.stores.encoding import Encoding
from pipeline.stores.features import Scaler

FORMAT_VERSION = 2  # version 1 had no scaler, no buffers, and no workers in its position
_KEPT = 2


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    position: dict[str, Any]  # of the loop
    scaler: Scaler | None  # another number of workers would fit a slightly different one


class Checkpoints:
    def __init__(self, folder: Folder, run: str) -> None:
        """`run` is the fingerprint of the graph and settings that these checkpoints belong to."""
        self._folder, self._run = folder, run

    def save(self, scaler: Scaler, steps: int, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        about = {"format_version": FORMAT_VERSION, "run": self._run, "position": position}
        header = json.dumps(about | {"encoding": asdict(scaler.encoding)}).encode()
        tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
        tensors |= {"input.mean": scaler.mean, "input.scale": scaler.scale}
        data = safetensors.torch.save(tensors | {"header": torch.frombuffer(bytearray(header), dtype=torch.uint8)})
        self._folder.write(f"step-{steps:012}-{self._run[:8]}-{_digest(data)}.safetensors", data)
        with contextlib.suppress(PermissionError):  # a role that may not delete keeps them all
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
                encoding = Encoding(**header["encoding"]) if "encoding" in header else None
                scaler = Scaler(encoding, tensors["input.mean"], tensors["input.scale"]) if encoding else None
                return Checkpoint(tensors, header["position"], scaler)
        return None

    def _names(self) -> list[str]:
        """This run's, and those of format version 1, whose names do not say."""
        ours = re.compile(rf"step-[0-9]+-({self._run[:8]}-)?[0-9a-f]+\.safetensors")
        return list(filter(ours.fullmatch, self._folder.names()))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
