"""Text tables give the right values, or a message that names the cause."""

import collections
import gzip
import random
from pathlib import Path

import numpy as np
import pytest

import sagepipe
from partitioning.tables.fragments import ReadOptions, read_batches
from partitioning.tables.listing import list_files
from partitioning.tables.table import Table
from partitioning.tables.text import quotes, rows, sniffing
from tests.graphs import stored


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(edges, nodes=None, **settings):
    for name, text in {"e": edges, "n": nodes}.items():
        if text is not None:
            Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    node_tables = [] if nodes is None else ["n"]
    sagepipe.partition(edges="e", nodes=node_tables, out="g", directed=True, overwrite=True, parts=1, **settings)
    return stored("g")


def ring(line):
    """Twenty lines, each with a node and the three after it to choose from."""
    return "".join(line.format(*((node + step) % 20 for step in range(4))) + "\n" for node in range(20))


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n2 30",
        "# Directed graph\n# FromNodeId\tToNodeId\n1\t2\n2\t30\n",
        "%sym unweighted network\n% 2 3\n  1   2 \n\n#end of the day\n2\t 30\n",
        "#src,dst\n1,2\n2,30\n",
        "\ufeffsrc,dst\n1,2\n\ufeffsrc,dst\n2,30\nSRC,DST\n",
        "dst;src;note\r\n2;1;a,b\r\n30;2;c,d\r\n",
        '"src","dst"\r"1","2"\r"2","30"\r',
        "src, dst\n1, 2\n2, 30\n",
        "src,dst\n1,2\r\n2,30\r",
        'The 12" list\n\nsrc,dst\n1,2\n# then, later, on\n2,30\n',
        "Follows,\n,\nsrc,dst\n1,2\n2,30\n",
        "# edge,dst,src\n7,2,1\n8,30,2\n",
        '"src" "dst" "note"\n1 2 "a b"\n2 30 "c"\n',
        "%%MatrixMarket matrix coordinate pattern general\n% by hand\n30 30 2\n1 2\n2 30\n",
        'src,dst,note\n1,2,"a, b\nc, d\ne"\n2,30,"f\ng\nh"\n',
        ',src,dst,note\n0,1,2,"two\nlines"\n1,2,30,\n',
    ],
)
def test_an_edge_list_alone(text):
    graph = read(text)
    assert (graph["id"], graph["edges"]) == ([1, 2, 30], [(1, 2), (2, 30)])


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7"],
        [2**53 + 1, 2**63 - 1],
        ["#python", "##ing"],
        ["#", "%"],
        ["1.5", "1e3"],
        ["+1", "-0"],
        [str(2**64), "0x10"],
        ["true", "0"],
    ],
)
def test_ids_are_never_altered(ids):
    assert read("src,dst\n{},{}\n".format(*ids))["edges"] == [tuple(ids)]
    assert read("src,dst\n", "id\n{}\n{}\n".format(*ids))["id"] == sorted(ids)


def test_a_file_of_one_column_has_quoted_cells_and_no_separator():
    assert read("src,dst\n", 'id\n"Doe, Jo"\nRoe; Al, Jr\n"a ""b"""\n')["id"] == ["Doe, Jo", "Roe; Al, Jr", 'a "b"']


def test_a_file_of_many_blocks(monkeypatch):
    for module, name in [(rows, "_BLOCK_BYTES"), (quotes, "_BLOCK_SIZE"), (sniffing, "_HEAD_BYTES")]:
        monkeypatch.setattr(module, name, 100)
    text = "src,dst,note\n" + ring('{0},{1},"two\nlines"') + "\n" * 150
    assert read(text)["edges"] == [(node, (node + 1) % 20) for node in range(20)]
    with pytest.raises(sagepipe.InputError, match="on line 192 is never closed"):
        read(text + '1,2,"x\n')


def test_a_compressed_file_that_is_cut_off_is_refused():
    Path("e.gz").write_bytes(gzip.compress(ring("{0},{1}").encode())[:-9])
    with pytest.raises(sagepipe.InputError, match=r"e\.gz is cut off"):
        sagepipe.partition(edges="e.gz", out="g")


def test_a_schema_is_told_of_its_key_and_the_users_own_text_stays():
    Path("e").write_text("--header,star\nann,bo\n")
    Path("s.yaml").write_text("edges: {likes: {path: e, src-type: user, dst-type: user}}")
    with pytest.raises(sagepipe.InputError, match=r"edges\.likes: .*\['--header', 'star'\].*give `header` no"):
        sagepipe.partition(schema="s.yaml", out="g")


