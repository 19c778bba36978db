"""From flags, Python arguments and a --config file to a job's request."""

import dataclasses
import shlex
from pathlib import Path

import pytest

import sagepipe
from jobs.common.flags import as_flags, parse
from jobs.common.request import REQUESTS, open_request
from partitioning.io.settings import flag, is_boolean

TRAIN = ["train", "--graph", "graph", "--out", "model"]
BOOLEANS = [field.name for field in dataclasses.fields(REQUESTS["run"]) if is_boolean(field)]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_config(text, *words):
    Path("c.yaml").write_text(text)
    return parse([*(words or TRAIN), "--config", "c.yaml"])


def in_python(**arguments):
    with open_request(REQUESTS["train"], (), {"graph": "graph", "out": "model", **arguments}) as request:
        return request


@pytest.mark.parametrize("name", [name for name in BOOLEANS if name != "degree_features" and name[:3] != "no_"])
def test_either_flag_of_a_boolean_wins_over_either_key(name):
    run = ["run", "--edges", "edges", "--out", "out"]
    for text, value in {f"{name}: yes": True, f"{name}: no": False, f"no-{name}: yes": False}.items():
        assert getattr(with_config(text, *run), name) is value
        assert getattr(with_config(text, *run, flag(name)), name) is True
        assert getattr(with_config(text, *run, flag(f"no_{name}")), name) is False


def test_a_negation_in_python_is_like_its_flag():
    negated = in_python(no_inductive=True)
    assert (negated.inductive, "inductive" in negated.given) == (False, True)
    left_out = in_python(no_inductive=False)
    assert (left_out.inductive, "inductive" in left_out.given) == (False, False)
    with pytest.raises(sagepipe.InputError, match="--inductive and --no-inductive contradict"):
        in_python(inductive=True, no_inductive=True)
    with pytest.raises(sagepipe.InputError, match="--no-inductive must be true or false, not 'maybe'"):
        in_python(no_inductive="maybe")
    with pytest.raises(TypeError, match="no_dim"):
        in_python(no_dim=True)


def test_a_request_knows_where_each_setting_came_from():
    request = with_config("dim: 256\nepochs: 3\nseed: 1\nparts: 2\nmetric:", *TRAIN, "--seed", "0")
    assert (request.dim, request.epochs, request.seed) == (256, 3, 0)
    assert request.given == {"graph", "out", "config", "dim", "epochs", "seed"}
    assert request.from_config == {"dim", "epochs"}


def test_sections_say_the_same_as_a_flat_file():
    flat = """
        graph: graph
        out: model
        dim: 8
        layer: dgl.nn:GATConv
        layer-options: {num_heads: 4, bias: no}
        batch_size: 64
        task: regression
        workers: 2:4
        """
    grouped = """
        paths: {graph: graph, out: model, model: for-another-command}
        model:
          dim: 8
          layer: dgl.nn:GATConv
          layer-options: {num_heads: 4, bias: no}
        batch-size: 64
        task: {task: regression}
        machines: {workers: "2:4"}
        tables: {id-column: user}
        nights:
        """
    request = with_config(grouped, "train")
    assert request == with_config(flat, "train")
    assert (request.dim, request.task, request.worker_range()) == (8, "regression", (2, 4))
    assert request.layer_options == {"num_heads": 4, "bias": False}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prats: 2", "'prats' is not a setting. Is it 'parts'?"),
        ("training: {epoch: 2}", "'epoch' in the section 'training' is not a setting. Is it 'epochs'?"),
        ("trainig: {epochs: 2}", "'trainig' is not a section or a setting. Is it 'training'?"),
        ("xyz: {epochs: 2}", "The sections: paths, tables, task"),
        ("model: {epochs: 2}", "'epochs' in the section 'model' belongs in the section 'training'"),
        ("model: {no-inductive: yes}", "belongs in the section 'training'"),
        ("epochs: 1\ntraining: {epochs: 2}", "'epochs' is there again, as 'epochs' in the section 'training'"),
        ("batch-size: 1\nbatch_size: 2", "'batch-size' is there again, as 'batch_size'"),
        ("training: {seed: 1}\ntraining: {epochs: 2}", "the key 'training' is there twice"),
        ("inductive: yes\ntraining: {no-inductive: yes}", "contradict"),
        ("training: 5", "'training' is a section"),
        ("model: {training: {epochs: 2}}", "is a section itself"),
        ("no-dim: yes", "'no-dim' is not a setting"),
        ("dim: [", "not valid YAML"),
        ("- 1", "must hold"),
        ("dim: 1.5", "--dim must be a whole number"),
        ("model: {fanouts: [[1]]}", "nested too deeply"),
        pytest.param("[" * 600 + "]" * 600, "nested too deeply", id="deep lists"),
        pytest.param("dim: " + "{a: " * 600 + "}" * 600, "nested too deeply", id="deep mappings"),
    ],
)
def test_a_bad_config_is_refused(text, message):
    with pytest.raises(sagepipe.InputError) as refusal:
        with_config(text)
    assert message in str(refusal.value)


def test_printed_flags_give_the_same_settings():
    settings = {"fanouts": (5, 3), "inductive": False, "label_inputs": True, "relation": "it's a name", "dropout": 0.1}
    settings |= {"layer": "dgl.nn:GATConv", "layer_options": {"num_heads": 4}}
    request = parse([*TRAIN, *shlex.split(as_flags(settings))])
    assert {name: getattr(request, name) for name in request.given - {"graph", "out"}} == settings
