import subprocess
import sys

PROGRAM = """
import sys
from zooquant.workflow import startup
startup.begin_imports()
import onnx_ir
startup.end_imports()
print("sympy" in sys.modules, onnx_ir.SymbolicDim("n") + 1)
from sympy.abc import x
print(x)
"""


def test_sympy_is_loaded_only_when_used():
    printed = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["False n + 1", "x"], "onnx_ir changed how it imports sympy: update DEFERRED_MODULES"
