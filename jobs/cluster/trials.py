"""Runs trials side by side on Ray Tune, whose ASHA scheduler stops the poor ones early."""

import contextlib
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from jobs.cluster.connect import import_ray
from partitioning.io.errors import SagepipeError
from partitioning.io.machine import environment

_GRACE_STEPS, _KEPT_OF = 60, 3  # after so many steps, and each time they have tripled, one trial in so many goes on


@dataclass
class Outcome:
    """How one trial went."""

    status: str = "stopped"  # early; or finished, or failed
    epochs: list[dict[str, float]] = field(default_factory=list)  # what it logged of each
    error: BaseException | None = None


@dataclass(frozen=True)
class TrialPool:
    """How many trials run at once, and what each gets."""

    size: int
    threads: int
    gpu: bool
    environment: dict[str, str]
    max_restarts: int

    def run(
        self,
        trials: Iterator[tuple[int, Callable[[], Any]]],
        seconds: float | None,
        on_end: Callable[[int, Outcome], None],
    ) -> None:
        """Runs numbered functions, each of which logs its epochs with a "merit" that is better when higher.

        After `seconds` it starts no more, and stops the others at the end of their epoch.
        """
        ray = import_ray()
        from ray import tune
        from ray.tune.schedulers import ASHAScheduler
        from ray.tune.search import Searcher

        from jobs.cluster import bootstrap, remote

        outcomes: dict[int, Outcome] = {}
        deadline = time.monotonic() + (seconds or float("inf"))

        class Ours(Searcher):
            def suggest(_self, _trial: str) -> Any:
                if (outcomes and time.monotonic() > deadline) or not (following := next(trials, None)):
                    return Searcher.FINISHED
                outcomes[following[0]] = Outcome()
                return {"number": following[0], "call": remote.pickled(following[1], self.environment)}

            def on_trial_complete(_self, *_arguments: Any, **_options: Any) -> None:
                pass

        class Listener(tune.Callback):
            def on_trial_result(_self, _iteration: int, _trials: Any, trial: Any, result: Any, **_info: Any) -> None:
                outcome = outcomes[trial.config["number"]]
                if "end" in result:
                    outcome.error = pickle.loads(bytes.fromhex(result["end"]))
                    outcome.status = "failed" if outcome.error else "finished"
                else:
                    outcome.epochs.append(result["metrics"])

            def on_trial_complete(_self, _iteration: int, _trials: Any, trial: Any, **_info: Any) -> None:
                on_end(trial.config["number"], outcomes[trial.config["number"]])

            def on_trial_error(_self, _iteration: int, _trials: Any, trial: Any, **_info: Any) -> None:
                lost = SagepipeError("Its process or machine was lost more often than --max-restarts allows.")
                on_end(trial.config["number"], Outcome("failed", error=lost))

        trainable = tune.with_resources(bootstrap.run_trial, {"cpu": self.threads, "gpu": int(self.gpu)})
        with (
            tempfile.TemporaryDirectory(prefix="tune-", dir=ray.get_runtime_context().get_temp_dir()) as notes,
            _quiet(),
        ):
            tune.Tuner(
                trainable,
                tune_config=tune.TuneConfig(
                    search_alg=Ours(),
                    scheduler=ASHAScheduler("steps", "merit", "max", 2**62, _GRACE_STEPS, _KEPT_OF),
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
                    stop=lambda _trial, _result: time.monotonic() > deadline,
                    failure_config=tune.FailureConfig(max_failures=self.max_restarts),
                ),
            ).fit()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keeps Ray Tune from writing logs of its own, from printing to standard output, and from catching Ctrl-C."""
    switches = ("DISABLE_AUTO_CALLBACK_LOGGERS", "DISABLE_SIGINT_HANDLER", "DISABLE_STRICT_METRIC_CHECKING")
    with (
        environment(**{f"TUNE_{name}": "1" for name in switches}, TUNE_GLOBAL_CHECKPOINT_S="1000000"),
        contextlib.redirect_stdout(sys.stderr),
    ):
        yield
