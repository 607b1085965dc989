"""What the stateless operators and their two back ends say to each other."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple, Protocol

from torch import Tensor

from decoding.kernels.protocol import LogprobsMode


class Column(IntEnum):
    """The parameters that may differ from row to row. Those from `TEMPERATURE` on are floats."""

    SEED = 0
    POSITION = 1
    TOP_K = 2
    BANNED_ID = 3
    TOKEN = 4
    JOINT = 5
    TEMPERATURE = 6
    TOP_P = 7
    MIN_P = 8
    THRESHOLD = 9
    PENALTY = 10


Columns = Mapping[Column, Tensor | float]
"""Numbers, or 1-D tensors with one cell for each row or one for all. `DEFAULTS` has the rest."""

DEFAULTS: dict[Column, float] = dict.fromkeys(Column, 0) | {
    Column.BANNED_ID: -1,
    Column.TEMPERATURE: 1.0,
    Column.TOP_P: 1.0,
    Column.PENALTY: 1.0,
}


class Options(NamedTuple):
    """What all the rows of a draw have in common."""

    from_probs: bool = False
    clipped: bool = False
    min_p_last: bool = False
    zero_p_is_greedy: bool = False  # even beside a top-k
    logprobs: int = -1  # -1 is off
    logprobs_mode: int = int(LogprobsMode.RAW)


class Outputs(NamedTuple):
    """Contiguous tensors to fill, or None for what is not wanted."""

    token_ids: Tensor
    valid: Tensor
    log_probs: Tensor | None
    top_ids: Tensor | None
    top_log_probs: Tensor | None
    probs: Tensor | None


class History(NamedTuple):
    """Each row's tokens so far: the first `lengths` of `ids`."""

    ids: Tensor
    lengths: Tensor | int


def is_single(seed: Tensor | float) -> bool:
    """Whether one seed serves the whole batch, so that each row takes a stream of it."""
    return not isinstance(seed, Tensor) or seed.shape[0] == 1


class Operators(Protocol):
    """A back end's operators. Each gets at least one row, and fills in `out`."""

    def sample(
        self,
        logits: Tensor,
        columns: Columns,
        options: Options,
        out: Outputs,
        history: History | None,
    ) -> None: ...

    def score(self, logits: Tensor, columns: Columns, out: tuple[Tensor, ...]) -> None:
        """`out` is the log-probs, the ranks, and the best tokens' ids and log-probs."""

    def penalize_once(
        self, ids: Tensor, logits: Tensor, penalty: Tensor | float, out: Tensor
    ) -> None: ...
