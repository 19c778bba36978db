"""--preset strong: the race among recipes."""

import shlex
import time

import numpy as np
import pytest

import sagepipe
from jobs.cluster.launcher import Launcher
from jobs.cluster.rungs import Rungs
from jobs.cluster.trials import SerialPool
from jobs.commands.race import BUDGET, Race
from jobs.common.flags import parse
from partitioning.formats.manifest import Epoch
from partitioning.io import Folder
from partitioning.io.errors import UnfitSettingsError
from partitioning.io.events import emit
from pipeline.config.recipes import RESIDUAL, raced_recipes
from pipeline.training.events import EpochEnded, TrialEnded
from tests.pipeline.config.test_run_plan import planned
from tests.pipeline.helpers import Sample, assert_same_weights, manifest, on, train, train_until_its_first_checkpoint
from tests.timed import Bank

SMALL = {"batch_size": 64, "epochs": 3, "sampler": "keyed", "precision": "float32", "threads": 1}
STRONG = SMALL | {"preset": "strong"}


@pytest.fixture(scope="module", autouse=True)
def room_for_all_recipes():
    """A tiny graph's step is all overhead, so few recipes would fit. `scripted_race` has the real budget."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jobs.commands.race.BUDGET", 10)
        yield


def banded():
    """The label is a band of one feature, which quantile codes learn sooner than the default does."""
    sample = Sample()
    sample.labels = np.digitize(np.abs(sample.x[:, 5]), [0.4, 1.0])
    return sample


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return banded().partition(tmp_path_factory.mktemp("race"))


@pytest.fixture(scope="module")
def raced(graph):
    """The folder and the result of a race that nothing cut off."""
    out = graph.parent / "raced"
    return out, train(graph, out, **STRONG)


def statuses(trials):
    return {trial["recipe"]: trial["status"] for trial in trials}


def scripted_race(graph, out, monkeypatch, score, default_epochs=30, sparse=False, **flags):
    """Races with ten steps an epoch, where `score(settings, share of its epochs)` stands in for training."""

    def try_settings(spec, *_):
        settings = spec.settings
        epochs = settings.cosine_epochs(10) if settings.schedule == "cosine" else settings.epochs or default_epochs
        for number in range(1, epochs + 1):
            merit = score(settings, number / epochs)
            emit(EpochEnded(number, 10 * number, Epoch(0.5, 1.0, {"r2": merit}), "r2", merit))
        emit(TrialEnded(False, 10_000 if sparse else 9, 10 if sparse else None))

    monkeypatch.setattr("jobs.commands.search._on_worker", try_settings)
    monkeypatch.setattr("jobs.commands.race.BUDGET", BUDGET)
    plan = planned(graph, preset="strong", **flags)
    race = Race(plan, plan.spec(Folder(out), Folder(out)), raced_recipes(plan))
    return {trial["recipe"]: trial for trial in race.run(lambda: SerialPool(lambda function: function()))}


def test_the_best_on_validation_wins_and_its_flags_make_the_same_model(graph, raced, tmp_path):
    out, result = raced
    ran = [trial for trial in result["trials"] if trial["epochs"]]
    assert len(ran) == 4
    scores = {}
    for trial in ran:
        alone = tmp_path / trial["recipe"]
        train(graph, alone, **SMALL | trial["settings"] | {"epochs": trial["epochs"]})
        scores[trial["recipe"]] = max(epoch["val"]["micro_f1"] for epoch in manifest(alone)["epochs"])
    winner = result["trials"][0]["recipe"]
    assert scores[winner] == max(scores.values()) > scores["default"]

    request = parse(["train", "--graph", str(graph), "--out", "any", *shlex.split(result["flags"])])
    assert request.preset == "paper"
    settings = {name: getattr(request, name) for name in request.given - {"graph", "out"}}
    assert train(graph, tmp_path / "flags", **settings)["test"] == result["test"]
    assert_same_weights(out, tmp_path / "flags")
    assert sagepipe.info(out, verify=True)["recipe"] == winner
    assert train(graph, out, **STRONG)["trials"] == result["trials"]
    with pytest.raises(sagepipe.InputError, match="another set of recipes"):
        train(graph, out, **STRONG, dropout=0)


def test_a_race_that_was_cut_off_resumes_or_is_finished_by_minutes(graph, raced, tmp_path, monkeypatch, said):
    begin = Race._begin

    def cut_off(race, number):
        if number == 3:
            raise KeyboardInterrupt
        return begin(race, number)

    for name in ("resumed", "short"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Race, "_begin", cut_off)
            train(graph, tmp_path / name, **STRONG)
    resumed = train(graph, tmp_path / "resumed", **STRONG)
    assert "Resuming after 2 trials" in said.text
    assert statuses(resumed["trials"]) == statuses(raced[1]["trials"])
    assert_same_weights(raced[0], tmp_path / "resumed")

    short = train(graph, tmp_path / "short", **STRONG, minutes=0)
    assert sorted(statuses(short["trials"]).values()) == ["finished", "finished", "out of time", "out of time"]
    with pytest.raises(sagepipe.InputError, match="ended its training early"):
        train(graph, tmp_path / "short", **STRONG)


def test_minutes_are_for_the_whole_race(graph, tmp_path):
    started = time.monotonic()
    result = train(graph, tmp_path, **STRONG | {"epochs": 10**5}, minutes=0.005)
    assert time.monotonic() - started < 30
    assert result["trials"][0]["recipe"] == "default"
    assert set(statuses(result["trials"]).values()) == {"out of time"}


def test_without_validation_it_keeps_the_default_and_warns_once(tmp_path, said):
    sample = Sample()
    sample.split[sample.split == "val"] = "train"
    result = train(sample.partition(tmp_path), tmp_path / "model", **STRONG)
    assert list(statuses(result["trials"]).values()) == ["finished", "skipped", "skipped", "skipped"]
    assert "So it keeps the default recipe" in said.text
    assert said.text.count("the last epoch's weights are kept") == 1


def test_flags_and_the_shape_of_an_earlier_model_stay_fixed(graph, raced):
    assert list(raced_recipes(planned(graph, preset="strong"))) == ["default", "residual", "deep", "no-input-dropout"]
    recipes = raced_recipes(planned(graph, preset="strong", input_dropout=0, fanouts="25,10"))
    assert list(recipes) == ["default", "residual"]
    assert "input_dropout" not in recipes["residual"]
    for flags in raced_recipes(planned(graph, preset="strong", init_from=raced[0])).values():
        assert not flags.keys() & {"architecture", "dim", "fanouts", "quantile_codes", "degree_features"}
    assert list(raced_recipes(planned(graph, preset="strong", objective="link"))) == ["default", "residual"]


def test_with_every_flag_of_the_earlier_preset_there_is_no_race_so_its_runs_resume(graph, tmp_path, said):
    flags = STRONG | RESIDUAL | {"fanouts": "25,10"}
    train_until_its_first_checkpoint(graph, tmp_path, **flags)
    assert "trials" not in train(graph, tmp_path, **flags)
    assert "Resuming at epoch 2" in said.text
    assert "set of recipes" not in manifest(tmp_path)["made_from"]


def test_a_cosine_schedule_is_not_stopped_for_a_slow_start(graph, tmp_path, monkeypatch):
    def score(settings, done):
        if settings.schedule == "constant":
            return 0.8
        return done * (0.9 if settings.input_dropout else 0.7)

    trials = scripted_race(graph, tmp_path, monkeypatch, score, default_epochs=100)
    assert [(name, trial["status"], trial["epochs"]) for name, trial in trials.items()] == [
        ("residual", "finished", 30),
        ("default", "finished", 100),
        ("deep", "stopped", 15),
        ("no-input-dropout", "stopped", 15),
    ]


@pytest.mark.parametrize("default_epochs", [3, 7, 11, 20, 40])
def test_the_other_recipes_take_less_than_three_times_the_defaults_steps(graph, tmp_path, monkeypatch, default_epochs):
    trials = scripted_race(graph, tmp_path, monkeypatch, lambda *_: 0.5, default_epochs)
    assert next(iter(trials)) == "default"  # which wins a tie
    assert sum(trial["epochs"] for trial in trials.values()) < 4 * default_epochs
    for name, trial in trials.items():
        if name != "default" and 0 < trial["epochs"] < 30:
            assert trial["settings"]["epochs"] == trial["epochs"] >= 10
    assert (trials["residual"]["status"] == "skipped") == (default_epochs == 3)
    assert default_epochs < 20 or trials["deep"]["status"] == "finished"


def test_a_recipe_that_would_make_sparse_features_dense_is_too_dear(graph, tmp_path, monkeypatch):
    trials = scripted_race(graph, tmp_path, monkeypatch, lambda *_: 0.5, sparse=True, epochs=5, dim=8)
    assert (trials["residual"]["status"], trials["deep"]["status"]) == ("skipped", "finished")


@pytest.mark.parametrize("error", [UnfitSettingsError("It diverged."), sagepipe.SagepipeError("Workers were lost.")])
def test_a_recipe_may_fail_but_a_fault_of_the_cluster_ends_the_job(graph, tmp_path, monkeypatch, error):
    def score(settings, _done):
        if len(settings.fanouts) == 3:
            raise error
        return 0.5

    if isinstance(error, UnfitSettingsError):
        assert scripted_race(graph, tmp_path, monkeypatch, score)["deep"]["status"] == "failed"
    else:
        with pytest.raises(sagepipe.SagepipeError, match="Workers were lost"):
            scripted_race(graph, tmp_path, monkeypatch, score)


def test_a_trial_may_have_rungs_of_its_own():
    rungs = Rungs()
    rungs.enter(1, 10)
    rungs.enter(2, 500)
    rungs.may_go_on(1, 10, 0.9)
    assert [steps for steps in range(1, 1000) if not rungs.may_go_on(2, steps, 0.1)] == [500]


@pytest.mark.slow
def test_each_recipe_has_all_workers_of_a_partitioned_store(graph, raced, tmp_path):
    with on(2):
        result = train(graph, tmp_path, **STRONG, store="partitioned")
    assert (result["workers"], result["store"]) == (2, "partitioned")
    assert statuses(result["trials"]) == statuses(raced[1]["trials"])
    assert result["losses"] == pytest.approx(raced[1]["losses"], abs=1e-3)


@pytest.mark.slow
def test_test_labels_decide_nothing_and_the_report_names_the_winner(raced, tmp_path, monkeypatch):
    monkeypatch.setattr("jobs.cluster.launcher.already_connected", lambda: False)  # another test may have started Ray
    monkeypatch.delattr(Launcher, "_connect")
    sample = banded()
    sample.labels = np.where(sample.split == "test", 0, sample.labels)
    train(sample.partition(tmp_path), tmp_path / "model", **STRONG, no_report=False)
    assert_same_weights(raced[0], tmp_path / "model")
    winner = raced[1]["trials"][0]["recipe"]
    assert f"The recipe {winner} won" in (tmp_path / "model" / "report.html").read_text()


@pytest.mark.slow
def test_it_races_on_targets_on_links_and_from_an_earlier_model(graph, raced, tmp_path):
    bank = Bank()
    timed = {"targets": bank.targets, "horizon": 0, "static": "all"}
    jobs = {
        "targets": (bank.partition(tmp_path)[0], timed),
        "link": (graph, {"objective": "link", "max_steps": 3}),
        "again": (graph, {"init_from": raced[0]}),
    }
    for name, (its_graph, flags) in jobs.items():
        result = train(its_graph, tmp_path / name, **STRONG | flags)
        assert sum(trial["epochs"] > 0 for trial in result["trials"]) >= 2
        train(its_graph, tmp_path / f"{name} alone", **SMALL | flags | result["settings"])
        assert_same_weights(tmp_path / name, tmp_path / f"{name} alone")
