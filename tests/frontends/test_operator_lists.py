import subprocess
import sys

from support import ROOT

CHECK = "import operators; raise SystemExit(operators.render_page() != operators.PAGE.read_text(encoding='utf-8'))"


def test_documented_operators_match_the_registries():
    """Runs in a subprocess, since other tests register operators."""
    paths = f"import sys; sys.path[:0] = {[str(ROOT / 'docs'), str(ROOT / 'scripts')]!r}"
    process = subprocess.run([sys.executable, "-B", "-c", f"{paths}; {CHECK}"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr or "docs/formats.md is out of date: run python docs/operators.py"
