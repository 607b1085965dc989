"""What the layers and the two back ends say to each other."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from decoding.kernels.rows import Rows
from decoding.result import DecodeResult

TILE = 256
"""How many consecutive tokens share a summary in the kernels."""

MAX_CANDIDATES = 512
"""The most tokens that the kernels can sort."""

REWIND_WINDOW = 1024
"""How many earlier values of `cum_log_probs` a slot remembers."""

ATTEMPTS, REJECT_FROM = 8, 0.5
"""Top-p by itself first tries this many draws by rejection, if p is at least this."""

RESIDUAL_ATTEMPTS = 128
"""How many tokens a verification tries, the draft included, before it sums the residual."""

LEAST_WEIGHT = 1e-30
"""In block verification, drafts whose weight has fallen below this are rejected."""

MAX_ASSUMED = 63
"""The most drafts of a chain that the kernels' layers can take as accepted before they are."""

SHIFT_FROM = 1024.0
"""A temperature applied in place first subtracts the row's maximum if |max / T| is above this."""

ROUNDING = 1 - 2.0**-20
"""Scales a threshold on probabilities, so that one equal to it but for rounding reaches it."""

WEIGHTLESS = 1074.0
"""A token whose weight lies this many powers of 2 below the best one's could never be drawn."""

TINY = 1e-37
"""Stands for any smaller positive temperature or p: a float32 whose reciprocal is finite."""


class Stage(IntEnum):
    """When a layer acts. Layers of one stage act in the order in which they are listed."""

    PENALTY = 0
    EDIT = 1
    MASK = 2
    FORCE = 3
    TEMPERATURE = 4
    EARLY_FILTER = 5
    DRAW = 6
    LATE_FILTER = 7
    FINISH = 8
    REPORT = 9


EDITING = Stage.PENALTY, Stage.EDIT, Stage.MASK, Stage.FORCE
DRAWING = Stage.DRAW, Stage.LATE_FILTER, Stage.REPORT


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
    RESTORE = 4
    UPDATE = 5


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
    padded: bool = False  # all rows are as long, and the -1s that end a row are not part of it

    def trimmed(self) -> "TokenRows":
        """The rows without their padding. This synchronises."""
        if not (self.padded and self.bounds[-1]):
            return self
        matrix = self.flat.view(len(self.bounds) - 1, -1)
        present = (matrix != -1).flip(1).cumsum(1).flip(1) > 0
        return TokenRows(matrix[present], [0, *present.sum(1).cumsum(0).tolist()])

    def lengths(self) -> list[int]:
        return [end - start for start, end in zip(self.bounds, self.bounds[1:], strict=False)]


class PackedRequest(NamedTuple):
    """A request as it is stored: the bytes of its state, and parts of its tables by offset."""

    state: bytearray
    tables: "list[tuple[int, array[int] | array[float]]]"


@dataclass(frozen=True)
class LayerSpec:
    """What a layer says about itself. The core and the back ends know a layer by this alone."""

    name: str
    """Its section of a slot, and its member of the kernels' `State` and `Tables`."""
    bit: int
    """A power of two. A set of layers is the sum of their bits."""
    stage: Stage
    struct: str | None = None
    """The CUDA struct with its hooks, or None if it acts in torch alone."""
    header: str = ""
    """The CUDA source that defines that struct."""
    built_in: bool = False
    """Whether that struct also keeps the layer's state. A user's layer does that in torch."""
    needs_history: bool = True
    """Whether it may need more of a sequence than its length to decide the next token."""
    shardable: bool = False
    """Whether it is right on a part of the vocabulary."""
    step_input: str | None = None
    """The attribute of `Step` that it reads. A step without that leaves the layer out."""
    route: Route | None = None
    """The rows that it draws for, if it draws."""
    steps_apart: bool = False
    """Whether its requests take a step of their own, and so can have no drafts verified."""
    rescues: bool = False
    """Whether it may give a token to a row that would fail."""
    ignores_spare: bool = False
    """Whether its `edit` in torch leaves the rows of the spare slot as they are."""


Result = TypeVar("Result")


