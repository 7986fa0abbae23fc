"""Fails if a Snakemake upgrade changes the undocumented API that zooquant.workflow.snakemake_internals uses."""

import subprocess
import sys

from support import ROOT
from zooquant.workflow import snakemake_internals

SNAKEFILE = """
import os
from zooquant.workflow import snakemake_internals as internals

def check(name, value):
    print(name, "works" if value else "is broken")

def force_existing(wildcards):
    check("has_metadata", not internals.has_metadata(workflow, "existing"))
    internals.force_outputs(workflow, ["existing"])
    return "existing"

check("is_module", not internals.is_module(workflow))
check("is_main_process", internals.is_main_process(workflow))
check("get_config_arguments", internals.get_config_arguments(workflow) == ([], {"key": 1}))
check("get_core_count", internals.get_core_count(workflow) == 3)
check("get_terminal_handlers", internals.get_terminal_handlers(workflow))

internals.fork_scripts(Path.cwd().resolve())

rule failing:
    input: force_existing
    output: "absent"
    shell: "false"

rule forced:
    output: "existing"
    script: "forced.py"

onerror:
    check("force_outputs", os.path.getsize("existing") and internals.has_metadata(workflow, "existing"))
    check("list_scheduled_outputs", internals.list_scheduled_outputs(workflow) == {"absent", "existing"})
    check("list_unfinished_outputs", internals.list_unfinished_outputs(workflow) == {"absent"})
    check("fork_scripts", Path("existing").read_text() == "True")
    was_locked = workflow.persistence.locked
    internals.remove_lock_files()
    check("remove_lock_files", was_locked and not workflow.persistence.locked)
"""


def test_snakemake_internals_behave_as_expected(tmp_path):
    (tmp_path / "Snakefile").write_text(f"import sys; sys.path.insert(0, {str(ROOT / 'scripts')!r})\n{SNAKEFILE}")
    (tmp_path / "existing").touch()
    (tmp_path / "forced.py").write_text("with open('existing', 'w') as file: file.write(str('onnx' in sys.modules))")
    command = [sys.executable, "-m", "snakemake", "--cores", "3", "--config", "key=1"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    members = vars(snakemake_internals).items()
    functions = [name for name, value in members if getattr(value, "__module__", "") == snakemake_internals.__name__]
    assert set(run.stdout.splitlines()) == {f"{name} works" for name in functions}, run.stderr
