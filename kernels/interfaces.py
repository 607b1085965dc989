"""What a back end has to offer. Its inputs have been checked as far as the host can see them."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from decoding.kernels.protocol import (
    Changing,
    Drafts,
    DrawOptions,
    Driver,
    EditInPlace,
    LayerSpec,
    PackedRequest,
    Plan,
    PrepareDraw,
    Scored,
    Step,
    TokenRows,
)
from decoding.kernels.storage import Storage, Views
from decoding.result import DecodeResult, VerifyResult


class TorchRules(Protocol):
    """A layer's rules in torch. `BaseSamplingLayer` documents them."""

    spec: LayerSpec

    def edit(self, logits: Tensor, slots: Tensor, *step_input: Tensor) -> None: ...
    def configure(self, plan: Plan, slots: Tensor) -> None: ...
    def finish(self, slots: Tensor, lengths: Tensor) -> Tensor | None: ...
    def rescue(self, slots: Tensor) -> Tensor | None: ...
    def report(self, scored: Scored, result: DecodeResult) -> None: ...


class Sequences(Protocol):
    """Changes slots between steps. A tensor of `slots` is as in `Step`."""

    def slot_tensor(self, slots: list[int]) -> Tensor:
        """The slots on the device. The next call may overwrite them."""

    def upload(self, tensor: Tensor) -> Tensor:
        """The tensor on the device, without synchronising."""

    def admit(
        self, slots: list[int], requests: list[PackedRequest], prompts: TokenRows
    ) -> None: ...

    def restore(self, slots: list[int], requests: list[PackedRequest], tokens: TokenRows) -> None:
        """`admit` for requests whose states say how far they have come, with all their tokens."""

    def update(self, slots: list[int], requests: list[PackedRequest], limits: list[int]) -> None:
        """Replace parameters and seeds. A request with `limits` tokens of output is finished."""

    def fork(self, sources: list[int], targets: list[int], seeds: list[int] | None) -> None:
        """Copy requests. The targets differ, and none is a source. Seeds are signed."""

    def append(self, slots: Tensor, tokens: TokenRows | Tensor, resumes: bool = False) -> None:
        """Add tokens; a tensor is int64 `[n, m]`, and a negative id ends its row."""

    def rewind(self, slots: Tensor, counts: Tensor) -> None: ...

    def release(self, slots: Tensor) -> None: ...


class BeamLayers(NamedTuple):
    """What a beam step needs to know of the layers."""

    search: int  # the bit of the layer that every beam uses
    state: Views  # of that layer
    edits: int  # the bits of the layers that change a beam's log-probs


class Backend(Protocol):
    """Owns the memory of some slots, and runs their layers."""

    name: str
    storage: Storage
    sequences: Sequences
    workspace_size: int
    fuses: bool
    """Whether it runs the layers' CUDA structs, so that `draw` can apply every stage."""
    never_waits: bool
    """Whether code that runs beside it must not read the device either."""
    rows_at_once: int
    """How many rows should go through the layers together, when those run one at a time."""

    def capturing(self) -> bool:
        """Whether calls are being recorded in a graph."""

    def warmup(self, driver: Driver, dtype: torch.dtype) -> None:
        """Load all that a driver needs for logits of this dtype."""

    def edit(self, step: Step[Any]) -> None:
        """Apply the step's editing and filtering layers in place."""

    def draw(self, step: Step[DecodeResult], options: DrawOptions) -> None:
        """Draw, fill the result and advance the slots."""

    def verify(
        self,
        step: Step[VerifyResult],
        drafts: Drafts,
        prepare: PrepareDraw | None,
        changing: Changing,
    ) -> None:
        """Walk each row down its drafts. `prepare` may be None if the back end `fuses`."""

    def set_beams_aside(self, step: Step[DecodeResult], beams: BeamLayers, fused: bool) -> Tensor:
        """Start a beam step, and return its slots with -1 for every beam."""

    def beam_step(
        self,
        step: Step[DecodeResult],
        beams: BeamLayers,
        edit: EditInPlace | None,
        changing: Changing,
    ) -> None:
        """Move the beams, and fill in their rows of the result. `edit` is None if `fused`."""


@runtime_checkable
class Ranks(Protocol):
    """The collectives of a group. They are ordered on the current stream."""

    rank: int
    size: int

    def gather(self, mine: Tensor, everyone: Tensor) -> None:
        """Fill the flat tensor `everyone` with each rank's `mine`, in the order of the ranks."""

    def add(self, integers: Tensor) -> None:
        """Replace a flat tensor with its sum over the ranks."""
