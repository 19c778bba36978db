"""The inputs of ../shared/data/awkward, each run by its own command. Its expect.txt says what is right."""

import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from jobs.cli.main import parser
from tests.graphs import ROOT

pytestmark = pytest.mark.usefixtures("two_parts")

RIGHT = "200 nodes, 400 directed edges"
CASES = {  # the exit status, and words that are said
    "adjacency-list": (2, "an adjacency list is not an edge list"),
    "bipartite-overlap": (2, "50 ids are in both 'user_id' and 'item_id'"),
    "double-colon": (2, "--separator '::'"),
    "epoch-milliseconds": (0, "1 feature"),
    "float-spelt-ends": (0, RIGHT),
    "header-in-first-shard": (0, RIGHT),
    "header-neo4j": (2, "':START_ID(Page)', ':END_ID(Page)'"),
    "header-pandas-numbers": (0, "['0', '1'] as its first row"),
    "header-triples": (2, "--src-column 1 --dst-column 3"),
    "huge-weights": (2, "the weight in column 'weight' is 1e+38"),
    "ids-like-comments": (0, RIGHT),
    "label-flags-with-nan": (2, "a 0 or 1 for every class"),
    "label-leading-zero": (0, "'01' 25%"),
    "label-minus-one-in-list": (2, "holds -1"),
    "label-unknown": (2, "holds 'unknown'"),
    "mask-columns": (0, "40 train, 60 val, 100 test"),
    "matrix-market-size-line": (2, "not square"),
    "multi-line-field": (0, f"{RIGHT}, 1 feature"),
    "na-edge-end": (2, "column 'dst' is 'NA'"),
    "no-positive-in-validation": (0, "None of the 20 validation nodes is positive"),
    "one-hot-two-classes": (2, "one-hot"),
    "positions-remembered": (0, "new 0, moved 0, gone 0"),
    "row-number-ids": (2, "--row-number-ids"),
    "spark-escape": (2, "--quoting backslash"),
    "tsv-stray-quote": (2, "quotation mark on line 52"),
    "vector-without-brackets": (2, "[0.1, 0.2, 0.3]"),
}
MENDED = {  # the flags that a refusal asks for
    "header-neo4j": "--src-column ':START_ID(Page)' --dst-column ':END_ID(Page)'",
    "header-triples": "--src-column head --dst-column tail",
    "row-number-ids": "--row-number-ids",
    "spark-escape": "--quoting backslash",
    "tsv-stray-quote": "--quoting none",
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_read_rightly_or_its_trouble_is_named(case, tmp_path, monkeypatch):
    if not (folder := ROOT.parent / "shared" / "data" / "awkward" / case).exists():
        pytest.skip("../shared/data/awkward is absent")
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / case))
    Path().chmod(0o755)
    for line in Path("expect.txt").read_text().splitlines()[0].removeprefix("run: ").split("&&"):
        result = CliRunner().invoke(parser(), shlex.split(line)[1:], catch_exceptions=False)
    status, words = CASES[case]
    assert (result.exit_code, words in result.output) == (status, True), result.output
    if case in MENDED:
        assert RIGHT in CliRunner().invoke(parser(), shlex.split(f"{line} {MENDED[case]}")[1:]).output
