"""What only the torch back end has: its shortcut to the best tokens, and its need of float64."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

from decoding import DynamicDecodeLayer
from decoding.kernels.portable.draw import ranked, require_float64


@pytest.mark.parametrize("width", [40_000, 40_037])
@pytest.mark.parametrize("count", [1, 5, 50])
def test_ranking_by_tiles_equals_a_stable_sort(width, count):
    z = torch.randn(6, width + 3, generator=torch.Generator().manual_seed(0))[:, :width]
    z[1] = z[1].round()  # more ties at the cut than candidates
    z[2, -30:] += 9  # the best are in the last columns, which may fill no tile
    z[3, 640:704] += 9  # or all in one tile
    z[4] = z[4].bfloat16()
    z[5, 100:] = -math.inf
    values, ids = ranked(z, count)
    expected = z.sort(descending=True, stable=True)
    assert torch.equal(values, expected.values[:, :count])
    assert torch.equal(ids, expected.indices[:, :count])


class WithoutFloat64(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            raise TypeError("no such dtype here")
        return result


def test_a_device_without_float64_is_refused():
    require_float64.cache_clear()
    with WithoutFloat64(), pytest.raises(ValueError, match=r"needs float64.*logits\.cpu\(\)"):
        DynamicDecodeLayer(1, 10, device="cpu")
