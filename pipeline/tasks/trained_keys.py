"""Reads the saved hashes of a model's training examples, and corrects a later graph's split by them."""

import math
from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy

from partitioning.formats.graph import TEST, TRAIN, UNUSED, VAL
from partitioning.formats.id_hashes import mix
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder
from pipeline.runtime.process_group import ProcessGroup

TRAINED_ON = "trained_on.safetensors"
MOST_KEYS = 1 << 18
LARGEST_KEY = np.uint64(2**64 - 1)


@dataclass(frozen=True)
class KeySample:
    """A set of random keys, or if they are many, its `MOST_KEYS` smallest. Two such samples can be compared."""

    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # sorted
    until: np.ndarray = field(default_factory=lambda: np.empty(0))  # each key's labels tell of the times before this

    @property
    def limit(self) -> np.uint64:
        """The sample has all of the set's keys up to this one."""
        return self.keys[-1] if len(self.keys) == MOST_KEYS else LARGEST_KEY

    def adding(self, keys: np.ndarray, until: np.ndarray | float = math.inf) -> "KeySample":
        wanted = keys <= self.limit
        all_until = np.concatenate([self.until, np.broadcast_to(until, keys.shape)[wanted]])
        distinct, places = np.unique(np.concatenate([self.keys, keys[wanted]]), return_inverse=True)
        latest = np.full(len(distinct), -math.inf)
        np.maximum.at(latest, places, all_until)
        return KeySample(distinct[:MOST_KEYS], latest[:MOST_KEYS])

    def of_all_workers(self, group: ProcessGroup) -> "KeySample":
        """A collective."""
        limit = min(group.all_gather_object(self.limit))
        wanted = self.keys <= limit
        merged, *others = group.all_gather_object(KeySample(self.keys[wanted], self.until[wanted]))
        for other in others:
            merged = merged.adding(other.keys, other.until)
        return merged

    def has(self, keys: np.ndarray, times: np.ndarray | float = -math.inf) -> np.ndarray:
        """Returns which `keys` it has, with labels that tell of their `times`."""
        if not len(self.keys):
            return np.zeros(len(keys), bool)
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        found: np.ndarray = (self.keys[places] == keys) & (times < self.until[places])
        return found


def trained_nodes(folder: Folder, model: ModelManifest) -> KeySample:
    """Returns the nodes, or the pairs, whose labels a model has learnt from. One of an older release lists none."""
    if TRAINED_ON not in model.contents:
        return KeySample()
    arrays = safetensors.numpy.load(model.inventory(folder).read(TRAINED_ON))
    name = f"pairs/{model.labelled_relation}" if model.labelled_relation else f"nodes/{model.target_type}"
    return KeySample(arrays[f"{name}/keys"], arrays[f"{name}/until"]) if f"{name}/keys" in arrays else KeySample()


def split_as_trained(split: np.ndarray, id_hashes: np.ndarray, trained: KeySample) -> np.ndarray:
    """Corrects a graph's split of some nodes, so that none that was trained on passes for held out."""
    keys = mix(id_hashes)
    seen = trained.has(keys)
    held_out = np.isin(split, [VAL, TEST])
    corrected = np.where(seen, TRAIN, split)
    if (seen & held_out).any():  # the split was drawn anew, so it says nothing of the nodes beyond the sample
        corrected[held_out & (keys > trained.limit)] = UNUSED
    return corrected
