"""The tables that commands print."""

from jobs.cli.summary import summary
from jobs.cli.tables import text_table


def test_columns_line_up_and_cells_stay_as_they_are():
    long_id = "x " * 200 + "y"
    rows = [["[bold]a[/bold]", "1.5"], ["日本", "-10.25"], [":smile:\x1b\n", "0"]]
    assert text_table(rows, header=["id", "score"], right=[1]).splitlines() == [
        "id               score",
        "[bold]a[/bold]     1.5",
        "日本            -10.25",  # each of those letters is two columns wide
        r":smile:\x1b\n        0",
    ]
    assert text_table([["1", long_id]]) == f"1  {long_id}"


def test_models_are_compared_on_every_score_that_any_has():
    first = {"path": "/lake/a/model", "val": {"mae": 2.0}, "test": None, "settings": {"batch_size": 1024}}
    second = {"path": "/lake/b/model", "val": {"mae": 1.5, "r2": 0.3}, "test": None, "settings": {"batch_size": 64}}
    models = [model | {"best_epoch": 3, "train_seconds": 1.5} for model in (first, second)]
    assert summary("info", {"models": models}).splitlines() == [
        "               a/model  b/model",
        "val mae        2        1.5",
        "val r2         none     0.3",
        "best epoch     3        3",
        "train seconds  1.5      1.5",
        "--batch-size   1,024    64",
    ]
