"""Records what a chain of --init-from was trained on, so that the next model is scored on none of that again.

An export that draws its split anew puts yesterday's training examples in today's test, where a model that remembers
them scores well on noise. So a model keeps the hashes of its examples, and passes them down a chain of --init-from.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import safetensors.numpy

from partitioning.formats.graph import ID_HASH, SPLITS, TIME, TRAIN, UNUSED, EdgeSet
from partitioning.formats.id_hashes import mix
from partitioning.formats.manifest import ModelManifest, TargetSplit
from partitioning.formats.times import just_after
from partitioning.io import Folder, InputError, log
from partitioning.tables.targets import Targets
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import View, Worker
from pipeline.stores.edge_splits import edge_splits
from pipeline.tasks.examples import Examples
from pipeline.tasks.trained_keys import LARGEST_KEY, TRAINED_ON, KeySample

_HELD_OUT = {"validation": SPLITS["val"], "test": SPLITS["test"]}
# The share of a split that may have been trained on: if all of those can be left out, and if only a sample is known.
_MOST_LEFT_OUT = 0.5
_MOST_UNNOTICED = 0.01
_MOST_RECURRING = 0.1  # of held-out edges. In a moving window of purchases, some old pairs honestly come back.


@dataclass(frozen=True)
class TrainedOn:
    """The training examples of a chain of models, the same on every worker. Methods that take one are collectives."""

    samples: dict[str, KeySample] = field(default_factory=dict)  # under "nodes/TYPE", "edges/NAME" or "pairs/NAME"
    last_time: float = -math.inf  # of any example
    until: float = -math.inf  # their labels tell of the times before this
    folder: Folder | None = None  # of the chain's last model

    @classmethod
    def read(cls, folder: Folder, model: ModelManifest, graph_fingerprint: str) -> Self:
        if TRAINED_ON not in model.contents:
            if model.graph != graph_fingerprint:
                log.warning(
                    "%s was made by an older release, and does not list what it was trained on. If the split has "
                    "changed since, the scores will be too good: train once without --init-from.",
                    folder,
                )
            last_time = -math.inf if model.trained_until is None else model.trained_until
            return cls({}, last_time, last_time, folder)
        arrays = safetensors.numpy.load(model.inventory(folder).read(TRAINED_ON))
        names = [name.removesuffix("/keys") for name in arrays if name.endswith("/keys")]
        samples = {name: KeySample(arrays[f"{name}/keys"], arrays[f"{name}/until"]) for name in names}
        return cls(samples, arrays["last_time"].item(), arrays["until"].item(), folder)

    def write(self, folder: Folder) -> None:
        arrays = {"last_time": np.array([self.last_time]), "until": np.array([self.until])}
        for name, sample in self.samples.items():
            arrays[f"{name}/keys"] = sample.keys
            arrays[f"{name}/until"] = sample.until
        folder.write(TRAINED_ON, safetensors.numpy.save(arrays))

    def without_seen(self, worker: Worker, examples: Examples) -> Examples:
        """Leaves out the validation and test examples that were trained on. Refuses a split that has many."""
        if not self.folder:
            return examples
        group = worker.group
        sample = self.samples.get(examples.trained_name, KeySample())
        keys = _node_keys(worker, examples)
        seen = sample.has(keys, -math.inf if examples.times is None else examples.times)
        judged = keys <= sample.limit
        most = _MOST_LEFT_OUT if sample.limit == LARGEST_KEY else _MOST_UNNOTICED
        source = f"of {examples.where}"
        advice = "Keep each id in the split that it had"
        if examples.times is not None:
            source += ", or on later ones"
            advice = "Hold out only rows that come after those, and after their --horizon"
            # A chain that went further in time than this run's own training knows the future of every node.
            if self.last_time > _latest(examples.times[_labelled(examples, TRAIN)], group):
                seen |= examples.times < self.until
        for name, split in _HELD_OUT.items():
            rows = _labelled(examples, split)
            count = group.total(int((rows & seen).sum()))
            share = group.total(int((rows & seen & judged).sum())) / max(group.total(int((rows & judged).sum())), 1)
            if share > most:
                raise self._refusal(share, f"{name} labels {source}", advice)
            if count:
                log.warning(f"--init-from was trained on {count:,} {name} labels {source}. The scores leave them out.")
        split_now = np.where(seen & (examples.split != TRAIN), UNUSED, examples.split)
        return replace(examples, split=split_now)

    def with_labels(self, worker: Worker, examples: Examples, targets: Targets | None) -> Self:
        """Returns it with this run's training labels. A node's own label has no time, and so tells of all times."""
        rows = _labelled(examples, TRAIN)
        keys = _node_keys(worker, examples)[rows]
        name = examples.trained_name
        if examples.times is None or targets is None:
            timeline = worker.graph.manifest.timeline
            last_time = timeline.latest if timeline and worker.graph.manifest.timed else -math.inf
            return self._with(name, KeySample().adding(keys).of_all_workers(worker.group), last_time, last_time)
        times = examples.times[rows]
        last_time = _latest(times, worker.group)
        until = max(just_after(last_time), targets.window_end(last_time))
        horizon = targets.window_end(last_time) - last_time
        ends = np.maximum(np.nextafter(times, math.inf), times + horizon)
        return self._with(name, KeySample().adding(keys, ends).of_all_workers(worker.group), last_time, until)

    def with_edges(self, worker: Worker, edge_set: EdgeSet, view: View, scores_edges: bool) -> Self:
        """Returns it with this run's training edges. Refuses held-out edges of which many were trained on."""
        name = f"edges/{edge_set.relation}"
        earlier = self.samples.get(name)
        checked = _HELD_OUT if earlier and scores_edges else {}
        samples = dict.fromkeys([TRAIN, *checked.values()], KeySample())
        for edges, splits, hashes, _ in edge_splits(view, edge_set, worker.books):
            keys = mix(hashes ^ edges.edata[TIME].view(np.uint64) if edge_set.timed else hashes)
            samples = {split: sample.adding(keys[splits == split]) for split, sample in samples.items()}
        samples = {split: sample.of_all_workers(worker.group) for split, sample in samples.items()}
        for split_name, split in checked.items():
            assert earlier
            keys = samples[split].keys
            # A pair that this run trains on too is a repeat, which no split could have hidden.
            keys = keys[(keys <= min(earlier.limit, samples[TRAIN].limit)) & ~samples[TRAIN].has(keys)]
            share = earlier.has(keys).sum() / max(len(keys), 1)
            held_out = f"{split_name} edges of {edge_set.relation} in {worker.graph.folder}"
            if share > _MOST_RECURRING:
                raise self._refusal(
                    share, held_out, "Hold out the same edges as then, or new ones (--edge-split-column)"
                )
            if share:
                log.warning(f"--init-from was trained on {share:.1%} of the {held_out}.")
        last_time = view.before if edge_set.timed and view.before is not None else -math.inf
        return self._with(name, samples[TRAIN], last_time, last_time)

    def extended(self, split: TargetSplit, earlier: TargetSplit | None) -> TargetSplit:
        """Returns this run's `split` for a backtest, which must also mark what the models before it have learnt."""
        train_until = max(split.train_until, self.until)
        val_until = max(split.val_until, train_until, earlier.val_until if earlier else train_until)
        return replace(split, train_until=train_until, val_until=val_until)

    def _with(self, name: str, sample: KeySample, last_time: float, until: float) -> Self:
        if name in self.samples:
            sample = self.samples[name].adding(sample.keys, sample.until)
        return replace(
            self,
            samples=self.samples | {name: sample},
            last_time=max(self.last_time, last_time),
            until=max(self.until, until),
        )

    def _refusal(self, share: float, held_out: str, advice: str) -> InputError:
        return InputError(
            f"--init-from {self.folder}, or a model that it was started from, was trained on {share:.0%} of the "
            f"{held_out}. Their scores would be too good. {advice}, or train without --init-from."
        )


def _node_keys(worker: Worker, examples: Examples) -> np.ndarray:
    """Mixes the id hashes again, since the smallest of those all lie in the first shard."""
    hashes = examples.id_hashes
    if hashes is None:
        hashes = worker.read_column(worker.graph.node_sets[examples.node_type], ID_HASH).numpy().view(np.uint64)
    return mix(hashes)


def _labelled(examples: Examples, split: int) -> np.ndarray:
    rows: np.ndarray = (examples.split == split) & examples.labels.is_valid().to_numpy(False)
    return rows


def _latest(times: np.ndarray, group: ProcessGroup) -> float:
    return max(group.all_gather_object(float(times.max(initial=-math.inf))))
