"""The commands and Python that the docs show.

Those in `sh` and `python` blocks run, and tests/doc_claims.py holds what they print and write against what the page
says. Those in `console` blocks must parse. A walk-through's `text` blocks must be what it prints, but for the numbers.
"""

import contextlib
import gzip
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import sagepipe
from benchmarks.archives import write_reddit
from jobs.cli.main import parser
from jobs.common.flags import parse
from partitioning.datasets import made_up
from partitioning.datasets.convert import DATASETS
from tests.doc_claims import CLAIMS, FEATURES, NODES, Session
from tests.graphs import ROOT, communities, write_tables
from tests.jobs.serve.servers import serving

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
SHOP_PAGES = {"README.md", "databases.md", "recommendations.md", "serving.md"}  # these train on the demo's shop
SHOP_EPOCHS = "2"  # a reader trains for longer
LONG_PAGES = SHOP_PAGES | {"risk-scores.md"}
WALK_THROUGHS = SHOP_PAGES | {"reddit.md"}


def blocks(page):
    """The language and the text of each block of code."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(text):
    """The words after `sagepipe` on each line that starts with it."""
    return [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("sagepipe ")]


def has_something_to_run(page):
    return any(language == "python" or (language == "sh" and commands(text)) for language, text in blocks(page))


PAGES_TO_RUN = [page for page in PAGES if has_something_to_run(page)]


def curl_requests(text):
    """The path and any body of each `curl` command. A body may have several lines."""
    return re.findall(r"^curl localhost:8000(/\S+)(?: -d '([^']*)')?$", text, re.M)


def follow(page):
    """Does what a reader of the page would, in the working directory."""
    session = Session()
    with contextlib.ExitStack() as servers:
        client = None
        printed = ""  # by the block before
        for language, text in blocks(page):
            if language == "text" and printed and page.name in WALK_THROUGHS:
                assert_shows(text, printed)
            printed = ""
            if language == "python":
                printed = run_python(text, session)
            elif language == "yaml":
                named = re.match(r"# (\S+\.yaml)\n", text)
                if named:
                    Path(named[1]).write_text(text)
            elif language == "sh":
                for words in commands(text):
                    if words[0] == "serve":
                        client = servers.enter_context(serving(root=parse(words).root))
                    else:
                        printed += run_command(words, page, session)
                for path, body in curl_requests(text):
                    status, answer = client.send(path, body.encode() or None)
                    session.answers.append((status, json.loads(answer)))
                    printed += answer
    return session


def run_python(code, session):
    names = {}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    session.variables.update(names)
    session.python_output += printed.getvalue()
    return printed.getvalue()


def run_command(words, page, session):
    is_shortened = page.name in SHOP_PAGES and words[0] in ("run", "train")
    epochs = ["--epochs", SHOP_EPOCHS] if is_shortened else []
    result = CliRunner().invoke(parser(), [*words, *epochs], catch_exceptions=False)
    assert result.exit_code == 0, f"{words}: {result.output}"
    session.outputs[" ".join(words)] = result.stdout
    assert_output_is_finished(words)
    return result.stdout


def wording(output):
    """Leaves out spaces and this folder's path, and hides what depends on the trained model or the machine."""
    output = output.replace(f"{Path.cwd()}/", "")
    output = re.sub(r"(bought before|bought with|similar customers|popular) +\w+", "REASON", output)
    output = re.sub(r"ranked by [\w ]+", "ranked by METHOD", output)
    output = re.sub(r'"name":"[^"]*"', "NAME", output)
    output = re.sub(r'"id":"?\w+"?,"type":"\w+"', "NEIGHBOUR", output)
    output = re.sub(r"(?i)true|false|-?\d+(,\d{3})*(\.\d+)?(e-\d+)?( [KMGT]B)?", "#", output)
    return re.sub(r"\s", "", output)


def assert_shows(shown, printed):
    """A page may shorten an output with three dots."""
    pattern = ".*".join(re.escape(wording(piece)) for piece in shown.split("..."))
    assert re.fullmatch(pattern, wording(printed)), f"The page shows:\n{shown}\nThe output is:\n{printed}"


def assert_output_is_finished(words):
    for flag in {"--out", "--root"} & set(words):
        folder = words[words.index(flag) + 1]
        if "--dry-run" in words:
            assert not Path(folder).exists()
        elif words[0] == "schema":
            assert Path(folder).is_file()
        else:
            sagepipe.info(folder, verify=True)  # it raises unless every file is there and whole


def write_demo_tables(folder):
    """The tables that `sagepipe demo` leaves. The command itself would start Ray."""
    for name, tables in {"synthetic": made_up.linked_pages(), "shop": made_up.shop()}.items():
        (folder / name).mkdir(parents=True)
        for file, table in tables.items():
            pq.write_table(table, folder / name / file)
    (folder / "shop" / "schema.yaml").write_text(made_up.SHOP_SCHEMA)


@pytest.fixture(scope="module")
def readers_folder(two_parts, tmp_path_factory):
    """The working directory, with the files that the docs take a reader to have."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reader"))
        write_tables("lake", *communities(NODES, 5 * NODES, FEATURES))
        write_demo_tables(Path("sagepipe-demo"))
        shutil.copytree(ROOT / "recipes", "recipes")
        write_reddit(Path("reddit.zip"), NODES, 2000, 8)
        patch.setitem(DATASETS, "reddit", (str(Path("reddit.zip").absolute()), DATASETS["reddit"][1]))
        Path("follows.txt").write_text("1 2\n2 3\n")
        Path("users.csv").write_text("id,age,city\n1,30,Oslo\n2,40,Lima\n3,50,Oslo\n")
        Path("labels.csv").write_text("id,label\n1,a\n2,b\n")
        papers = [f"{number}\t" + "0\t" * 1433 + "Theory\n" for number in (1, 2)]
        Path("cora.content.gz").write_bytes(gzip.compress("".join(papers).encode()))
        Path("cora.cites.gz").write_bytes(gzip.compress(b"1\t2\n"))
        sagepipe.run(nodes="lake/nodes", edges="lake/edges", out="out")
        sagepipe.nightly(nodes="lake/nodes", edges="lake/edges", model="out/model", root="nights", keep=14)
        yield


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] if page.name in LONG_PAGES else []) for page in PAGES_TO_RUN],
    ids=lambda page: page.name,
)
def test_a_page_prints_and_writes_what_it_says(readers_folder, page):
    session = follow(page)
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


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.+)$", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_linked_headings_exist(page):
    links = re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text())
    missing = [f"{file}#{name}" for file, name in links if name not in anchors(page.parent / file if file else page)]
    assert missing == []


def test_the_architecture_names_only_files_and_classes_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`((?:jobs|pipeline|partitioning|tests)/[\w/.]*)`", text)
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / path).exists()] == []
    for name, path in re.findall(r"`(\w+)[.\w]*`,? (?:in|of|from)\s+`(\S+\.py)`", text):
        assert re.search(rf"^(class|def) {name}\b", (ROOT / path).read_text(), re.M), (name, path)
