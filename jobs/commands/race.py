"""--preset strong: a search among a few recipes, which takes at most about four times as long as the default alone."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jobs.cluster.trials import Outcome, Status
from jobs.commands.search import Record, Search
from jobs.common.flags import as_flags
from partitioning.io import log

if TYPE_CHECKING:
    from pipeline.config.plan import RunPlan
    from pipeline.config.recipes import Flags
    from pipeline.config.train_spec import TrainSpec

BUDGET = 2.8  # for all other recipes, as a multiple of the default's cost; the rest of 3 is for loading the graph again
_SHORTEST_SHARE = 1 / 3  # of its usual epochs, below which a recipe is not worth starting


class Race(Search):
    """Trains the default to its end, and then the other recipes in turn, as far as the budget goes.

    The budget is counted in the default's steps, and no clock decides. So the same seed has the same winner.
    """

    needs_validation = False  # without it, the default is kept
    failures_at_first = 1

    def __init__(self, plan: "RunPlan", spec: "TrainSpec", recipes: dict[str, "Flags"]) -> None:
        super().__init__(plan, spec, list(recipes.values()))
        self._names = dict(enumerate(recipes, 1))

    @property
    def _default(self) -> Record:
        return self._records[0]

    @property
    def _steps_per_epoch(self) -> int:
        """The same in all recipes, since none changes the batch size."""
        return int(self._default["progress"][0]["steps"])

    def _begin(self, number: int) -> "Flags | None":
        flags = self._candidates[number]
        if self._records:  # the default has run
            epochs = self._affordable_epochs(number)
            obstacle = self._obstacle(epochs)
            if obstacle:
                self._skip(number, *obstacle)
                return None
            if epochs != self._planned_epochs(flags):
                flags = flags | {"epochs": epochs}
        log.info("%s (%d of %d) begins.", self._title(number), number, len(self._names))
        return flags

    def _skip(self, number: int, status: Status, reason: str) -> None:
        """It leaves no receipt, since a resumed run with more minutes may well start it."""
        log.info("%s is left out, because %s.", self._title(number), reason)
        self._records.append(self._new_record(number, self._candidates[number], Outcome(status)))

    def _obstacle(self, epochs: int) -> tuple[Status, str] | None:
        """Returns the status of a recipe that cannot run for its affordable `epochs`, and the reason."""
        if any(record["status"] == "out of time" for record in self._records):
            return "out of time", "--minutes are over"
        if self._default["merit"] is None:
            return "skipped", "there is no validation score to compare"
        if not epochs:
            return "skipped", "it would make the race too long"
        if self._spec.ends_at is not None and time.time() >= self._spec.ends_at:
            return "out of time", "--minutes are over"
        return None

    def _affordable_epochs(self, number: int) -> int:
        """Returns how many epochs a recipe gets of what is left of the budget, or 0 if those are too few."""
        flags = self._candidates[number]
        earlier = [record for record in self._records[1:] if record["epochs"] and record["trial"] < number]
        spent = sum(record["epochs"] * self._relative_cost(record["settings"]) for record in earlier)
        left = BUDGET * self._default["epochs"] - spent
        planned = self._planned_epochs(flags)
        usual = planned or self._default["epochs"]  # early stopping would set no bound on the cost
        fewest = usual if self._plan.settings.epochs else math.ceil(_SHORTEST_SHARE * usual)
        affordable = math.floor(left / self._relative_cost(flags))
        if affordable < fewest:
            return 0
        if planned and not earlier and len(self._names) > 2:
            # A shorter cosine schedule loses little, and leaves some of the budget to the next recipe.
            affordable = max(affordable // 2, fewest)
        return int(min(usual, affordable))

    def _planned_epochs(self, flags: "Flags") -> int | None:
        """Returns the length of a run with these flags, or None if early stopping decides it."""
        settings = self._plan.with_overrides(flags).settings
        if settings.schedule == "cosine":
            return settings.cosine_epochs(self._steps_per_epoch)
        return settings.epochs

    def _relative_cost(self, flags: "Flags") -> float:
        """Returns the cost of a step, where the default's is 1. None counts as less: on a GPU, few would be."""
        from pipeline.config.resources import input_width
        from pipeline.config.step_cost import step_cost

        plan = self._plan.with_overrides(flags)
        in_feats = self._default["end"]["in_feats"]
        nonzeros = self._default["end"]["nonzeros"]
        added = input_width(plan.graph, plan.settings) - input_width(plan.graph, self._plan.settings)
        return max(step_cost(plan, in_feats + added, nonzeros) / step_cost(self._plan, in_feats, nonzeros), 1.0)

    def _first_rung(self, flags: "Flags") -> float:
        """A cosine schedule scores poorly until its rate falls. So it is judged half-way, and only against its like."""
        if not flags or self._plan.with_overrides(flags).settings.schedule != "cosine":
            return math.inf
        epochs = self._planned_epochs(flags) or 0
        return epochs * self._steps_per_epoch / 2

    def _title(self, number: int) -> str:
        return f"Recipe {self._names[number]}"

    def _new_record(self, number: int, flags: "Flags", outcome: Outcome) -> Record:
        return {"recipe": self._names[number]} | super()._new_record(number, flags, outcome)


def log_winner(winner: Record) -> None:
    if winner["val"]:
        log.info(
            "Recipe %s wins on the validation set, with %s.",
            winner["recipe"],
            as_flags(winner["settings"]) or "no other flags",
        )
    else:
        log.warning("--preset strong chooses by validation scores, and there are none. So it keeps the default recipe.")


@contextlib.contextmanager
def each_warning_once() -> Iterator[None]:
    """Drops a warning that was logged before in the block, since every recipe reads the same graph and labels."""
    seen = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        message = record.getMessage()
        is_first = message not in seen
        seen.add(message)
        return is_first

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
