"""HiSilicon's DPICO: an approximation of its arithmetic, and the input files of its converter."""

from typing import Literal

from zooquant.settings import Settings
from zooquant.targets import BackendStep, Target, load_target

DIRECTORIES = ("cfg/", "cfg_atc/", "calib_data/", "input_nchw/")


class DpicoOptions(Settings):
    compile_mode: Literal[0, 1] = 1
    """1 for 16-bit activations, 0 for 8-bit."""
    path_prefix: str | None = None
    """The directory that holds `models/` and `calib_data/` on the machine that runs the vendor's tool."""


class DpicoTarget(Target):
    steps = (BackendStep("write_cfg", f"{__name__}.export", DIRECTORIES, reads_model=False),)
    options_class = DpicoOptions

    def configure(self, options: Settings | None) -> Target:
        selects_int8 = self.name == "dpico" and isinstance(options, DpicoOptions) and options.compile_mode == 0
        return load_target("dpico-int8") if selects_int8 else self


TARGET = DpicoTarget
