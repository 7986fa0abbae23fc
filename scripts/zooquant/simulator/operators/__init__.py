"""Integer operators: one module per family, and one per runtime whose formulas differ from those."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
