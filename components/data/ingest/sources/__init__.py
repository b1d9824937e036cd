"""The readers of published datasets. Each module defines `SOURCE`, and its name is the format's name."""

import pkgutil
from importlib import import_module

from ..file_index import DatasetReader

SOURCES: dict[str, DatasetReader] = {
    module.name.replace("_", "-"): import_module(f"{__name__}.{module.name}").SOURCE
    for module in pkgutil.iter_modules(__path__)
}
