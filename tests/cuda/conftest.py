import os
import sys

import pytest

from tests.support.device import CAN_SIMULATE, HAS_GPU, cp


@pytest.fixture(scope="module")
def device():
    """A GPU, or else the simulator in CuPy's place."""
    if not (HAS_GPU or CAN_SIMULATE):
        pytest.skip("there is no GPU, and the simulator needs g++ on x86-64 Linux")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cp)
        yield


@pytest.fixture(scope="module")
def quick_device(request):
    """For tests that compile too many kernels to simulate them on every run."""
    if not (HAS_GPU or os.environ.get("HMLP_SIMULATE") == "all"):
        pytest.skip("there is no GPU; HMLP_SIMULATE=all runs these on the simulator")
    request.getfixturevalue("device")