def test_integers_match_only_their_own_spelling():
    assert read("src,dst\n7,x\n", "id\n7\nx\n007\n")["edges"] == [("7", "x")]
    with pytest.raises(sagepipe.InputError, match=r"such as '007' in column 'src'.*spell ids alike"):
        read("src,dst\n007,8\n", "id\n7\n8\n")


def test_numbers_lists_booleans_and_missing_values():
    nodes = 'id,x10,x2,v,label\n1,NA,True,"[1, 2]",3.0\n2,1e2,false,[3 4],\n'
    graph = read("1 2", nodes, feature_columns="x*,v")
    np.testing.assert_array_equal(graph["features"], [[1, np.nan, 1, 2], [0, 100, 3, 4]])
    assert graph["label"] == [3, None]


@pytest.mark.parametrize(
    ("edges", "nodes", "message"),
    [
        ("source,target\n1,2\n", None, "no column 'src'. It has: source, target"),
        ("from,to\nann,bo\n", None, "no column 'src'"),
        ("All of our follows\n1,2\n2,3\n", None, "line 1 has 1 columns.*title"),
        ("1,2\n2,3\n3\n", None, "the line '3' does not have the table's 2 columns"),
        ("1 2\n2 3\n3 4 5\n", None, "the line '3 4 5' does not have the table's 2 columns.*adjacency list"),
        ('src,dst\n1,"2\n2,3\n', None, "never closed"),
        ("src,dst\n1,\n", None, "row 1: column 'dst' is null"),
        ("src,dst\n1,2\n".encode("utf-16"), None, "UTF-8"),
        ("src,dst\nJosé,2\n".encode("latin-1"), None, "UTF-8"),
        ("", None, "is empty"),
        ("fan,star\nann,bo\n", None, "may be a header or a row.*--src-column.*--header no"),
        ("~from,~to\nn0,n1\nn1,n2\n", None, "may be a header"),
        ("1::2\n2::3\n", None, "--separator '::'"),
        ("1||2\n2||3\n", None, "--separator"),
        (ring("e{0} -> e{1}"), None, "--src-column 1 --dst-column 3"),
        (ring("e{0}\tnear\te{1}"), None, "--src-column 1 --dst-column 3"),
        (ring("{0} {1} {2} {3}"), None, "adjacency list"),
        ("20 20\n" + ring("{0} {1}"), None, "size line"),
        ("%%MatrixMarket matrix coordinate real general\n3 2 1\n3 1 0.5\n", None, "not square"),
        ("src,dst\n1,2.0\n2,x\n", None, "'2.0', where others are plain integers"),
        ("src,dst\n1,2\n2,1e+05\n", None, "'1e\\+05', where others are plain integers"),
        ("src,dst\na,b\nb,NA\n", None, "row 2: column 'dst' is 'NA'.*--nodes"),
        ("src,dst\na,b\n\\N,b\n", None, "stands for a missing value"),
        ('src,dst\na,b\n"7\\" disc",b\n', None, "line 3.*--quoting backslash"),
        ('src\tdst\n"Weird Al" Y\tb\n', None, "line 2.*--quoting none"),
        ('src,dst,note\n1,2,"best\n2,3,x\n3,4,a 12"\n4,5,y\n', None, "line 2 opens a cell that runs to line 4"),
        ('src,dst\n"a", "b"\n', None, "a blank before a quotation mark"),
        ('src,dst\na,  "b"\n', None, "a blank before a quotation mark"),
        ('src,dst\na,\t"b"\n', None, "a blank before a quotation mark"),
        ("1 2", "id,features\n1,0.1 -2\n2,3 4e-1\n", r"\[0.1, 0.2, 0.3\]"),
        ("1 2", 'id,features\n1,"tensor([0.1, 2.])"\n2,"tensor([3., 4.])"\n', "several numbers in a cell"),
        ("1 2", 'id,label\n1,"[0,-1]"\n2,[2]\n', "holds -1"),
        ("1 2", 'id,label\n1,"[0,nan,1]"\n2,"[1,1,0]"\n', "a 0 or 1 for every class"),
        ("1 2", "id,label\n" + ring('{0},"[True, False]"'), "one-hot"),
        ("1 2", "id,train_mask,test_mask\n1,1,0\n2,1,1\n", "row 2: train_mask is 1, test_mask is 1"),
        ("1 2", "id;features\n1;1,5\n2;2,5\n", "mostly numbers, but '1,5'"),
        ("1 2", "id;features\n1;1\xa0234,5\n2;2\u202f345,5\n", "mostly numbers, but '1.xa0234,5'"),
        ("1 2", "id,features\n1,1\u2019234\n2,12\xa0%\n", "mostly numbers, but '1\u2019234'"),
        ("1 2", "id,features\n1,1\n2,2\n3,?\n", "mostly numbers, but '\\?'"),
        ("1 2", "id,features\n1,1\n2,2\nTotal,3\n", "row of totals"),
        ("a b", "id,features\na,1\nb,2\nTotal,3\n", "ends in a row of totals"),
        ("1 2", "id,features\n" + ring("{0},2") + "99,40\n", "ends in a row of totals"),
        ("1 2", "id,label\n1,-1\n2,1\n", "holds -1"),
        ("1 2", 'id,label\n1,"[0,1,0]"\n2,"[1,1,0]"\n', "a 0 or 1 for every class"),
    ],
)
def test_what_cannot_be_read_is_named(edges, nodes, message):
    with pytest.raises(sagepipe.InputError, match=message):
        read(edges, nodes)