@dataclass(slots=True)
class Step(Generic[Result]):
    """A checked batch on its way from logits to a result. Each tensor's last stride is 1."""

    layers: int
    """The bits of the layers that take part."""
    logits: Tensor
    slots: Tensor
    """int32 or int64, on the device. It may hold -1 and invalid slots."""
    token_bitmask: Tensor | None
    result: Result
    layout: object = None
    """If set, steps with the same one differ only in their tensors' addresses and contents."""
    reference: Tensor | None = None
    """The rows behind raw and processed log-probs, if `logits` are an edited copy of the model's.

    A draw may then overwrite its own rows of `logits`.
    """
    forced_ids: Tensor | None = None
    """int32 or int64 `[B]`: the tokens that take the place of draws, or negative numbers."""

    def but(self, **changes: Any) -> "Step[Any]":
        """A copy with other values of some fields."""
        return replace(self, layout=None, **changes)

    def on_a_copy(self, vocab_size: int) -> "Step[Result]":
        """The same step on float32 logits that it may edit."""
        logits = self.logits[:, :vocab_size]
        copy = torch.empty(logits.shape, dtype=torch.float32, device=logits.device)
        return self.but(logits=copy.copy_(logits))

    def split(self: "Step[DecodeResult]", size: int) -> "Iterator[Step[DecodeResult]]":
        """Steps of at most `size` rows, which fill this one's result between them."""
        if self.slots.shape[0] <= size:
            yield self
            return
        for start in range(0, self.slots.shape[0], size):
            rows = slice(start, start + size)
            yield self.but(
                logits=self.logits[rows],
                slots=self.slots[rows],
                token_bitmask=None if self.token_bitmask is None else self.token_bitmask[rows],
                result=self.result._rows(rows),
                forced_ids=None if self.forced_ids is None else self.forced_ids[rows],
            )


class DrawOptions(NamedTuple):
    """How a draw treats its step."""

    route: Route = Route.EVERY_ROW
    keep_foreign: bool = False  # leave the result of other routes' rows as it is
    from_probs: bool = False


class Drafts(NamedTuple):
    """Checked drafts, on the device."""

    ids: Tensor  # int32 or int64 [B, K], contiguous
    probs: Tensor | None  # float32 [B, K, any width]; the missing columns are 0
    parents: Tensor | None  # int32 or int64 [B, K]; None for a chain
    max_depth: int
    starts: Tensor | None  # int32 or int64 [B + 1], contiguous, if the logits are flat [N, V]
    sequential: bool = True  # whether some request may need its history to decide a token
    block: bool = False  # block verification, for a chain of at least one draft with `probs`

    def at(self, tensor: Tensor, rows: Tensor, nodes: Tensor) -> Tensor:
        """Of a step's logits or bitmasks, those at these rows' nodes."""
        if self.starts is None:
            return tensor[rows, nodes]
        return tensor[(self.starts[rows] + nodes).clamp(0, len(tensor) - 1)]


class Scored(NamedTuple):
    """Some rows that have just drawn, as the layers of `Stage.REPORT` get them in torch."""

    slots: Tensor
    values: Tensor  # [n, V]: the logits of the distribution that each row's log-probs are of
    tokens: Tensor
    rows: Rows  # of the result
    final: Tensor | None  # [n, V]: the logits of the draw, in rows whose plan `needs_final`


@dataclass
class Plan:
    """How to sample some rows on the torch back end: the counterpart of the kernels' `Plan`.

    Each tensor is `[n]`. None says that no row has that feature, so its work is left out.
    """

    seeds: Tensor
    positions: Tensor
    top_k: Tensor | None = None  # 0 is off
    top_p: Tensor | None = None  # 1 is off
    clipped: Tensor | None = None
    joint: Tensor | None = None  # top-p is measured on the row before top-k
    late: Tensor | None = None  # a filter follows top-p
    needs_final: Tensor | None = None  # the distribution of the draw is reported
    stocked: Callable[[], Tensor | None] | None = None  # `Stock.take` for these rows
    draws: bool = True  # or else only that is needed, and the token of rows that have no choice
    all_have_k: bool = False  # of the rows that draw
    most_k: int = 0  # a bound on `top_k`
    same_k: bool = False  # every k is `most_k`

    def of(self, rows: slice) -> "Plan":
        parts: dict[str, Any] = {k: x[rows] for k, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **parts)


class Driver(Enum):
    """The kinds of work that a back end compiles apart."""

    DRAW = auto()
    EDIT = auto()
    VERIFY = auto()
    VERIFY_BLOCK = auto()
    BEAMS = auto()


class Changing(Protocol):
    """The context in which a back end adds or takes back tokens: see `Slots.changing`."""

    def __call__(
        self, slots: Tensor, most: int, taken_back: bool = False
    ) -> AbstractContextManager[object]: ...


EditInPlace = Callable[[Step[Any]], None]
"""Runs the layers of the `EDITING` stages on a step's logits, one at a time."""

PrepareDraw = Callable[[Step[Any]], Step[Any]]
"""Runs the layers before the draw on a copy, one at a time. Returns the step that is left."""
