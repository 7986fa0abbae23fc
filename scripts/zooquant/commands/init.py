"""`zooquant init`: sets up a directory as a zoo, without overwriting a file that a user may have edited."""

import json
import shlex
import shutil
from pathlib import Path

from zooquant.config.schema import build_json_schema
from zooquant.errors import ZooError
from zooquant.workflow.paths import WORKFLOW

STARTER = Path(__file__).parent / "starter"
DEMO = WORKFLOW / "examples/demo"
WORKFLOW_FILES = {
    "Snakefile": STARTER / "Snakefile",
    ".gitignore": STARTER / "gitignore",
    "profiles": WORKFLOW / "profiles",
}
EXAMPLE_FILES = {
    "example/classifier.onnx": DEMO / "models/classifier.onnx",
    "example/calibration": DEMO / "data/calibration",
    "example/evaluation": DEMO / "data/evaluation",
    "example/classes.txt": DEMO / "data/classes.txt",
    "config.yaml": STARTER / "config.yaml",  # last, so that an interrupted `init` can be repeated
}


def init_zoo(directory: str) -> str:
    zoo = Path(directory)
    if (zoo / "Snakefile").exists() and "zooquant" not in (zoo / "Snakefile").read_text(errors="replace"):
        raise ZooError(f"{zoo / 'Snakefile'} belongs to another workflow; choose another directory")
    is_new = not (zoo / "config.yaml").exists()
    for name, original in (WORKFLOW_FILES | (EXAMPLE_FILES if is_new else {})).items():
        for file in original.rglob("*") if original.is_dir() else [original]:
            copy = zoo / name / file.relative_to(original)
            if file.is_file() and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    (zoo / "config.schema.json").write_text(json.dumps(build_json_schema(), indent=1), encoding="utf-8")
    cd_command = "" if zoo.samefile(".") else f"cd {shlex.quote(str(zoo))} && "
    return (
        f"{zoo.resolve()} is a zoo{', with one example model' if is_new else '; its config.yaml is unchanged'}. Next:\n"
        f"  {cd_command}snakemake --cores 8\n"
        "  zooquant inspect MODEL    # prints an entry for config.yaml"
    )
