"""`benchmarks.scale load` compares the figures of memory and traffic with measurements."""

import pytest
from click.testing import CliRunner

import sagepipe
from jobs.cli.main import parser
from tests.pipeline.helpers import Sample, embed, train
from tests.worker_group import on_worker_group

PAPERS = {"num_nodes": 111_000_000, "num_edges": 3_200_000_000, "num_features": 128, "disk_gb": 1000}


@pytest.mark.slow
@pytest.mark.parametrize("memory_gb", [1, 1e-4])
def test_the_store_and_the_disk_are_those_of_a_real_job(tmp_path, memory_gb):
    graph = Sample(nodes=3000, edges=20_000, features=50).partition(tmp_path)
    machine = {"memory_gb": memory_gb, "cache_dir": tmp_path / "cache"}
    with on_worker_group(2):
        store = train(graph, tmp_path / "model", **machine)["store"]
        embed(graph, tmp_path / "model", tmp_path / "out", **machine)
    planned = sagepipe.plan(graph=graph, workers=2, gpus=2, dim=1, **machine)
    assert planned["store"] == store == ("replicated" if memory_gb == 1 else "partitioned")
    cached = sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file())
    assert 2e9 * planned["each_worker"]["disk_gb"] == pytest.approx(cached, rel=0.05)


def test_the_fewest_workers_fit_and_one_fewer_does_not():
    planned = sagepipe.plan(**PAPERS, memory_gb=16)
    fewest = planned["fewest_workers"]
    unspilled = planned["fewest_workers_without_spilling"]
    assert 1 < fewest < unspilled == planned["workers"]
    plans = [sagepipe.plan(**PAPERS, memory_gb=16, workers=n) for n in (fewest - 1, fewest, unspilled - 1, unspilled)]
    assert [(plan["fits"], plan["spills"]) for plan in plans] == [(0, 1), (1, 1), (1, 1), (1, 0)]
    assert max(plans[1]["each_worker"][f"{job}_memory_gb"] for job in ("train", "embed")) <= 16


def test_each_worker_receives_less_of_embed_as_workers_are_added():
    sizes = [sagepipe.plan(**PAPERS, workers=n)["each_worker"]["embed_traffic_gb"] for n in (4, 8, 16, 32, 64, 128)]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[-1] < sizes[0] / 5


def test_a_small_disk_calls_for_the_partitioned_store_however_much_memory_there_is():
    plans = [sagepipe.plan(**PAPERS | {"disk_gb": 40}, memory_gb=gb) for gb in (32, 64)]
    assert [(plan["store"], plan["auto_store"]) for plan in plans[1:]] == [("partitioned", "replicated")]
    assert plans[1]["fewest_workers"] <= plans[0]["fewest_workers"]


def test_workers_beyond_the_shards_take_no_load_and_a_job_says_so(tmp_path, said):
    graph = Sample().partition(tmp_path, parts=1)
    one, two = (sagepipe.plan(graph=graph, workers=n, store="partitioned")["each_worker"]["disk_gb"] for n in (1, 2))
    assert one == two
    with on_worker_group(2):
        train(graph, tmp_path / "model", store="partitioned")
    assert "Only 1 of the workers" in said.text
    with pytest.raises(sagepipe.InputError, match="Leave out --num-scored"):
        sagepipe.plan(graph=graph, num_scored=5)


def test_a_machine_that_is_too_small_is_said_to_be():
    result = CliRunner().invoke(parser(), "plan --num-nodes 1000 --num-edges 0 --num-features 0 --memory-gb 0.1")
    assert result.exit_code == 0
    assert "fewest workers  none" in result.stdout
    assert "too little memory" in result.stdout


@pytest.mark.parametrize("given", [{}, {"num_nodes": 5}])
def test_it_needs_a_graph_or_all_its_counts(given):
    with pytest.raises(sagepipe.InputError, match="either --graph, or all of"):
        sagepipe.plan(**given)
