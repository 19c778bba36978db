"""Runs trials side by side on Ray Tune, whose ASHA scheduler stops the poor ones early."""

import contextlib
import io
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from jobs.cluster.connect import import_ray
from partitioning.io.errors import SagepipeError
from partitioning.io.machine import environment

_GRACE_STEPS, _KEPT_OF = 60, 3  # after so many steps, and each time they have tripled, one trial in so many goes on

Progress = list[dict[str, float]]
"""The "steps" and the "merit" of a trial at the end of each of its epochs."""


@dataclass
class Outcome:
    """How one trial went."""

    status: str = "stopped"  # early; or finished, or failed
    epochs: list[dict[str, float]] = field(default_factory=list)  # what it logged of each
    error: BaseException | None = None

    @property
    def progress(self) -> Progress:
        return [{"steps": epoch["steps"], "merit": epoch["merit"]} for epoch in self.epochs]

    def add(self, result: dict[str, Any]) -> None:
        """Takes in what `bootstrap.run_trial` has reported."""
        if "end" in result:
            self.error = pickle.loads(bytes.fromhex(result["end"]))
            self.status = "failed" if self.error else "finished"
        else:  # a trial that is restarted reports its earlier epochs again
            self.epochs[int(result["metrics"]["epoch"]) - 1 :] = [result["metrics"]]


@dataclass
class _State:
    """What the driver knows of a search."""

    calls: Iterator[tuple[int, Any]]
    on_end: Callable[[int, Outcome], None]
    deadline: float
    outcomes: dict[int, Outcome] = field(default_factory=dict)

    def next_config(self) -> dict[str, Any] | None:
        if (self.outcomes and time.monotonic() > self.deadline) or not (following := next(self.calls, None)):
            return None
        self.outcomes[following[0]] = Outcome()
        return {"number": following[0], "call": following[1]}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # Ray Tune pickles its settings for a restore of its own, which is never asked for


@dataclass(frozen=True)
class TrialPool:
    """How many trials run at once, and what each gets."""

    size: int
    threads: int
    gpu: bool
    environment: dict[str, str]
    max_restarts: int
    verbose: bool

    def run(
        self,
        trials: Iterator[tuple[int, Callable[[], Any]]],
        seconds: float | None,
        on_end: Callable[[int, Outcome], None],
        earlier: Sequence[Progress] = (),
    ) -> None:
        """Runs numbered functions, each of which logs its epochs with a "merit" that is better when higher.

        After `seconds` it starts no more, and stops the others at the end of their epoch. They compete with the
        `earlier` trials too, which ended before the search was cut off.
        """
        ray = import_ray()
        from ray import tune
        from ray.tune.search import Searcher

        from jobs.cluster import bootstrap, remote

        calls = ((number, remote.pickled(function, self.environment)) for number, function in trials)
        state = _State(calls, on_end, time.monotonic() + (seconds or float("inf")))

        class Ours(Searcher):
            def suggest(self, _trial: str) -> Any:
                return state.next_config() or Searcher.FINISHED

            def on_trial_complete(self, *_arguments: Any, **_options: Any) -> None:
                """The `Listener` hears of that, and the job keeps its own record of the trials."""

            save = on_trial_complete

        class Listener(tune.Callback):
            def on_trial_result(self, *, trial: Any, result: Any, **_info: Any) -> None:
                state.outcomes[trial.config["number"]].add(result)

            def on_trial_complete(self, *, trial: Any, **_info: Any) -> None:
                state.on_end(trial.config["number"], state.outcomes[trial.config["number"]])

            def on_trial_error(self, *, trial: Any, **_info: Any) -> None:
                lost = SagepipeError("Its process or machine was lost more often than --max-restarts allows.")
                state.on_end(trial.config["number"], Outcome("failed", error=lost))

        trainable = tune.with_resources(bootstrap.run_trial, {"cpu": self.threads, "gpu": int(self.gpu)})
        with (
            tempfile.TemporaryDirectory(prefix="tune-", dir=ray.get_runtime_context().get_temp_dir()) as notes,
            _quiet(self.verbose),
        ):
            tune.Tuner(
                trainable,
                tune_config=tune.TuneConfig(
                    search_alg=Ours(),
                    scheduler=_scheduler(earlier),
                    num_samples=-1,
                    max_concurrent_trials=self.size,
                    reuse_actors=True,
                    trial_name_creator=lambda trial: f"trial-{trial.config['number']}",
                    trial_dirname_creator=lambda trial: f"trial-{trial.config['number']}",
                ),
                run_config=tune.RunConfig(
                    storage_path=notes,
                    verbose=0,
                    callbacks=[Listener()],
                    stop=lambda _trial, _result: time.monotonic() > state.deadline,
                    failure_config=tune.FailureConfig(max_failures=self.max_restarts),
                ),
            ).fit()


def _scheduler(earlier: Sequence[Progress]) -> Any:
    """Returns an ASHA scheduler whose rungs hold what the `earlier` trials had reported."""
    from ray.tune.schedulers import ASHAScheduler

    scheduler: Any = ASHAScheduler("steps", "merit", "max", 2**62, _GRACE_STEPS, _KEPT_OF)
    for number, progress in enumerate(earlier):
        trial = SimpleNamespace(trial_id=f"earlier-{number}")
        scheduler.on_trial_add(None, trial)
        for result in progress:
            scheduler.on_trial_result(None, trial, result)
    return scheduler


@contextlib.contextmanager
def _quiet(verbose: bool) -> Iterator[None]:
    """Keeps Ray Tune from writing logs of its own, from printing to standard output, and from catching Ctrl-C."""
    switches = ("DISABLE_AUTO_CALLBACK_LOGGERS", "DISABLE_SIGINT_HANDLER", "DISABLE_STRICT_METRIC_CHECKING")
    with (
        environment(**{f"TUNE_{name}": "1" for name in switches}, TUNE_GLOBAL_CHECKPOINT_S="1000000"),
        contextlib.redirect_stdout(sys.stderr if verbose else io.StringIO()),
    ):
        yield
