"""The shape of the source: small folders, and imports that run one way."""

import ast
import functools
import graphlib
import itertools
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import foredraft

PACKAGE = Path(foredraft.__path__[0]).resolve()
LAYERS = ["version.py", "errors.py", "engines", "runtime", "exporter", "console"]  # each may import those before it
MOST_MODULES = 14


def modules(root):
    """Paths from the root, as tuples."""
    paths = [*root.glob("*.py"), *(path for layer in LAYERS for path in (root / layer).rglob("*.py"))]
    return {path.relative_to(root).parts for path in paths}


@functools.cache
def imports(root):
    """The modules that each one imports, anywhere in its text."""
    known = modules(root)

    def find(parts):
        candidates = [(*parts, "__init__.py"), (*parts[:-1], f"{parts[-1]}.py")] if parts else []
        return next((candidate for candidate in candidates if candidate in known), None)

    found = {module: set() for module in known}
    for module in known:
        for node in ast.walk(ast.parse(root.joinpath(*module).read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
                found[module] |= {find((*base, alias.name)) or find(base) for alias in node.names}
            elif isinstance(node, ast.Import | ast.ImportFrom):
                assert "foredraft" not in ast.unparse(node), f"{module} must import the package relatively"
    return found


def find_cycle(root):
    """Among the files and folders of any one folder. A folder imports what any of its modules does."""
    edges = defaultdict(set)
    for module, imported in imports(root).items():
        for other in imported:
            depth = next(n for n in itertools.count(1) if module[:n] != other[:n])
            edges["/".join(module[:depth])].add("/".join(other[:depth]))
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_there_is_no_import_cycle():
    assert find_cycle(PACKAGE) is None


@pytest.mark.parametrize(
    ("files", "cycle"),
    [
        ({"a.py": "from . import b", "b.py": "def f():\n from .a import x"}, {"a.py", "b.py"}),
        ({"x/a.py": "from ..y.b import z", "y/b.py": "", "y/c.py": "from ..x import a"}, {"x", "y"}),
        ({"x/__init__.py": "from .a import y", "x/a.py": "from . import z"}, {"x/__init__.py", "x/a.py"}),
    ],
)
def test_a_cycle_would_be_found(tmp_path, files, cycle):
    for name, text in files.items():
        path = tmp_path / "runtime" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert set(find_cycle(tmp_path)) == {f"runtime/{name}" for name in cycle}


@pytest.mark.parametrize("layer", LAYERS[2:])
def test_a_layer_imports_only_those_below_it(layer):
    reached = {other[0] for module, imported in imports(PACKAGE).items() if module[0] == layer for other in imported}
    assert reached | {"version.py"} == set(LAYERS[: LAYERS.index(layer) + 1])


def test_folders_are_small():
    counts = Counter("/".join(module[:-1]) for module in modules(PACKAGE))
    del counts["exporter/families"]
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}
