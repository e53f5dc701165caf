"""Applies pytest's warning filters in the subprocesses and Ray workers of the tests, which inherit PYTHONPATH.

PYTHONWARNINGS cannot do this, because it matches a module by its exact name and not by a pattern.
"""

import builtins
import gc
import sys
import tomllib
import warnings
from pathlib import Path

gc.set_threshold(100_000)  # by default, collections take a quarter of the time of importing torch or Ray

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
for warning_filter in project["tool"]["pytest"]["ini_options"]["filterwarnings"]:
    action, message, category, module = warning_filter.split(":")
    warnings.filterwarnings(action, message, getattr(builtins, category), module)

# Importing Ray overrides the filters for RayDeprecationWarning unless this list has an entry. This one is a default.
sys.warnoptions.append("default::DeprecationWarning:__main__")
