"""What `make check-hip` fetches. Without it, the tests that need it are skipped."""

import ctypes
import os
from pathlib import Path

import pytest

from decoding.kernels.jit.hiprtc import Hiprtc


def fetched(variable):
    if not os.environ.get(variable):
        pytest.skip("run by `make check-hip`")
    return Path(os.environ[variable]).absolute()


@pytest.fixture(scope="session")
def hiprtc_path():
    return fetched("DECODING_TEST_HIPRTC").resolve(strict=True)


@pytest.fixture(scope="session")
def hiprtc(hiprtc_path):
    return Hiprtc(ctypes.CDLL(hiprtc_path), release=hiprtc_path.name)


@pytest.fixture(scope="session")
def hip_headers():
    return fetched("DECODING_TEST_HIP_HEADERS")
