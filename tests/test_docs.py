"""The commands and Python that the docs show. Those in `sh` blocks run, and those in `console` blocks must parse."""

import gzip
import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks.archives import write_reddit
from jobs.cli.main import parser
from jobs.common.flags import parse
from partitioning.datasets.convert import DATASETS
from tests.graphs import ROOT, communities, write_tables

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """What the docs take a reader to have."""
    monkeypatch.chdir(tmp_path)
    write_tables("lake", *communities())
    shutil.copytree(ROOT / "recipes", "recipes")
    write_reddit(tmp_path / "reddit.zip", 300, 2000, 8)
    monkeypatch.setitem(DATASETS, "reddit", (str(tmp_path / "reddit.zip"), DATASETS["reddit"][1]))
    Path("follows.txt").write_text("1 2\n2 3\n")
    Path("users.csv").write_text("id,age,city\n1,30,Oslo\n2,40,Lima\n3,50,Oslo\n")
    Path("labels.csv").write_text("id,label\n1,a\n2,b\n")
    Path("cora.content.gz").write_bytes(gzip.compress(b"".join(b"%d\t%sTheory\n" % (n, b"0\t" * 1433) for n in (1, 2))))
    Path("cora.cites.gz").write_bytes(gzip.compress(b"1\t2\n"))


def test_what_the_docs_show_runs(files):
    ran = 0
    for language, text in (block for page in PAGES for block in blocks(page)):
        if language == "text":
            continue
        if language == "python":
            exec(text, {})
        if language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", text)):
            Path(named[1]).write_text(text)
        for words in (
            shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("sagepipe ")
        ):
            if words[0] == "submit":  # tests/multi_host runs these
                parse(parse(words).command)
            elif language == "console":
                parse(words)
            else:
                result = CliRunner().invoke(parser(), words, catch_exceptions=False)
                assert result.exit_code == 0, f"{words}: {result.output}"
                ran += 1
    assert ran >= 20


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = re.sub(r"(?m)^.*(-m benchmarks|pytest|kubectl).*$", "", page.read_text())
    assert [link for link in re.findall(r"[a-z]\]\(([^)#]+)", text) if not (page.parent / link).exists()] == []
    flags = {flag for command in parser().commands.values() for option in command.params for flag in option.opts}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) - flags - {"--help", "--full", "--shm-size"} == set()


def test_the_architecture_names_only_files_and_classes_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`((?:jobs|pipeline|partitioning|tests)/[\w/.]*)`", text)
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / path).exists()] == []
    for name, path in re.findall(r"`(\w+)[.\w]*`,? (?:in|of|from)\s+`(\S+\.py)`", text):
        assert re.search(rf"^(class|def) {name}\b", (ROOT / path).read_text(), re.M), (name, path)
