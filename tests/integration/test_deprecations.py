"""A deprecated call from a raypipe module raises, in pytest and in the processes that it starts."""

import sys

import pytest
from support import run_command


@pytest.mark.parametrize(
    ("statement", "category"),
    [
        ("import ray.data; ray.data.DataContext().scheduling_strategy = 'DEFAULT'", DeprecationWarning),
        ("import torch; torch.cpu.amp.autocast()", FutureWarning),
        ("import torch; torch.range(0, 1)", UserWarning),
    ],
)
def test_a_deprecated_call_raises(statement, category):
    with pytest.raises(category, match="deprecated"):
        exec(statement, {"__name__": "raypipe.example"})


@pytest.mark.parametrize(("module", "returncode"), [("raypipe.example", 1), ("another_library", 0)])
def test_a_subprocess_fails_only_on_the_deprecated_calls_of_raypipe(module, returncode):
    statement = "warnings.warn('old argument', ray.util.annotations.RayDeprecationWarning)"
    result = run_command(sys.executable, "-c", f"import ray, warnings; __name__ = {module!r}; {statement}")
    assert ("RayDeprecationWarning: old argument" in result.stderr, result.returncode) == (bool(returncode), returncode)
