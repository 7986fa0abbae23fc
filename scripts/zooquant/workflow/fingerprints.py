"""Digests of the library code that a job runs. Snakemake itself does not notice an edit to an imported module."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from zooquant.workflow.paths import WORKFLOW
from zooquant.workflow.state import hash_file, hash_strings

LIBRARY = "zooquant"
ROOTS = (Path(__file__).parents[2], WORKFLOW / "scripts")  # the same directory in a checkout, two in a wheel
NON_DATA_SUFFIXES = ("", ".py", ".pyc", ".yaml")  # targets reach jobs as params, so each reruns only its own rows


@cache
def hash_code(script: str, *modules: str) -> str:
    return hash_strings(map(_hash_source, sorted(find_code_files(script, *modules))))


def find_code_files(script: str, *modules: str) -> set[Path]:
    """The files of `script`, of `modules` and of their transitive imports from the library, with package data.

    A dynamic import such as `import_module(f"zooquant.frontends.{name}")` stands for every module that matches,
    unless some of `modules` match: then it stands for those alone.
    """
    visited, pending = set[str](), [script, *modules]
    while pending:
        name = pending.pop()
        if name and name not in visited:
            visited.add(name)
            if "*" not in name:
                pending += [name.rpartition(".")[0], *_list_imports(name)]
            elif "**" in name or not any(fnmatchcase(module, name) for module in modules):
                pending += _expand_pattern(name)
    return {file for name in visited for file in _list_module_files(name)}


@cache
def _hash_source(file: Path) -> str:
    return hash_file(str(file))


@cache
def _find_source(module: str) -> Path | None:
    stems = (root.joinpath(*module.split(".")) for root in ROOTS)
    candidates = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
    return next(filter(Path.is_file, candidates), None)


@cache
def _list_module_files(module: str) -> list[Path]:
    source = _find_source(module)
    if source is None:
        return []
    siblings = source.parent.glob("[!.]*") if source.stem == "__init__" else ()
    return [source, *(file for file in siblings if file.suffix not in NON_DATA_SUFFIXES)]


def _expand_pattern(pattern: str) -> list[str]:
    stem = pattern.replace(".", "/")
    files = [file.relative_to(ROOTS[0]) for suffix in (".py", "/__init__.py") for file in ROOTS[0].glob(stem + suffix)]
    return [".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files]


@cache
def _list_imports(module: str) -> list[str]:
    """Absolute names within the library, with `*` for a part that is computed at run time."""
    source = _find_source(module)
    if source is None:
        # An attribute of the lazy public API may come from any module.
        package, _, attribute = module.rpartition(".")
        return [f"{LIBRARY}.**.*"] if package == LIBRARY and not attribute.startswith("_") else []
    text = source.read_text(encoding="utf-8")
    package = module if source.stem == "__init__" else module.rpartition(".")[0]
    tree, names = _parse_imports(text, source), list[str]()
    for node in _walk_statements(tree.body):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{parent}.{alias.name}" for alias in node.names]
    if "import_module" in text and module != LIBRARY:  # the public API imports nothing until it is used
        names += _list_dynamic_imports(tree, module, package, uses_pkgutil="pkgutil" in text)
    return [name for name in names if name.partition(".")[0] == LIBRARY]


def _parse_imports(text: str, source: Path) -> ast.Module:
    """Stops after the last block that has the word `import`. Parsing whole files would add a second to every run."""
    last_import = max((match.end() for match in re.finditer(r"import(?:_module)?\b", text)), default=0)
    with suppress(SyntaxError, ValueError):  # the blank lines are within a statement, or absent
        return ast.parse(text[: text.index("\n\n\n", last_import)], source)
    return ast.parse(text, source)


def _walk_statements(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Skips expressions, which are most of a tree, and blocks that only a type checker reads."""
    for node in nodes:
        yield node
        match node:
            case ast.If(test=ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                yield from _walk_statements(node.orelse)
            case _:
                for block in ("body", "orelse", "handlers", "finalbody", "cases"):
                    yield from _walk_statements(getattr(node, block, ()))


def _list_dynamic_imports(tree: ast.AST, module: str, package: str, uses_pkgutil: bool) -> Iterator[str]:
    def format_pattern(node: ast.expr) -> str:
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.JoinedStr(parts):
                return "".join(map(format_pattern, parts))
            case ast.BinOp(left, ast.Add(), right):
                return format_pattern(left) + format_pattern(right)
            case ast.FormattedValue(value):
                return format_pattern(value)
            case ast.Name(variable):
                return {"__name__": module, "__package__": package}.get(variable, "*")
        return "*"

    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("import_module") | ast.Attribute(attr="import_module"), [name, *anchors], keywords):
                pattern = format_pattern(name)
                anchor = next(map(format_pattern, [*anchors, *(keyword.value for keyword in keywords)]), package)
                if pattern == "*" and uses_pkgutil:
                    yield f"{package}.**.*"
                else:
                    yield resolve_name(pattern, package if anchor == "*" else anchor)
