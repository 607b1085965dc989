"""What the layers and the two back ends say to each other."""

from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from decoding.result import DecodeResult

REWIND_WINDOW = 1024
"""How many earlier values of `cum_log_probs` a slot remembers."""

ATTEMPTS, REJECT_FROM = 8, 0.5
"""Top-p by itself first tries this many draws by rejection, if p is at least this."""

SHIFT_FROM = 1024.0
"""A temperature applied in place first subtracts the row's maximum if |max / T| is above this."""

ROUNDING = 1 - 2.0**-20
"""Scales a threshold on probabilities, so that one equal to it but for rounding reaches it."""

TINY = 1e-37
"""Stands for any smaller positive temperature or p: a float32 whose reciprocal is finite."""


class Stage(IntEnum):
    """When a layer acts. Layers of one stage act in the order in which they are listed."""

    PENALTY = 0
    EDIT = 1
    MASK = 2
    TEMPERATURE = 3
    EARLY_FILTER = 4
    DRAW = 5
    LATE_FILTER = 6
    FINISH = 7


class LogprobsMode(IntEnum):
    RAW = 0
    PROCESSED = 1
    SAMPLED = 2


class Change(IntEnum):
    """What happens to a sequence between steps."""

    ADMIT = 0
    APPEND = 1
    RESUME = 2
    REWIND = 3


class Route(IntEnum):
    """The rows that a draw serves."""

    EVERY_ROW = 0
    TOP_K_ROWS = 1
    OTHER_ROWS = 2


@dataclass(frozen=True)
class TokenChange:
    """Tokens that some slots have gained or lost. The slots' history already shows the change."""

    slots: Tensor
    """int64 `[n]`."""
    tokens: Tensor
    """int64 `[n, m]`, in the order of the sequence; -1 fills a row that has fewer than m."""
    start: Tensor
    """int64 `[n]`: where each row's first token stands in its sequence, prompt included."""
    taken_back: bool = False
    prompt: bool = False
    """Whether these are the prompts of new requests."""


class TokenRows(NamedTuple):
    """Lists of tokens, end to end: row i is `flat[bounds[i]:bounds[i + 1]]`."""

    flat: Tensor  # int64
    bounds: list[int]

    def lengths(self) -> list[int]:
        return [end - start for start, end in zip(self.bounds, self.bounds[1:], strict=False)]


class PackedRequest(NamedTuple):
    """A request as it is stored: the bytes of its state, and parts of its tables by offset."""

    state: bytearray
    tables: "list[tuple[int, array[int] | array[float]]]"


class DrawOptions(NamedTuple):
    """What a draw does, apart from its batch."""

    layers: int  # a bit for each layer that takes part
    route: Route = Route.EVERY_ROW
    keep_foreign: bool = False  # leave the result of other routes' rows as it is
    from_probs: bool = False


@dataclass
class Plan:
    """How to sample some rows on the torch back end: the counterpart of the kernels' `Plan`."""

    seeds: list[int]
    positions: list[int]
    top_k: Tensor = field(init=False)  # 0 is off
    top_p: Tensor = field(init=False)  # 1 is off
    clipped: Tensor = field(init=False)
    late: Tensor = field(init=False)  # a filter follows top-p
    needs_final: Tensor = field(init=False)  # the distribution of the draw is reported

    def turn_off(self, device: torch.device) -> "Plan":
        """Set every row to draw from its logits as they are."""
        rows = len(self.seeds)
        self.top_k = torch.zeros(rows, dtype=torch.int32, device=device)
        self.top_p = torch.ones(rows, dtype=torch.float32, device=device)
        self.clipped = self.late = self.needs_final = self.top_k.bool()
        return self


class Part(Protocol):
    """A layer, as a back end sees it. `BaseSamplingLayer` documents these."""

    _name: str
    _bit: int

    @property
    def stage(self) -> Stage: ...
    def edit(self, logits: Tensor, slots: Tensor) -> None: ...
    def _configure(self, plan: Plan, slots: Tensor) -> None: ...
    def _finish(self, slots: Tensor, lengths: Tensor) -> Tensor | None: ...
    def _device_code(self) -> str | None: ...


class Backend(Protocol):
    """Runs layers on slots. Its inputs have been checked as far as the host can see them.

    `slots` is an int32 or int64 tensor on the device, and may hold -1 or invalid slots.
    """

    name: str
    workspace_size: int

    def capturing(self) -> bool:
        """Whether calls are being recorded in a graph."""

    def warmup(self, dtype: torch.dtype, draws: bool, edits: bool) -> None:
        """Load all that is needed for logits of this dtype."""

    def slot_tensor(self, slots: list[int]) -> Tensor:
        """The slots on the device. The next call may overwrite them."""

    def upload(self, tensor: Tensor) -> Tensor:
        """The tensor on the device, without synchronising."""

    def admit(
        self, slots: list[int], requests: list[PackedRequest], prompts: TokenRows
    ) -> None: ...

    def append(self, slots: Tensor, tokens: TokenRows | Tensor, resumes: bool = False) -> None:
        """Add tokens; a tensor is int64 `[n, m]`, and a negative id ends its row."""

    def rewind(self, slots: Tensor, counts: Tensor) -> None: ...

    def release(self, slots: Tensor) -> None: ...

    def edit(self, layers: int, logits: Tensor, slots: Tensor, bitmask: Tensor | None) -> None:
        """Apply the editing and filtering layers with these bits, in place."""

    def draw(
        self,
        draw: DrawOptions,
        logits: Tensor,
        slots: Tensor,
        result: DecodeResult,
        bitmask: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> None:
        """Draw, fill `result` and advance the slots.

        `reference`, laid out like `logits`, holds the rows behind raw and processed log-probs when
        earlier layers have edited `logits`; those are then scratch, and may be overwritten.
        """
