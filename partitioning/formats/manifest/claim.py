"""What an output holds while it is being made, and has no manifest yet."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any, Self

from partitioning.formats.layout import CLAIM
from partitioning.formats.manifest.stored import exact_kind, read_stored_manifest
from partitioning.io import Folder
from partitioning.io.storage import DRAFT

# The names that any release has given to a run's staging area.
STAGING_NAMES = re.compile(rf"({re.escape(DRAFT)}|removed-|[0-9-]{{11}})?[0-9a-f]{{32}}")


@dataclass(frozen=True)
class Claim:
    """An output's `_job.json`. It says what is being made there, before there is a manifest to say so."""

    kind: str
    made_from: dict[str, Any]
    format_version: int = 1

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        """Returns what a folder was made from, by its manifest or else its claim. None if neither can be read."""
        for read in (read_stored_manifest, lambda folder: folder.read_json(CLAIM)):  # version 1 has it in the claim
            with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                stored = read(folder)
                return cls(exact_kind(stored), dict(stored["made_from"]))
        return None
