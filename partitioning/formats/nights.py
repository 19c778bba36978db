"""The reader of a root: the folder in which `nightly` publishes one folder of embeddings for each date."""

import contextlib
import datetime
import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from partitioning.formats.embeddings import Embeddings
from partitioning.formats.graph import Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.layout import CLAIM, HELD, INPUTS, LATEST, MANIFEST, NIGHT_PREFIX
from partitioning.formats.manifest import Claim, EmbeddingsManifest, NightManifest, is_finished
from partitioning.formats.types import NODE_TYPE, NodeType
from partitioning.io import DamagedError, Folder, InputError, is_local

NIGHT_CLAIM = Claim("night", {})
INPUT_KINDS = ("graph", "model")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")  # a user's copy, such as date=2026-01-31.bak, is no night
_UNREADABLE = FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError


@dataclass(frozen=True)
class Night(Embeddings):
    """The embeddings of one night."""

    manifest: NightManifest

    @property
    def shards(self) -> int:
        """The number of shards that the chosen type had in that night's graph."""
        return self.manifest.findings[self.node_type or NODE_TYPE].shards

    def if_it_has(self, node_type: NodeType) -> Self | None:
        """Returns the night's embeddings of one type, or None if that type is newer."""
        return self.of_type(node_type) if node_type in self.types else None

    def nodes_left_out(self, graph: Graph, node_type: NodeType) -> np.ndarray:
        """Returns the sorted nodes of the night's own graph that it has no row for, if it has their type."""
        of_type = self.if_it_has(node_type)
        node_set = graph.node_sets[node_type]
        is_left_out = np.full(node_set.num_nodes, of_type is not None)
        for batch in of_type.batches(["id"]) if of_type else ():
            is_left_out[node_set.find(hash_ids(batch["id"]))] = False
        return np.flatnonzero(is_left_out)


def open_embeddings(folder: Folder) -> Embeddings:
    """Opens a folder of embeddings, or if it is a root, its latest night."""
    root = Root(folder)
    date = root.latest_date()
    if date:
        return root.open(date)
    if root.held_dates():
        raise InputError(f"{folder} has no published night. Those that were held back are in {folder / HELD}.")
    manifest = EmbeddingsManifest.read(folder)
    if manifest.of_targets:
        raise InputError(
            f"{folder} has the rows of a targets table, and one row for each node is needed. Use `embed --at` for that."
        )
    return Embeddings(folder, manifest)


class Root:
    """A folder of nights: one `date=...` folder for each, and `_latest.json`, which points at the newest."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def folder_of(self, date: str) -> Folder:
        """Returns where the night of `date` is, or would be."""
        return self.folder / f"{NIGHT_PREFIX}{date}"

    def latest_date(self) -> str | None:
        """Returns the date in `_latest.json`, or None if there is no such file."""
        try:
            return datetime.date.fromisoformat(self.folder.read_json(LATEST)["date"]).isoformat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError):
            raise DamagedError(
                f"{self.folder}/{LATEST} is cut off or damaged.",
                advice="Restore it, or run `sagepipe nightly` for the latest date again, which writes it anew.",
            ) from None

    def claimed_dates(self) -> list[str]:
        """Lists the dates of all folders that `nightly` wrote, be they finished or not."""
        dates = [name.removeprefix(NIGHT_PREFIX) for name in self.folder.names() if name.startswith(NIGHT_PREFIX)]
        return [date for date in dates if _DATE.fullmatch(date) and is_night(self.folder_of(date))]

    def held_dates(self) -> list[str]:
        """Lists the dates of the nights that are held back."""
        held = self.folder / HELD
        return [date for date in held.names() if _DATE.fullmatch(date) and is_night(held / date)]

    def expired(self, keep: int, date: str) -> list[str]:
        """Returns the nights that are not among the newest `keep`, once the night of `date` is published."""
        dates = sorted({*self.dates(), date})
        return [other for other in dates[:-keep] if other != date]

    def dates(self) -> list[str]:
        """Lists the dates of the published nights, in order."""
        return [date for date in self.claimed_dates() if is_finished(self.folder_of(date))]

    def open(self, date: str) -> Night:
        return Night(self.folder_of(date), NightManifest.read(self.folder_of(date)))

    def latest(self) -> Night:
        """Returns the night that `_latest.json` points at."""
        date = self.latest_date()
        if not date and is_finished(self.folder):
            raise InputError(f"{self.folder} is one result, and no root. Give the folder that `nightly` had as --root.")
        if not date:
            raise InputError(f"{self.folder} has no published night. Check the path, or run `sagepipe nightly` first.")
        return self.open(date)

    def input_folder(self, night_id: str, kind: str) -> Folder:
        """Returns where one of the `INPUT_KINDS` of a night is kept, while that is the latest."""
        return self.folder / f"{INPUTS}/{night_id}/{kind}"

    def has_inputs(self, night: Night) -> bool:
        return all(is_finished(self.input_folder(night.manifest.id, kind)) for kind in INPUT_KINDS)

    def inputs_of(self, night: Night) -> tuple[Folder, Folder]:
        """Returns the folders of the graph and the model that made the latest night."""
        if not self.has_inputs(night):
            raise InputError(
                f"{self.folder} has not kept the graph and the model of {night.manifest.date}: an earlier release made "
                "that night, or a later one was withdrawn. Run `sagepipe nightly`, for that date with --overwrite."
            )
        return self.input_folder(night.manifest.id, "graph"), self.input_folder(night.manifest.id, "model")

    def newest_by_model(self, model: str) -> Night | None:
        """Returns the newest night that a model made in the current space. It has the rotation for that model."""
        space = None
        for night in map(self.open, reversed(self.dates())):
            space = space or night.manifest.space
            if (night.manifest.model, night.manifest.space) == (model, space):
                return night
        return None


def is_night(folder: Folder) -> bool:
    """Returns whether `nightly` wrote a folder.

    The claim or the manifest will do, so that damage to one hides no night.
    """
    with contextlib.suppress(*_UNREADABLE):
        if folder.read_json(CLAIM)["kind"] == NIGHT_CLAIM.kind:
            return True
    with contextlib.suppress(*_UNREADABLE):
        return "measured" in folder.read_json(MANIFEST)
    return _is_being_removed(folder)


def _is_being_removed(folder: Folder) -> bool:
    return not is_local(folder.url) and folder.files() == [CLAIM] and not folder.has_json(CLAIM)
