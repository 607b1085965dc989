"""`python -m decoding --check`, for a CPU that offers kernels."""

from unittest import mock

import torch

from decoding import check
from decoding.kernels import backends


def check_on(runtime, sizes):
    """Whether the kernels of this runtime pass. The operators follow `preferring`, as on a GPU."""

    def runtime_named(device, name):
        return None if (name or backends._preferred) == "torch" else runtime

    with (
        mock.patch.object(check, "backends_of", lambda device: [runtime.name]),
        mock.patch.object(backends, "_runtime", runtime_named),
    ):
        return check.check(torch.device("cpu"), sizes)
