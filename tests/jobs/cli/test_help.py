"""`--help` is short and quick, and `--help-all` has everything."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jobs.cli.help import COMMON_FLAGS
from jobs.cli.main import parser
from jobs.common.config_file import read_config
from jobs.common.request import REQUESTS, settings_by_argument
from jobs.common.sections import SECTIONS
from partitioning.io.settings import flag
from tests.graphs import ROOT

COMMANDS = list(parser().commands)
OF_THE_COMMAND_LINE = {"--json", "--help-all", "--help"}


def listed_flags(text):
    """The flags that have a description, without their negations."""
    return re.findall(r"^  (?:-h, )?(--[\w-]+)", text, re.MULTILINE)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_and_about_a_dozen_flags_among_which_are_the_required(command, name):
    text = command(name, "--help").stdout
    shown = set(listed_flags(text))
    fields = [field for field in dataclasses.fields(REQUESTS[name]) if field.kw_only]
    assert len(text.splitlines()) <= 70
    assert "Examples:" in text
    assert len(shown - OF_THE_COMMAND_LINE) <= 14
    assert shown >= {flag(field.name) for field in fields if field.default is dataclasses.MISSING}
    assert set(COMMON_FLAGS.get(name, "").split()) <= {"as_json", *(field.name for field in fields)}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_all_has_every_flag_once(command, name):
    result = command(name, "--help-all")
    flags = [flag(field.name) for field in dataclasses.fields(REQUESTS[name]) if field.kw_only]
    assert result.returncode == 0
    assert sorted(listed_flags(result.stdout)) == sorted([*flags, "--json"])


def test_the_headings_of_help_all_are_the_sections_of_a_config_file(command, tmp_path):
    _, *pieces = re.split(r"^(\w+) \(.*\):$", command("run", "--help-all").stdout, flags=re.MULTILINE)
    lines = []
    for heading, text in zip(pieces[::2], pieces[1::2], strict=True):
        lines.append(f"{heading}:")
        keys = [name.removeprefix("--") for name in listed_flags(text)]
        lines += [f"  {key}: x" for key in keys if key != "json"]
    Path(tmp_path, "c.yaml").write_text("\n".join(lines))
    values = read_config(str(tmp_path / "c.yaml"), settings_by_argument(REQUESTS["run"]))
    assert values.keys() == {field.name for field in dataclasses.fields(REQUESTS["run"])}


def test_sections_name_only_settings_that_exist_and_each_once():
    named = [name for section in SECTIONS for name in section.names.split()]
    assert len(named) == len(set(named))
    assert set(named) <= {"as_json", *settings_by_argument(*REQUESTS.values()).values()}


def test_help_imports_nothing_heavy():
    code = f"""
import sys, sagepipe
from jobs.cli.main import parser
for words in [["--help"], *([name, option] for name in {COMMANDS} for option in ("--help", "--help-all"))]:
    parser().main(words, "sagepipe", standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    heavy = {"click", "torch", "ray", "pyarrow", "dgl", "numba", "numpy", "rich", "yaml", "duckdb", "pydantic"}
    assert result.stdout.count("Examples:") == 1 + 2 * len(COMMANDS)
    assert heavy.intersection(result.stderr.split()) == {"click"}