def test_header_says_what_the_first_line_is(capfd):
    assert read("fan,star\nann,bo\n", header="no")["id"] == ["ann", "bo", "fan", "star"]
    assert read("ann,bo\nbo,cy\n")["id"] == ["ann", "bo", "cy"]
    assert "read as having no header" in capfd.readouterr().err
    assert read("fan,star\nann,bo\n", header="yes", src_column="2", dst_column="1")["edges"] == [("bo", "ann")]


@pytest.mark.parametrize(
    "cells", [("['a b', 'c']", "[]"), ("[a b, c]", "[]"), ("['a b' 'c']", "[]"), ("{a b,c}", "{}")]
)
def test_several_labels_as_pandas_duckdb_numpy_and_postgres_write_them(cells):
    assert read("1 2", 'id,label\n1,"{}"\n2,{}\n3,\n'.format(*cells))["label"] == [["a b", "c"], [], None]


@pytest.mark.parametrize(
    ("edges", "nodes", "warning"),
    [
        ("1 2", "id,label\n1,a\n2,NA\n", "'NA' in column 'label', which is read as no label"),
        ("1 2", "id,label\n1,a\n2,a|b\n", "'a|b' is read as one class"),
        ("1 2 0.5", None, "To use column 3, give"),
        ("1 2", "id,label\n1,1\n2,unknown\n", "'unknown' is read as a class"),
        ("1 2", "id,label\n1,1\n2,-100\n", "-100 is read as a class"),
        ("1 2", "id,label\n1,cat\n2,Cat\n", "differ only in letter case"),
        ("1 2", "id,features\n1,.5\n2,2\n3,1\n4,7\n10,10.5\n", "ends in a row of its columns' sums"),
        ("1 2", "id,fold\n1,1\n2,4\n", "not by fold"),
        ("0\t1\n5\t6\n", None, "read as having no header"),
        ("0,1\n5,6\n", None, "read as having no header"),
        ("src,dst\n01,02\n", None, "has ids such as '01', so all its ids are read as text"),
        ("1 2", "id,features\n" + "".join(f"{n},word{n}\n" for n in range(30)), "nearly all its values differ"),
    ],
)
def test_what_may_be_meant_otherwise_is_warned_of(capfd, edges, nodes, warning):
    read(edges, nodes)
    assert warning in capfd.readouterr().err


def test_no_in_a_settings_file_is_a_word():
    Path("c.yaml").write_text("header: no\nquiet: yes\n")
    assert read("src,dst\n", config="c.yaml")["id"] == ["dst", "src"]


@pytest.mark.parametrize(
    ("text", "settings", "edge"),
    [
        ("a::b c::5\n", {"separator": "::"}, ("a", "b c")),
        ("a,b\tc,d\n", {"separator": "\\t"}, ("a,b", "c,d")),
        ('src,dst\n"7\\" disc",b\n', {"quoting": "backslash"}, ('7" disc', "b")),
        ('src\tdst\n"Weird Al" Y\t"b\n', {"quoting": "none"}, ('"Weird Al" Y', '"b')),
        ('src,dst\na,"b\nc,d"\n', {"quoting": "csv"}, ("a", "b\nc,d")),
    ],
)
def test_the_flags_that_refusals_name(text, settings, edge):
    assert read(text, **settings)["edges"] == [edge]


def test_na_is_an_id_if_the_node_table_has_it_and_a_label_keeps_its_zeros():
    graph = read("src,dst\nNA,ZA\n", "id,label\nNA,01\nZA,1\n")
    assert (graph["edges"], graph["label"]) == ([("NA", "ZA")], ["01", "1"])


