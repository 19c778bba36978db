"""Times, edge features and regression on GPUs give what they give on a CPU."""

import pytest

import sagepipe
from tests.gpu.test_jobs import PLACES, on_gpus
from tests.pipeline.helpers import manifest
from tests.timed import SMALL, Bank, assert_same_rows, day, embedded

CASES = {
    "regression with versions, captured": {"neighbours": "uniform", "dropout": 0.2},
    "with categories": {},
    "link, captured": {"objective": "link", "relation": "sent", "id_embeddings": "off"},
}


@pytest.mark.parametrize("case", CASES)
def test_train_and_embed(tmp_path, full, workers, case):
    bank, captured = Bank(), "captured" in case
    if "regression" in case:
        bank.with_versions()
    if captured:
        bank.schema["edges"]["paid"]["edge-feature-columns"] = ["amount", "booked"]
        bank.targets["label"] = bank.targets["label"] + 0.5
    graph, targets = bank.partition(tmp_path)
    settings = (
        SMALL
        | {"precision": "float32", "max_steps": 3}
        | CASES[case]
        | ({} if "link" in case else {"targets": targets})
    )
    expected = sagepipe.train(graph=graph, out=(model := tmp_path / "cpu"), **settings)
    asked = {"rows": {"targets": targets, "type": "account"}, "at": {"at": day(50)}}
    written = {name: embedded(graph, model, tmp_path / name, **flags) for name, flags in asked.items()}
    turn = 2 * (workers - 1) if captured else 2 * workers - 1
    for where, store in PLACES if full else [PLACES[turn]]:
        machine, out = (
            {"device": "cuda", "workers": workers, "placement": where, "store": store},
            tmp_path / f"{where}-{store}",
        )
        with on_gpus(workers):
            found = sagepipe.train(graph=graph, out=out / "model", **settings | machine)
            for name, flags in asked.items():
                assert_same_rows(embedded(graph, model, out / name, **flags | machine), written[name])
        assert manifest(out / "model")["cuda_graph"] == (captured and store == "replicated")
        assert found["losses"] == pytest.approx(expected["losses"], abs=2e-4)
        assert found["test"] == pytest.approx(expected["test"], abs=0.02)


def test_mixed_precision(tmp_path):
    graph, targets = Bank().partition(tmp_path)
    losses = [
        sagepipe.train(graph=graph, targets=targets, out=tmp_path / device, **SMALL | {"device": device, "workers": 1})[
            "losses"
        ]
        for device in ("cpu", "cuda")
    ]
    assert losses[1] == pytest.approx(losses[0], abs=0.03)
