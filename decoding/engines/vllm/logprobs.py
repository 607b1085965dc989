"""Our log-probs in vLLM's layout: the token in column 0, and the best or given ids after it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.outputs import LogprobsTensors

from decoding import DecodeResult, VerifyResult


class Report(LogprobsTensors):  # type: ignore[misc]
    """Has -1 where a row has no more tokens. The host mends that, which costs no launch."""

    def to_cpu_nonblocking(self) -> "Report":
        return Report(*super().to_cpu_nonblocking())

    def tolists(self, cu_num_generated_tokens: list[int] | None = None) -> Any:
        lists = super().tolists(cu_num_generated_tokens)
        _fill_unused(lists.logprob_token_ids)
        return lists


def from_result(step: DecodeResult | VerifyResult, columns: int) -> Report:
    """One row for each position of the result."""
    assert step.ranks is not None
    ids = torch.cat([step.token_ids.unsqueeze(-1), step.top_ids[..., :columns]], -1)
    values = torch.cat([step.log_probs.unsqueeze(-1), step.top_log_probs[..., :columns]], -1)
    if ids.dim() == 2:
        return Report(ids, values, step.ranks)
    return Report(ids.flatten(0, 1), values.flatten(0, 1), step.ranks.flatten())


def _fill_unused(ids: NDArray[np.int64]) -> None:
    """Replace each -1 by an id that its row lacks, as vLLM makes a dict of the row.

    If the request reads that far, then all ids that the row lacks have probability 0.
    """
    unused = ids < 0
    if not unused.any():
        return
    rows, width = ids.shape
    taken = np.zeros((rows, width + 1), dtype=bool)
    np.put_along_axis(taken, np.where(unused, width, np.minimum(ids, width)), True, axis=1)
    free_first = np.argsort(taken[:, :width], axis=1, kind="stable")
    ids[unused] = np.take_along_axis(free_first, unused.cumsum(axis=1) - 1, axis=1)[unused]
