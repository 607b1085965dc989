"""What the stateless operators and their two back ends say to each other."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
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


POLICY_WORDS = 14


class Policies(NamedTuple):
    """The distributions that some tokens are scored under."""

    logits: Tensor  # [groups, rows, V], with adjacent columns
    kept_ids: Tensor | None  # int32 or int64 [N, K], with adjacent columns
    saved: Tensor  # float32 [N, POLICY_WORDS]: what a back end keeps for its gradient


def is_single(seed: Tensor | float) -> bool:
    """Whether one seed serves the whole batch, so that each row takes a stream of it."""
    return not isinstance(seed, Tensor) or seed.shape[0] == 1


def fresh_seed(device: torch.device) -> Tensor:
    """A seed from torch's generator on the device, so that a graph's replay takes a new one too."""
    return torch.randint(1 << 62, (1,), device=device)


class Repeat(Protocol):
    """Makes a call of `Operators` again, on tensors that are laid out as that call's were."""

    def __call__(
        self,
        logits: Tensor,
        cells: Sequence[tuple[int, int]],
        out: Sequence[Tensor],
        unseeded: bool = False,
    ) -> None:
        """`cells` are columns with their tensors' addresses, or with other integers.

        `out` lacks what is None. With `unseeded`, the seed is what `fresh_seed` would give.
        """


class Operators(Protocol):
    """A back end's operators. Each gets at least one row, and fills in `out`."""

    def sample(
        self,
        logits: Tensor,
        columns: Columns,
        options: Options,
        out: Outputs,
        history: History | None,
    ) -> Repeat | None: ...

    def score(
        self, logits: Tensor, columns: Columns, out: tuple[Tensor, ...], saved: Tensor | None
    ) -> Repeat | None:
        """`out` is the log-probs, the ranks, and the best tokens' ids and log-probs."""

    def score_for_training(
        self,
        policies: Policies,
        columns: Columns,
        options: Options,
        log_probs: Tensor,
        entropy: Tensor,
    ) -> None:
        """Fill in the two results, and `policies.saved`."""

    def write_gradient(
        self,
        policies: Policies,
        of_log_probs: Tensor | None,
        of_entropy: Tensor | None,
        out: Tensor,
    ) -> None:
        """`out` is contiguous, or it is `policies.logits`."""

    def penalize_once(
        self, ids: Tensor, logits: Tensor, penalty: Tensor | float, out: Tensor
    ) -> None: ...
