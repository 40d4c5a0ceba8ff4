"""Imports go one way, in the order of the table in docs/architecture.md."""

import ast
import graphlib
import importlib.util
import re

from tests.support import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "gluon_cdopt").rglob("*.py")
}


def imports_of(module):
    path = FILES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{source}.{alias.name}" for alias in node.names]
            found.update(name if name in FILES else source for name in names)
    return found


def test_there_is_no_cycle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in FILES}).static_order()
    assert set(order) == set(FILES)


def test_each_row_of_the_table_imports_from_none_below_it():
    table = (ROOT / "docs/architecture.md").read_text().split("| files | job |")[1].split("\n\n")[0]
    rows = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in table.splitlines()[2:]]
    row_of = {name: index for index, names in enumerate(rows) for name in names}
    upward = [
        (module, imported)
        for module in FILES.keys() - {"gluon_cdopt"}
        for imported in imports_of(module)
        if row_of[imported.split(".")[1]] > row_of[module.split(".")[1]]
    ]
    assert upward == []
