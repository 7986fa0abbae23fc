"""`zooquant run`: the Snakemake command line for the zoo in the current directory."""

import json
import sys
from collections.abc import Sequence
from itertools import takewhile

from zooquant.workflow.paths import SNAKEFILE


def build_snakemake_command(arguments: Sequence[str]) -> list[str]:
    """The arguments before the first option or path in results/ name models; the others go to Snakemake."""
    models = list(takewhile(lambda argument: not argument.startswith(("-", "results/")), arguments))
    options = list(arguments[len(models) :])
    if models:
        # Snakemake reads only the last `--config`, so the selection joins the user's.
        options = [part for text in options for part in text.split("=", int(text.startswith("--config=")))]
        if not {"--config", "-C"} & set(options):
            options.append("--config")
        index = max(index for index, option in enumerate(options) if option in ("--config", "-C"))
        options.insert(index + 1, f"only={json.dumps(models, ensure_ascii=False)}")
    return [sys.executable, "-m", "snakemake", "--cores", "all", "--snakefile", str(SNAKEFILE), *options]
