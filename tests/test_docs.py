"""The commands and Python that the docs show.

Those in `sh` and `python` blocks run, and tests/doc_claims.py holds what they print and write against what the page
says. Those in `console` blocks must parse.
"""

import contextlib
import gzip
import io
import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import sagepipe
from benchmarks.archives import write_reddit
from jobs.cli.main import parser
from jobs.common.flags import parse
from partitioning.datasets.convert import DATASETS
from tests.doc_claims import CLAIMS, FEATURES, NODES, Session
from tests.graphs import ROOT, communities, write_tables

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
LONG_PAGES = {"databases.md", "recommendations.md", "risk-scores.md"}  # these train to the end, on tables of their own


def blocks(page):
    """The language and the text of each block of code."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(text):
    """The words after `sagepipe` on each line that starts with it."""
    return [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("sagepipe ")]


def has_something_to_run(page):
    return any(language == "python" or (language == "sh" and commands(text)) for language, text in blocks(page))


PAGES_TO_RUN = [page for page in PAGES if has_something_to_run(page)]


def follow(page):
    """Does what a reader of the page would, in the working directory."""
    session = Session()
    for language, text in blocks(page):
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                names = {}
                exec(text, names)
            session.variables.update(names)
            session.python_output += printed.getvalue()
        elif language == "yaml":
            named = re.match(r"# (\S+\.yaml)\n", text)
            if named:
                Path(named[1]).write_text(text)
        elif language == "sh":
            for words in commands(text):
                result = CliRunner().invoke(parser(), words, catch_exceptions=False)
                assert result.exit_code == 0, f"{words}: {result.output}"
                session.outputs[" ".join(words)] = result.stdout
                assert_output_is_finished(words)
    return session


def assert_output_is_finished(words):
    for flag in {"--out", "--root"} & set(words):
        folder = words[words.index(flag) + 1]
        if "--dry-run" in words:
            assert not Path(folder).exists()
        elif words[0] == "schema":
            assert Path(folder).is_file()
        else:
            sagepipe.info(folder, verify=True)  # it raises unless every file is there and whole


@pytest.fixture(scope="module")
def readers_folder(two_parts, tmp_path_factory):
    """The working directory, with the files that the docs take a reader to have."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reader"))
        write_tables("lake", *communities(NODES, 5 * NODES, FEATURES))
        shutil.copytree(ROOT / "recipes", "recipes")
        write_reddit(Path("reddit.zip"), NODES, 2000, 8)
        patch.setitem(DATASETS, "reddit", (str(Path("reddit.zip").absolute()), DATASETS["reddit"][1]))
        Path("follows.txt").write_text("1 2\n2 3\n")
        Path("users.csv").write_text("id,age,city\n1,30,Oslo\n2,40,Lima\n3,50,Oslo\n")
        Path("labels.csv").write_text("id,label\n1,a\n2,b\n")
        papers = [f"{number}\t" + "0\t" * 1433 + "Theory\n" for number in (1, 2)]
        Path("cora.content.gz").write_bytes(gzip.compress("".join(papers).encode()))
        Path("cora.cites.gz").write_bytes(gzip.compress(b"1\t2\n"))
        yield


@pytest.fixture(scope="module")
def readme_session(readers_folder):
    """The other pages go on from the README's `out`."""
    return follow(README)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] if page.name in LONG_PAGES else []) for page in PAGES_TO_RUN],
    ids=lambda page: page.name,
)
def test_a_page_prints_and_writes_what_it_says(readme_session, page):
    session = readme_session if page == README else follow(page)
    # A path that the prose names within an output, such as `shop/model/report.html`, must be there.
    written = set(re.findall(r"--(?:out|root) (\S+)", " ".join(session.outputs)))
    for folder, rest in re.findall(r"`([\w-]+)/([^`\s]+)`", page.read_text()):
        if folder in written:
            assert any(Path(folder).glob(rest.replace("...", "*").rstrip("/"))), f"{folder}/{rest}"
    CLAIMS[page.name](session)


def test_every_claim_is_of_a_page_that_runs():
    assert set(CLAIMS) == {page.name for page in PAGES_TO_RUN}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_that_cannot_run_here_parse(page):
    """tests/multi_host runs those of `submit`."""
    for language, text in blocks(page):
        for words in commands(text) if language == "console" else []:
            request = parse(words)
            if words[0] == "submit":
                words, request = request.command, parse(request.command)
            assert type(request).__name__ == f"{words[0].title()}Request"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = re.sub(r"(?m)^.*(-m benchmarks|pytest|kubectl).*$", "", page.read_text())
    assert [link for link in re.findall(r"[a-z]\]\(([^)#]+)", text) if not (page.parent / link).exists()] == []
    flags = {"--help", "--full", "--shm-size"}
    for command in parser().commands.values():
        for option in command.params:
            flags.update(option.opts, option.secondary_opts)
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) - flags == set()


def test_the_architecture_names_only_files_and_classes_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`((?:jobs|pipeline|partitioning|tests)/[\w/.]*)`", text)
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / path).exists()] == []
    for name, path in re.findall(r"`(\w+)[.\w]*`,? (?:in|of|from)\s+`(\S+\.py)`", text):
        assert re.search(rf"^(class|def) {name}\b", (ROOT / path).read_text(), re.M), (name, path)
