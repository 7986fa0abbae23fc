"""Installs tpu-mlir in a separate environment, and runs its tools."""

import os
import subprocess
from pathlib import Path

CHIP = "cv183x"
ORACLE = Path(__file__).with_name("oracle.py")
# tpu-mlir pins a yanked OpenCV release, which pip installs only when it is requested explicitly.
PACKAGES = ["tpu-mlir[onnx,caffe]==1.31", "opencv-python-headless==4.8.0.74", "psutil"]


class Toolchain:
    def __init__(self, directory: Path) -> None:
        self.base, self.venv = directory.resolve() / "base", directory.resolve() / "tpu"
        self.package = self.venv / "lib/python3.10/site-packages/tpu_mlir"
        if not (self.package / "lib/third_party/libstdc++.so.6").is_symlink():
            self._install()

    def _install(self) -> None:
        """tpu-mlir requires Python 3.10 and PyTorch; the environment takes 3.2 GB."""
        conda = ["python=3.10", "pytorch=2.10=cpu*", "numpy<2"]
        subprocess.run(["micromamba", "create", "-y", "-p", self.base, "-c", "conda-forge", *conda], check=True)
        subprocess.run([self.base / "bin/python", "-m", "venv", "--system-site-packages", self.venv], check=True)
        subprocess.run([self.venv / "bin/python", "-m", "pip", "install", *PACKAGES], check=True)
        bundled = self.package / "lib/third_party"  # the wheel bundles another distribution's C libraries
        for library in ("libc.so.6", "libm.so.6", "libpthread.so.0", "libgcc_s.so.1", "libstdc++.so.6"):
            (bundled / library).unlink(missing_ok=True)
        for library in ("libgcc_s.so.1", "libstdc++.so.6"):
            (bundled / library).symlink_to(self.base / "lib" / library)

    def run_tool(self, directory: Path, simulator: str, *arguments: object, **variables: str) -> None:
        path = f"{self.venv / 'bin'}{os.pathsep}{os.environ['PATH']}"
        environment = {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1", "PYTHONPATH": "", **variables}
        with open(directory / "vendor.log", "a") as log:
            command = [simulator, *map(str, arguments)]
            if subprocess.run(command, cwd=directory, env=environment, stdout=log, stderr=log).returncode:
                raise SystemExit(f"{simulator} failed: see {log.name}")

    def run_oracle(self, directory: Path, *arguments: object) -> None:
        libraries = os.pathsep.join(str(self.package / part) for part in ("lib", "lib/third_party"))
        self.run_tool(
            directory, "python", ORACLE, *arguments, PYTHONPATH=f"{self.package}/python", LD_LIBRARY_PATH=libraries
        )

    def deploy(self, directory: Path, module: str, mode: str, *options: object) -> str:
        """Builds model.cvimodel, and returns the name of the lowered module, which `--debug` keeps usable."""
        for old in directory.glob("*_tpu.mlir"):
            old.unlink()
        arguments = ["--mlir", module, "--quantize", mode, "--processor", CHIP, "--model", "model.cvimodel", "--debug"]
        self.run_tool(directory, "model_deploy", *arguments, *options)
        return next(directory.glob("*_tpu.mlir")).name
