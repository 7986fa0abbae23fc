"""Arm's Ethos-U NPUs: .tflite files that are verified in LiteRT, and compiled by Vela."""

from typing import ClassVar, Literal

from pydantic import PositiveInt

from zooquant.backends.tflite import EXPORT, VERIFY, TfliteOptions, TfliteTarget
from zooquant.config.fields import UserPath
from zooquant.errors import ZooError
from zooquant.settings import Settings
from zooquant.targets import BackendStep, Target

COMPILED_FILE, LOG_FILE = "model_vela.tflite", "vela.txt"
COMPILE = BackendStep("compile_vela", f"{__name__}.vela", (COMPILED_FILE, LOG_FILE))


Accelerator = Literal[
    "ethos-u55-32", "ethos-u55-64", "ethos-u55-128", "ethos-u55-256", "ethos-u65-256", "ethos-u65-512",
    "ethos-u85-128", "ethos-u85-256", "ethos-u85-512", "ethos-u85-1024", "ethos-u85-2048",
]  # fmt: skip


class EthosOptions(TfliteOptions):
    accelerator: Accelerator | None = None
    """The NPU and its MACs per cycle; by default `ethos-u55-128` or `ethos-u85-256`. `ethos-u55` also serves U65."""
    system_config: str | None = None
    """A `System_Config` section of `config_file`: the clock and the memories. By default Vela's choice for the NPU."""
    memory_mode: str | None = None
    """A `Memory_Mode` section of `config_file`, such as `Sram_Only`. By default Vela's choice for the NPU."""
    config_file: UserPath | None = None
    """A Vela configuration file that describes the board. By default Vela's own `Arm/vela.ini`."""
    optimize: Literal["performance", "size"] = "performance"
    """Whether Vela minimizes cycles or SRAM."""
    arena_cache_size: PositiveInt | None = None
    """The bytes of SRAM that Vela may use with `optimize: performance`."""


class EthosTarget(TfliteTarget):
    steps: ClassVar[tuple[BackendStep, ...]] = (EXPORT, VERIFY, COMPILE)
    resource_columns = ("file_bytes", "npu_cycles", "sram_bytes", "flash_bytes", "cpu_operators")
    builder_class = f"{__name__}.builder:EthosBuilder"
    options_class = EthosOptions

    accelerator: Accelerator
    """The default of the option `accelerator`. Its family decides how operators are lowered."""

    @property
    def is_u85(self) -> bool:
        return "u85" in self.accelerator

    def configure(self, options: Settings | None) -> Target:
        if isinstance(options, EthosOptions) and options.accelerator and ("u85" in options.accelerator) != self.is_u85:
            raise ZooError(f"ethos_u.accelerator: {options.accelerator} has other operators than target {self.name}")
        return super().configure(options)


TARGET = EthosTarget
