"""Splits the rows of a targets table in order of time, so that no label's window reaches into a later split."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from partitioning.formats.graph import SPLITS, TEST, TRAIN, UNUSED, VAL
from partitioning.formats.id_hashes import mix
from partitioning.formats.manifest import TargetSplit
from partitioning.formats.times import just_after
from partitioning.io import InputError, log
from partitioning.tables.pairs import EdgeRows, PairTargets
from partitioning.tables.targets import Targets
from partitioning.tables.values import split_by_hash
from pipeline.runtime.process_group import ProcessGroup
from pipeline.runtime.quantiles import start_of_latest

HELD_OUT_SHARE = 0.1  # of the rows, for validation and again for test
ById = Literal["all", "held out"]


@dataclass(frozen=True)
class TargetSplitter:
    """Decides the split of one worker's rows. Its methods are collectives."""

    targets: Targets
    times: np.ndarray
    labelled: np.ndarray
    id_hashes: np.ndarray
    group: ProcessGroup

    def split(self, given: np.ndarray | None) -> tuple[np.ndarray, TargetSplit]:
        """Returns each row's split, from the table's own if one is `given`, and what a model records of it."""
        by_id: ById | None = None
        if given is None:
            split, by_id = self._by_time()
        else:
            split = self._with_gaps(given)
        self._log(split, given)
        return split, self._record(split, by_id)

    def _count(self, rows: np.ndarray) -> int:
        return self.group.total(int((rows & self.labelled).sum()))

    def _first(self, rows: np.ndarray) -> float:
        return min(self.group.all_gather_object(float(self.times[rows & self.labelled].min(initial=math.inf))))

    def _last(self, rows: np.ndarray) -> float:
        return max(self.group.all_gather_object(float(self.times[rows & self.labelled].max(initial=-math.inf))))

    def _ends_by(self, start: float) -> np.ndarray:
        """Returns which rows lie before `start`, with all of their window."""
        rows: np.ndarray = (self.times < start) & (self.times <= self.targets.window_start(start))
        return rows

    def _by_time(self) -> tuple[np.ndarray, ById | None]:
        """Makes the latest rows test, and those before them validation. With too few times for that, the ids decide."""
        test_from = start_of_latest(self.times[self.labelled], HELD_OUT_SHARE, self.group)
        if test_from is None:
            return split_by_ids(self.id_hashes, "all"), "all"
        if self.targets.horizon is None:
            raise InputError(
                f"{self.targets.table.url} is split by time, which needs to know how far its labels look ahead. Give "
                "--horizon, as in --horizon '30 days', or --horizon 0 if a label is known at its row's time. Or give "
                "the table a column 'split' in order of time."
            )
        is_test = self.times >= test_from
        before_test = self._ends_by(test_from)
        if not self._count(before_test):
            raise self._no_training_rows(test_from)
        share = HELD_OUT_SHARE / (1 - HELD_OUT_SHARE)
        val_from = start_of_latest(self.times[self.labelled & before_test], share, self.group)
        if val_from is None or not self._count(self._ends_by(val_from)):
            held_out = split_by_ids(self.id_hashes, "held out")
            return np.select([is_test, before_test], [held_out, TRAIN], UNUSED), "held out"
        is_val = before_test & (self.times >= val_from)
        return np.select([is_test, is_val, self._ends_by(val_from)], [TEST, VAL, TRAIN], UNUSED), None

    def _with_gaps(self, given: np.ndarray) -> np.ndarray:
        """Leaves out the rows of the user's split that reach into a later one. Refuses one that is not in order."""
        split = given.copy()
        for name, later in {"train": [VAL, TEST], "val": [TEST]}.items():
            rows = given == SPLITS[name]
            start = self._first(np.isin(given, later))
            last = self._last(rows)
            if last > start:
                self._refuse_unless_harmless(given, name, last, start)
            elif start < math.inf:
                # A row of the very time at which the next split starts is another node's, as none is repeated.
                split[rows & (self.times < start) & ~self._ends_by(start)] = UNUSED
        if self._count(given == TRAIN) and not self._count(split == TRAIN):
            raise self._no_training_rows(self._first(np.isin(given, [VAL, TEST])))
        return split

    def _refuse_unless_harmless(self, given: np.ndarray, name: str, last: float, start: float) -> None:
        """A split may cut across times only if labels do not look ahead, and no node is on both sides of it."""
        earlier = self.id_hashes[self.labelled & (given == SPLITS[name])]
        later = self.id_hashes[self.labelled & (given > SPLITS[name]) & (given != UNUSED)]
        of_pairs = isinstance(self.targets, PairTargets)  # a later pair would see the edges of held-out ones
        if self.targets.horizon == 0 and not of_pairs and not self.group.total(len(np.intersect1d(earlier, later))):
            return
        show = self.targets.timeline.show
        way_out = "drop that column and give --horizon"
        if isinstance(self.targets, EdgeRows):
            way_out = "give --edge-split-column '', which does that"
        raise InputError(
            f"The column '{self.targets.split.names[0]}' of {self.targets.table.url} is not in order of time: it has a "
            f"{name} row at {show(last)}, and a row of a later split at {show(start)}. The model would be scored on "
            f"a time that it has learnt from. Split the rows by time, or {way_out}."
        )

    def _no_training_rows(self, start: float) -> InputError:
        show = self.targets.timeline.show
        return InputError(
            f"{self.targets.table.url} leaves no row to train on. Its first is at {show(self._first(self.labelled))}, "
            f"and by --horizon even that label reaches past {show(start)}, where the held-out rows begin. Add earlier "
            "rows, or check --horizon."
        )

    def _log(self, split: np.ndarray, given: np.ndarray | None) -> None:
        counts = [self._count(split == code) for code in SPLITS.values()]
        how = ", split by time" if given is None else ""
        log.info("Targets: {:,} train, {:,} val and {:,} test rows%s.".format(*counts), how)
        left_out = self._count(split == UNUSED if given is None else split != given)
        if left_out:
            log.info(
                f"{left_out:,} rows are left out, since their --horizon reaches into a later split and would cause "
                "leakage."
            )

    def _record(self, split: np.ndarray, by_id: ById | None) -> TargetSplit:
        def known_until(rows: np.ndarray) -> float:
            last = self._last(rows)
            return max(just_after(last), self.targets.window_end(last)) if last > -math.inf else 0.0

        shared = split != (TRAIN if by_id == "held out" else UNUSED)
        period = [self._first(shared & (split != UNUSED)), self._last(shared & (split != UNUSED))] if by_id else None
        return TargetSplit(
            train_until=known_until(split == TRAIN),
            val_until=known_until(np.isin(split, [TRAIN, VAL])),
            last_time=self._last(self.labelled),
            horizon=self.targets.horizon,
            by_id=by_id,
            by_id_period=period,
        )


def split_by_ids(id_hashes: np.ndarray, which: ById) -> np.ndarray:
    """Splits the rows of one period by their ids: into all three splits, or into the two that are held out."""
    if which == "all":
        return split_by_hash(id_hashes)
    return np.where(mix(id_hashes) % np.uint64(2), TEST, VAL)


def backtest_split(record: TargetSplit, times: np.ndarray, id_hashes: np.ndarray) -> np.ndarray:
    """Marks each row of a backtest by whether training or validation has seen labels of its time, or else as test."""
    split = np.searchsorted([record.train_until, record.val_until], times, "right")
    if record.by_id and record.by_id_period:
        first, last = record.by_id_period
        return np.where((times >= first) & (times <= last), split_by_ids(id_hashes, record.by_id), split)
    return split
