"""The examples and the links of the README and the manual."""

import re

import gluon_cdopt
from tests.support import ROOT

import pytest

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)


def test_every_link_leads_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_manual_mentions_every_public_name():
    manual = " ".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")
    modules = gluon_cdopt, gluon_cdopt.manifolds, gluon_cdopt.transfers, gluon_cdopt.plot
    modules += gluon_cdopt.lipschitz, gluon_cdopt.maps, gluon_cdopt.geometry, gluon_cdopt.authoring
    assert [
        name for module in modules for name in module.__all__ if not re.search(rf"\b{name}\b", manual)
    ] == []
