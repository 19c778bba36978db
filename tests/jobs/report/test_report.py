import json
from html.parser import HTMLParser

import numpy as np
import pytest

import sagepipe
from tests.graphs import communities, write_tables

NASTY = ["<script>alert(1)</script>", "$x^$ & 'y'", '_"><img src=x>']


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links |= {value[0] for name, value in attributes if name.endswith(("src", "href"))}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("objective", "baseline"), [("supervised", "raw features"), ("unsupervised", "degree alone")])
def test_reports_need_no_other_file_and_keep_the_users_text_as_text(tmp_path, objective, baseline):
    nodes, edges = communities()
    ids = np.char.add("<b>", nodes["id"].astype(str))
    nodes |= {"id": ids, "label": np.array(NASTY)[nodes["label"]]}
    for day in (1, 2):
        tables = write_tables(tmp_path, nodes, {end: ids[rows[day * 50 :]] for end, rows in edges.items()})
        if day == 1:
            result = sagepipe.run(**tables, out=tmp_path / "out", epochs=3, dim=16, objective=objective)["train"]
        sagepipe.nightly(**tables, model=tmp_path / "out/model", root=tmp_path / "root", date=f"2026-01-0{day}")
    model, night = Page(tmp_path / "out/model/report.html"), Page(tmp_path / "root/date=2026-01-02/_report/report.html")
    assert (model.tags.count("svg"), night.tags.count("svg"), "<b>" in night.text) == (3, 4, True)
    for page in (model, night):
        assert page.links == {"#"}
        assert not {"script", "img"} & set(page.tags)
        assert all(words in page.text for words in [*NASTY, baseline])
    *epochs, final = map(json.loads, (tmp_path / "out/model/metrics.jsonl").read_text().splitlines())
    assert ([epoch["loss"] for epoch in epochs], final["test"]) == (result["losses"], result["test"])
