"""The names and headers of checkpoint files.

Each is one safetensors file, with its header as a tensor of JSON bytes. Learned id vectors are too large for that, so
their owners write them first, to files that the header names.
"""

import contextlib
import dataclasses
import fnmatch
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from partitioning.formats.encoding import Encoding
from partitioning.formats.from_json import from_json
from partitioning.formats.manifest import Epoch
from partitioning.formats.types import NODE_TYPE, NodeType
from partitioning.io import Folder, InputError, log
from partitioning.io.storage import DRAFT_NAMES

# Version 1 had no encoder, no buffers, and no `workers` in its position. Version 2 had one node type.
# Up to version 3, a regression head had no link function.
FORMAT_VERSION = 4
_KEPT = 2
_FILE_NAMES = re.compile(r"(step-[0-9]+(-[0-9a-f]{8})?|ids-[0-9]+-[0-9a-f]{8}/.+)-[0-9a-f]{16}\.safetensors")


def is_checkpoint_file(name: str) -> bool:
    """Returns whether a file in the checkpoints' folder is one that some run wrote, or began to write."""
    return bool(_FILE_NAMES.fullmatch(name) or DRAFT_NAMES.search(name))


@dataclass
class LoopPosition:
    """How far the training loop has come."""

    epochs: list[Epoch] = field(default_factory=list)  # the finished ones
    step: int = 0  # within the next epoch
    seconds: float = 0.0  # spent on those steps
    best_epoch: int = 0  # counted from 1
    workers: int = 1  # at the run's start, which is what --batch-size-per-worker is multiplied by
    pretrained: bool = False  # the id vectors were, which makes for short epochs at a low rate
    products: Literal["torch", "onednn", "bfloat16"] = "onednn"  # how a CPU multiplies; version 1 had only this way


@dataclass(frozen=True)
class CheckpointHeader:
    """What a checkpoint holds beside its tensors. `run` is the fingerprint of the graph and the settings."""

    run: str
    position: LoopPosition
    encodings: dict[NodeType, Encoding] = field(default_factory=dict)
    id_files: dict[NodeType, list[str]] = field(default_factory=dict)  # of the learned id vectors, one for each shard
    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @classmethod
    def parse(cls, data: bytes, url: str) -> "CheckpointHeader":
        """Reads the header of the checkpoint at `url`, and refuses one from a later release."""
        stored = json.loads(data)
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{url} was written by a newer sagepipe. Upgrade sagepipe.")
        if stored.get("encoding"):
            stored["encodings"] = {NODE_TYPE: stored["encoding"]}
        header: CheckpointHeader = from_json(cls, stored)
        return header


@dataclass(frozen=True)
class CheckpointFiles:
    """The checkpoints of one run. A file's name has its step, its run and a digest of its bytes."""

    folder: Folder
    run: str

    def write(self, steps: int, data: bytes) -> None:
        """Writes a checkpoint, and removes all but the newest two."""
        self.folder.write(f"step-{steps:012}-{self.run[:8]}-{_digest(data)}.safetensors", data)
        with contextlib.suppress(PermissionError):  # a role that may not delete keeps them all
            for name in self._names()[:-_KEPT]:
                self.folder.remove(name)
            oldest_kept = self._names()[0].split("-")[1]
            for name in fnmatch.filter(self.folder.names(), f"ids-*-{self.run[:8]}"):
                if name.split("-")[1] < oldest_kept:
                    self.folder.remove(name)

    def write_ids(self, steps: int, shard: str, data: bytes) -> str:
        """Writes one shard's id vectors for the checkpoint of a step, and returns the file's name."""
        name = f"ids-{steps:012}-{self.run[:8]}/{shard}-{_digest(data)}.safetensors"
        self.folder.write(name, data)
        return name

    def read(self, name: str) -> bytes | None:
        """Returns a file's bytes, or None if it is missing or damaged."""
        with contextlib.suppress(FileNotFoundError):
            data = self.folder.read(name)
            if name.endswith(f"-{_digest(data)}.safetensors"):
                return data
        log.warning("The checkpoint %s/%s is damaged, and is skipped.", self.folder, name)
        return None

    def newest_first(self) -> Iterator[tuple[str, bytes]]:
        """Yields the URL and bytes of each undamaged checkpoint. Only its header tells for sure whose it is."""
        for name in reversed(self._names()):
            data = self.read(name)
            if data:
                yield self.folder.url_of(name), data
            else:
                self.folder.remove(name)

    def _names(self) -> list[str]:
        """Lists this run's files, and those of format version 1, whose names do not include their run."""
        ours = re.compile(rf"step-[0-9]+-({self.run[:8]}-)?[0-9a-f]+\.safetensors")
        return list(filter(ours.fullmatch, self.folder.names()))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