def test_masks_give_the_split():
    nodes = "id,x,Train_Mask,val_mask,test_mask\n1,0,True,0,0\n2,0,False,1,0\n3,0,False,0,1\n4,0,,0,0\n"
    graph = read("1 2", nodes, feature_columns="*")
    assert (graph["split"], graph["features"]) == ([0, 1, 2, 3], [[0]] * 4)


@pytest.mark.parametrize(
    ("names", "warned"), [("author_id,venue_id", True), ("follower,followed", False), ("u,v", False)]
)
def test_two_kinds_of_id_that_merge_are_warned_of(capfd, names, warned):
    read(f"{names}\n1,1\n2,1\n1,3\n", **dict(zip(["src_column", "dst_column"], names.split(","), strict=True)))
    assert ("1 ids are in both" in capfd.readouterr().err) == warned


def test_users_and_items_that_would_merge_are_refused():
    with pytest.raises(sagepipe.InputError, match=r"1 ids are in both 'userId' and 'movieId'.*--src-type"):
        read("userId,movieId\n1,1\n2,1\n", src_column="userId", dst_column="movieId")


def test_the_result_counts_every_line():
    Path("e").write_text("Follows\nsrc,dst\n1,2\n\n# later\n2,3\n")
    counts = sagepipe.partition(edges="e", out="g", parts=1)["rows"]["edges"]
    assert counts == {"read": 2, "skipped": {"title": 1, "header": 1, "empty": 1, "comment": 1}}


def test_later_files_take_the_header_of_the_first_and_positions_mean_its_names():
    Path("edges").mkdir()
    for name, text in {"a": "edge,src,dst\n7,1,2\n", "b": "8,2,3\n", "c": ""}.items():
        Path("edges", name).write_text(text)
    sagepipe.partition(edges="edges", out="g", directed=True)
    assert stored("g")["edges"] == [(1, 2), (2, 3)]
    Path("edges/b").write_text("dst,edge,src\n3,8,2\n")
    sagepipe.partition(edges="edges", out="h", directed=True, src_column=2, dst_column=3)
    assert stored("h")["edges"] == [(1, 2), (2, 3)]


def test_an_empty_file_among_others_is_named(capfd):
    Path("e").mkdir()
    Path("e/1.csv").write_text("src,dst\n1,2\n")
    Path("e/2.csv").touch()
    sagepipe.partition(nodes=None, edges="e", out="g")
    assert "1 of the 2 files" in capfd.readouterr().err


def test_row_numbers_as_ids():
    Path("nodes").mkdir()
    for number, text in {2: "0.5,1\n1.5,2\n", 10: "2.5,3\n"}.items():
        Path(f"nodes/part-{number}").write_text(text)
    Path("e").write_text("1,2\n2,3\n")
    job = {"nodes": "nodes", "edges": "e", "out": "g", "feature_columns": "1-2", "directed": True}
    with pytest.raises(sagepipe.InputError, match="--row-number-ids"):
        sagepipe.partition(**job)
    with pytest.raises(sagepipe.InputError, match="--first-row-number 1"):
        sagepipe.partition(**job, row_number_ids=True, max_dangling=1)
    sagepipe.partition(**job, row_number_ids=True, first_row_number=1)
    graph = stored("g")
    assert (graph["id"], graph["features"]) == ([1, 2, 3], [[0.5, 1], [1.5, 2], [2.5, 3]])


@pytest.mark.parametrize("seed", range(12))
def test_every_line_is_read_or_skipped_for_a_reason(seed):
    rng = random.Random(seed)
    separator = [",", "\t", " ", "::"][seed % 4]
    lines = {"read": ["1 2", "#x 3", "% 4"][: 2 + (separator != " ")], "empty": ["", "\t"], "header": ["src dst"]}
    lines["comment"] = ["#_a", "#_one_two_three", "%%note"]
    kinds = ["title", "empty", "comment", "header", *["read"] * 60, *rng.choices(list(lines), k=40)]
    text = "".join(rng.choice(lines.get(kind, ["Monday"])).replace(" ", separator) + "\r\n" for kind in kinds)
    Path("e").write_text(text.replace("_", " "))
    options = ReadOptions(("src", "dst"), separator=separator if separator == "::" else None)
    table = Table.open("e", list_files("e"), options)
    assert sum(batch.rows for batch in read_batches(table.fragments, ["dst"], 16)) == table.rows
    assert table.skipped | {"read": table.rows} == collections.Counter(kinds)


def test_a_quoted_cell_that_starts_as_a_comment_does_is_data():
    graph = read('src,dst\na,b\n"# 1 fan",b\n# a remark, with a comma\n"# one that a spreadsheet saved",\n')
    assert graph["edges"] == [("# 1 fan", "b"), ("a", "b")]
