"""The locations of the workflow's own files, and the directory names of results."""

import hashlib
import re
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
WORKFLOW = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parents[1]
"""The directory of the Snakefile: inside the package if it was installed from a wheel, else the checkout."""
SNAKEFILE = WORKFLOW / "Snakefile"
MAX_NAME_BYTES = 120  # file systems allow 255, and vendor files add suffixes


def to_directory_name(name: str) -> str:
    """Escapes `name` as one path component. Only characters special to paths, shells or Snakemake change."""
    special_characters = (
        r"""[\x00-\x1f\x7f/\\%{}$`"']|^[. -]| $|\.(?=log$)"""  # a model must not shadow logs/report.log
    )
    escaped = re.sub(special_characters, lambda match: f"%{ord(match[0]):02X}", name)
    if len(encoded := escaped.encode()) <= MAX_NAME_BYTES:
        return escaped
    return f"{encoded[: MAX_NAME_BYTES - 18].decode(errors='ignore')}%~{hashlib.sha256(encoded).hexdigest()[:16]}"
