"""What every kind of manifest has, and how one is read into its dataclass."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from partitioning.formats.from_json import from_json
from partitioning.formats.inventory import Inventory
from partitioning.formats.manifest.stored import WRITTEN_BY, exact_kind, read_stored_manifest, write_stored_manifest
from partitioning.formats.upgrades import upgraded
from partitioning.io import Folder, InputError

_CLASSES: dict[str, type["Manifest"]] = {}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The base of all manifests. A subclass says which it `reads`: a kind, or "night"."""

    kind: ClassVar[str]

    contents: dict[str, Any] = field(default_factory=dict)  # each file's `Digest`; in version 1, only part of it
    made_from: dict[str, Any] = field(default_factory=dict)  # the inputs and settings that decide the result

    def __init_subclass__(cls, reads: str | None = None) -> None:
        if reads:
            _CLASSES[reads] = cls

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Returns the manifest of a finished folder. `Manifest.read` takes any kind, and a subclass only its own."""
        stored = upgraded(folder, read_stored_manifest(folder, getattr(cls, "kind", None)))
        manifest = from_json(_CLASSES[exact_kind(stored)], stored)
        if not isinstance(manifest, cls):
            raise InputError(f"{folder} holds embeddings that `nightly` did not write. Move them away.")
        return manifest

    def write(self, folder: Folder) -> None:
        """Writes the manifest with a checksum, which marks the folder as finished."""
        write_stored_manifest(folder, self.kind, self.as_json())

    def as_json(self, *names: str) -> dict[str, Any]:
        """Returns the named fields, or else all, as plain JSON values."""
        values = json.loads(json.dumps(dataclasses.asdict(self)))
        return {name: values[name] for name in names or values}

    def inventory(self, folder: Folder) -> Inventory:
        """Returns a reader of the files in `folder` that checks them against this manifest."""
        return Inventory(folder, self.contents, self._how_to_mend())

    def _how_to_mend(self) -> str:
        return f"Restore it, or run the same `sagepipe {WRITTEN_BY[self.kind]}` again, which mends the {self.kind}."
