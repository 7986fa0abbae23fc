"""The step that compiles model.tflite with Vela, and reads its estimates and its CPU fallbacks."""

import csv
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from zooquant.backends.ethos_u import COMPILED_FILE, LOG_FILE, EthosOptions, EthosTarget
from zooquant.backends.request import StepRequest
from zooquant.backends.tflite import MODEL_FILE
from zooquant.backends.tflite.flatbuffer import get_operator_name, list_operator_names
from zooquant.errors import ZooError, import_dependency, to_single_line

NPU_OPERATOR = "ethos-u"
LEGACY_COMPILER = "--debug-force-legacy-core"
DEFAULT_SYSTEMS = {
    "ethos-u55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "ethos-u65": ("Ethos_U65_Client_Server", "Dedicated_Sram_384KB"),
    "ethos-u85": ("Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB"),
}
"""Vela's own defaults, which it no longer applies once one of the two is given."""
KIB = 1024


def run_step(request: StepRequest) -> dict[str, Any]:
    options = request.get_options(EthosOptions)
    assert isinstance(request.target, EthosTarget)
    request.dependencies.extend(filter(None, [options.config_file]))
    return compile_file(request.directory, request.target, options)


def compile_file(directory: Path, target: EthosTarget, options: EthosOptions) -> dict[str, Any]:
    """Compiles the model.tflite in `directory`, and returns report columns."""
    import_dependency("ethosu.vela", "ethos-u-vela")
    with tempfile.TemporaryDirectory() as scratch:
        # Vela derives file names from its arguments, and takes a relative `--config` as one of its own files.
        shutil.copyfile(directory / MODEL_FILE, Path(scratch, MODEL_FILE))
        arguments, notes = _list_arguments(target, options), list[str]()
        log, error = _run_vela(arguments, scratch)
        if error and not target.is_u85:  # for U55, the default compiler fails on any Boolean tensor
            notes.append(f"compiled with {LEGACY_COMPILER}, since Vela's default compiler fails: {error}")
            log, legacy_error = _run_vela([*arguments, LEGACY_COMPILER], scratch)
            error = legacy_error and error
        if error:
            raise ZooError(f"Vela cannot compile {MODEL_FILE}: {error}")
        summary_text = next(Path(scratch).glob("model_summary_*.csv")).read_text(encoding="utf-8")
        content = Path(scratch, COMPILED_FILE).read_bytes()
    (directory / LOG_FILE).write_text(log, encoding="utf-8")
    (directory / COMPILED_FILE).write_bytes(content)
    summary, fallbacks = next(csv.DictReader(summary_text.splitlines())), list(_list_fallbacks(content, log))
    sram, dram, *flash = (
        round(float(summary[f"{memory}_memory_used"]) * KIB)
        for memory in ("sram", "dram", "on_chip_flash", "off_chip_flash")
    )
    builtins, customs = list_operator_names(content)
    return {
        "npu_cycles": round(float(summary["cycles_total"])),
        "sram_bytes": sram,
        "flash_bytes": sum(flash) or len(content),  # without flash, the whole file is loaded into DRAM
        "cpu_operators": len(fallbacks),
        "cpu_fallbacks": fallbacks,
        "runtime_operators": [*builtins, *customs],
        "notes": [_describe_estimate(summary, dram, len(fallbacks)), *notes],
    }


def _run_vela(arguments: list[str], directory: str) -> tuple[str, str | None]:
    """Its log, and its error if it failed."""
    command = [sys.executable, "-P", "-m", "ethosu.vela", MODEL_FILE, *arguments]
    process = subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    log = process.stdout.decode(errors="replace")
    cause = to_single_line(log.rpartition("Traceback")[2].partition("Error: ")[2])
    return log, (cause or f"exit status {process.returncode}") if process.returncode else None


def _list_arguments(target: EthosTarget, options: EthosOptions) -> list[str]:
    if options.config_file and not Path(options.config_file).is_file():
        raise ZooError(f"ethos_u.config_file: {options.config_file}: no such file")
    accelerator = options.accelerator or target.accelerator
    system_config, memory_mode = DEFAULT_SYSTEMS[accelerator.rpartition("-")[0]]
    values = {
        "output-dir": ".",
        "accelerator-config": accelerator,
        "config": Path(options.config_file).resolve() if options.config_file else "Arm/vela.ini",
        "system-config": options.system_config or system_config,
        "memory-mode": options.memory_mode or memory_mode,
        "optimise": options.optimize.title(),
        "arena-cache-size": options.arena_cache_size,
    }
    return [f"--{key}={value}" for key, value in values.items() if value]


def _list_fallbacks(content: bytes, log: str) -> Iterator[dict[str, str]]:
    """The operators that remain in the compiled file. Vela's log gives the reason for each output tensor."""
    model = schema.Model.GetRootAs(content)
    reasons = dict(re.findall(r"ofm: '(.*?)'\nReason: ([^\n]*)", log, re.DOTALL))
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            name, _ = get_operator_name(model.OperatorCodes(operator.OpcodeIndex()))
            outputs = map(operator.Outputs, range(operator.OutputsLength()))
            tensors = [(graph.Tensors(index).Name() or b"").decode(errors="replace") for index in outputs]
            reason = next(filter(None, map(reasons.get, tensors)), "Unsupported opType")
            if name != NPU_OPERATOR:
                yield {"operator": name, "tensor": next(iter(tensors), ""), "reason": to_single_line(reason)}


def _describe_estimate(summary: dict[str, str], dram_bytes: int, fallback_count: int) -> str:
    system = ", ".join(summary[key] for key in ("accelerator_configuration", "system_config", "memory_mode"))
    dram = f", with {dram_bytes} bytes of DRAM" if dram_bytes else ""
    omission = f", and omits {fallback_count} CPU operators" if fallback_count else ""
    return f"npu_cycles is Vela's estimate for {system}{dram}{omission}"
