"""Which edits change a job's fingerprint."""

import os

import pytest

from support import ROOT
from zooquant.workflow import fingerprints, state

SCRIPTS = sorted(path.stem for path in (ROOT / "scripts").glob("*.py"))
LIBRARY = {
    "__init__": "import importlib\ndef __getattr__(name): return importlib.import_module(f'zooquant.{API[name]}')",
    "other": "",
    "package/__init__": "",
    "package/sibling": "",
    "backends/__init__": "",
    "backends/a/__init__": "from . import writer",
    "backends/a/writer": "",
    "backends/b": "",
}


@pytest.fixture
def find_modules(tmp_path, monkeypatch):
    """Returns the non-package modules that `zooquant.package.main` depends on, given its source."""

    def clear_caches():
        for function in vars(fingerprints).values():
            getattr(function, "cache_clear", lambda: None)()

    def find(source, *selected):
        for name, text in (LIBRARY | {"package/main": source}).items():
            (tmp_path / "zooquant" / name).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / f"zooquant/{name}.py").write_text(text)
        files = fingerprints.find_code_files("zooquant.package.main", *selected)
        return {file.stem for file in files} - {"__init__", "main"}

    monkeypatch.setattr(fingerprints, "ROOTS", (tmp_path,))
    clear_caches()
    yield find
    clear_caches()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import zooquant\nfrom zooquant import __version__", set()),
        ("from zooquant import load_model", {"other", "sibling", "writer", "b"}),
        ("from . import sibling", {"sibling"}),
        ("def f():\n try: pass\n except OSError: from ..other import x", {"other"}),
        ("if TYPE_CHECKING:\n import zooquant.other\nelse:\n from .sibling import x", {"sibling"}),
        ("'''\nimport zooquant.other\n'''", set()),
        ("importlib.import_module('zooquant.other')", {"other"}),
        ("import_module('.b', package='zooquant.backends')", {"b"}),
        ("import_module(f'{__package__}.{name}')", {"sibling"}),
        ("import_module(f'zooquant.backends.{name}')", {"writer", "b"}),
        ("[import_module(module.name) for module in pkgutil.iter_modules(path, prefix)]", {"sibling"}),
    ],
)
def test_imports_are_followed(find_modules, source, expected):
    assert find_modules(source) == expected


def test_a_selected_module_narrows_a_dynamic_import(find_modules):
    assert find_modules("import_module(f'zooquant.backends.{name}')", "zooquant.backends.a") == {"writer"}


def test_the_dashboard_is_a_dependency_of_the_report_only():
    dashboard = set((ROOT / "scripts/zooquant/report/dashboard").glob("*.[!_]*"))
    assert dashboard <= fingerprints.find_code_files("report")
    assert [script for script in SCRIPTS if dashboard & fingerprints.find_code_files(script)] == ["report"]


def test_digests_follow_content_and_are_cached(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(state, "TIMESTAMP_RESOLUTION_NS", -1)
    state.STATE_DIRECTORY.mkdir(parents=True)

    def replace_and_hash(content, mtime):
        (tmp_path / "new").write_text(content)
        os.utime("new", (mtime, mtime))
        os.replace("new", "file")
        return state.hash_file("file")

    first = replace_and_hash("a", 1)
    assert replace_and_hash("b", 1) != first
    assert replace_and_hash("a", 2) == first
    state._load_digests.cache_clear()
    monkeypatch.delattr(state.hashlib, "file_digest")
    assert state.hash_file("file") == first
