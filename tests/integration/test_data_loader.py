"""The imports of a data loader process."""

import sys

from support import run_command


def test_the_data_loader_does_not_import_torch():
    result = run_command(
        sys.executable, "-c", "import sys, raypipe.distributed.data_loader; assert 'torch' not in sys.modules"
    )
    assert result.returncode == 0, result.stderr
