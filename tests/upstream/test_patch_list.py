"""docs/internals/patches.md names everything that the package wraps, patches or reads from a frame."""

import ast
import re
from collections import defaultdict

from d2_tracking.upstream.observer import Observer
from tests.support.jobs import ROOT

PACKAGE = ROOT / "d2_tracking"
WRAPS = {"wrapped", "wrapped_for", "diverted", "assigned"}
FRAME_READS = {"f_locals", "f_globals", "_getframe", "_current_frames"}


def foreign_names(tree):
    """The names that a module imports from other packages."""
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    absolute = [node for node in imports if not getattr(node, "level", 0)]
    return {alias.asname or alias.name.partition(".")[0] for node in absolute for alias in node.names}


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def reads_frames(node):
    attributes = {getattr(each, "attr", None) for each in ast.walk(node)}
    return isinstance(node, ast.FunctionDef) and not attributes.isdisjoint(FRAME_READS)


def sites_in(source):
    """The names that a module wraps or sets on imported things, and its functions that read frames."""
    tree = ast.parse(source)
    foreign = foreign_names(tree)
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and root_of(node.func) in WRAPS:
            found |= {each.value for each in node.args[1:2] if isinstance(each, ast.Constant)}
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and root_of(node) in foreign:
            found.add(node.attr)
        elif isinstance(node, ast.Module | ast.ClassDef):
            found |= {each.name for each in node.body if reads_frames(each)}
    return found


def listed():
    """By module, the last parts of the names in the first cells of the rows that link to it."""
    names = defaultdict(set)
    for row in (ROOT / "docs/internals/patches.md").read_text(encoding="utf-8").splitlines():
        link = re.search(r"\]\(\.\./\.\./d2_tracking/(\S+)\)", row)
        if link and row.startswith("|"):
            dotted = re.findall(r"`([\w.]+)`", row.split("|")[1])
            names[link[1]] |= {name.rpartition(".")[2] for name in dotted}
    return names


def test_each_kind_of_site_is_found():
    source = """
import sys
def patch(self, loader):
    sys.exit = self.exit = None
    return wrapped(loader, "__next__", print)
def peek(frame):
    return frame.f_locals
"""
    assert sites_in(source) == {"exit", "__next__", "peek"}


def test_every_site_is_listed():
    sites = {
        str(file.relative_to(PACKAGE)): sites_in(file.read_text("utf-8")) for file in PACKAGE.rglob("*.py")
    }
    sites["upstream/observer.py"] |= {row[2] for row in Observer(print).table}
    names = listed()
    assert {module: found - names[module] for module, found in sites.items() if found - names[module]} == {}


def test_every_listed_name_is_still_in_its_module():
    stale = []
    for module, names in listed().items():
        words = set(re.findall(r"\w+", (PACKAGE / module).read_text("utf-8")))
        stale += [f"{module}: {name}" for name in names - words]
    assert stale == []
