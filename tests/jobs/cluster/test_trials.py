"""Which trials are stopped, and how they are run. A function that emits epochs stands in for training."""

from functools import partial

import pytest

import sagepipe
from jobs.cluster.rungs import Rungs
from jobs.cluster.trials import TrialPool, run_trial
from tests.jobs.cluster.failures import dying_once, refusing, scoring


def test_a_trial_passes_a_rung_if_it_is_in_the_best_third_so_far():
    rungs = Rungs()
    merits = [0.5, 0.4, 0.7, 0.6, 0.45, 0.7, 0.6]
    verdicts = [rungs.may_go_on(trial, 70, merit) for trial, merit in enumerate(merits)]
    assert verdicts == [True, False, True, True, False, True, True]


def test_a_trial_is_judged_once_in_each_rung():
    rungs = Rungs()
    for steps in (60, 180, 540):
        rungs.may_go_on(1, steps, 0.9)
    stopped_at = [steps for steps in range(1, 2000) if not rungs.may_go_on(2, steps, 0.1)]
    assert stopped_at == [60, 180, 540]  # and at 1620 it is the first


def test_a_trial_is_judged_by_its_best_epoch_and_ends_when_it_is_told_to():
    asked = []

    def may_go_on(steps, merit):
        asked.append({"steps": steps, "merit": merit})
        return steps < 240

    outcome = run_trial(partial(scoring, None, -0.5, -0.7, -0.5, 0.9), may_go_on)
    assert (outcome.status, len(outcome.epochs), outcome.best.number) == ("stopped", 4, 2)
    assert [point["merit"] for point in asked[1:]] == [-0.5, -0.5, -0.5]
    assert outcome.progress == asked


def run(functions, seconds=None, rungs=None, **options):
    outcomes = {}
    pool = {"size": 1, "threads": 1, "gpu": False, "environment": {}, "max_restarts": 1, "verbose": False}
    TrialPool(**pool | options).run(enumerate(functions, 1), seconds, outcomes.__setitem__, rungs or Rungs())
    return outcomes


def test_trials_on_ray_finish_stop_fail_and_outlive_their_process(cluster, tmp_path):
    rungs = Rungs()
    rungs.may_go_on(0, 60, 0.5)  # a trial of an earlier try
    trials = [partial(scoring, 0.4, 0.9), refusing, partial(dying_once, tmp_path / "died", 0.6, 0.7)]
    outcomes = run(trials, rungs=rungs, size=2, threads=3)  # the cluster has room for only one of the two workers
    found = {number: (outcome.status, len(outcome.epochs)) for number, outcome in outcomes.items()}
    assert found == {1: ("stopped", 1), 2: ("failed", 0), 3: ("finished", 2)}
    assert (tmp_path / "died").exists()
    assert repr(outcomes[2].error) == "InputError('There are no labels.')"


def test_a_search_that_is_out_of_time_runs_one_epoch_of_one_trial(cluster):
    outcomes = run([partial(scoring, 0.4, 0.9)] * 3, seconds=1e-6)
    assert [(outcome.status, len(outcome.epochs)) for outcome in outcomes.values()] == [("stopped", 1)]


def test_a_cluster_without_room_for_a_trial_is_not_waited_for_for_ever(cluster):
    with pytest.raises(sagepipe.SagepipeError, match="did not provide a worker for the trials"):
        run([refusing], threads=5, wait_seconds=0.1)
