"""The import order of the packages. Imports under `if TYPE_CHECKING:` never run, so they are exempt."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from support import ROOT

SOURCE = ROOT / "scripts"
PACKAGE_ORDER = [
    "errors", "sizes", "settings", "progress", "threads", "targets", "config", "workflow", "data", "metrics", "ir", "passes",
    "plugins", "frontends", "simulator", "calibration", "lowering", "quantization", "backends", "evaluation", "report",
    "api", "commands", "__main__",
]  # fmt: skip
MODULE_PATHS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.glob("zooquant/**/*.py")
}


def iter_imported_modules(node, package):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parent = resolve_name("." * node.level + (node.module or ""), package)
        names = (f"{parent}.{alias.name}" for alias in node.names)
        yield from (name if name in MODULE_PATHS else parent for name in names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from iter_imported_modules(child, package)


def list_imports(path):
    names = iter_imported_modules(ast.parse(path.read_bytes()), ".".join(path.parent.relative_to(SOURCE).parts))
    return {name for name in names if name.startswith("zooquant.")}


def get_package_index(module):
    return PACKAGE_ORDER.index(module.split(".")[1])


IMPORTS = {module: list_imports(path) for module, path in MODULE_PATHS.items() if module != "zooquant"}
EDGES = [(module, imported) for module, imports in IMPORTS.items() for imported in imports]


def test_each_package_imports_only_earlier_packages():
    assert ("zooquant.quantization.pipeline", "zooquant.lowering") in EDGES
    assert not [edge for edge in EDGES if get_package_index(edge[0]) < get_package_index(edge[1])]


def test_modules_have_no_import_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(IMPORTS)


def test_only_back_ends_and_the_api_import_a_back_end():
    importers = {module.split(".")[1] for module, imported in EDGES if imported.startswith("zooquant.backends.")}
    assert importers == {"backends", "api"}
