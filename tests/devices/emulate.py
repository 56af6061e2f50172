"""pytest with an emulated device: `python -m tests.devices.emulate cuda|mps [ARGUMENT]...`."""

import os
import sys
from pathlib import Path

from tests.devices import fake_device

if __name__ == "__main__":
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # For ninja.
    os.environ["KNOWMAT_TEST_DEVICE"] = sys.argv[1]
    fake_device.install(sys.argv[1])

    import pytest

    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[2:]]))
