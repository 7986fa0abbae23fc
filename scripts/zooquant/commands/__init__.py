"""The `zooquant` command. Subcommands import their modules lazily, to keep startup fast."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

import zooquant
from zooquant.errors import ZooError, to_single_line


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _build_parser()
    options, extra_arguments = parser.parse_known_args(arguments)
    if extra_arguments and options.command != "run":
        parser.error(f"unrecognized arguments: {' '.join(extra_arguments)}")
    try:
        print(_run_command(options, extra_arguments))
    except (ZooError, OSError) as error:
        sys.exit(f"zooquant: {to_single_line(error)}")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("zooquant", description="What a zoo of models computes on integer NPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {zooquant.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    init = commands.add_parser("init", help="make a directory a zoo; a new one gets an example model")
    init.add_argument("directory", nargs="?", default=".")
    inspect = commands.add_parser("inspect", help="print a model's inputs, outputs, unsupported operators and config")
    inspect.add_argument("model")
    inspect.add_argument("--weights", help="Caffe and Paddle: the weights, if they are not named like the model")
    inspect.add_argument("--shape", action="append", default=[], metavar="INPUT=1,3,224,224")
    inspect.add_argument("--output", action="append", default=[], metavar="TENSOR")
    inspect.add_argument("--plugin", action="append", default=[], metavar="FILE")
    inspect.add_argument("--execute", action="store_true", help="allow an NNAPI spec, which is Python code, to run")
    commands.add_parser(
        "run", help="`run [MODEL...] [OPTION...]`: run this directory's zoo; options go to Snakemake", add_help=False
    )
    diff = commands.add_parser("diff", help="compare two runs in history/, by default the last two")
    diff.add_argument("before", nargs="?", help="a run's id, label, date or commit, or a Parquet file")
    diff.add_argument("after", nargs="?", help="likewise; by default the last run")
    diff.add_argument("--markdown", action="store_true", help="format it for a pull request")
    accept = commands.add_parser("accept", help="make the last run's results the baseline")
    accept.add_argument("models", nargs="*", metavar="MODEL")
    commands.add_parser("schema", help="print the JSON Schema of config.yaml")
    return parser


def _run_command(options: argparse.Namespace, extra_arguments: list[str]) -> str:
    match options.command:
        case "init":
            from zooquant.commands.init import init_zoo

            return init_zoo(options.directory)
        case "inspect":
            from zooquant.commands.inspect import inspect_model
            from zooquant.config.source import ModelSource

            shapes = {key: dims for key, _, dims in (shape.rpartition("=") for shape in options.shape)}
            settings = {"model": options.model, "weights": options.weights, "shapes": shapes}
            source = ModelSource.parse(settings | {"outputs": options.output, "plugins": options.plugin}, "inspect")
            if source.format == "nnapi" and not options.execute:
                raise ZooError(
                    f"{source.model}: reading an NNAPI spec runs its Python code; if you trust it, add --execute"
                )
            return inspect_model(source)
        case "accept":
            from zooquant.report.accept import accept_results

            return accept_results(options.models)
        case "diff":
            from zooquant.report.diff import diff_runs

            return diff_runs(options.before, options.after, options.markdown)
        case "schema":
            from zooquant.config.schema import build_json_schema

            return json.dumps(build_json_schema(), indent=1)
        case _:
            from zooquant.commands.run import build_snakemake_command

            os.execv(sys.executable, build_snakemake_command(extra_arguments))
