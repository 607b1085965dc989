"""The host's side of a request: what `setup` knows, and who else may have a say in it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from decoding.kernels.protocol import TokenRows
from decoding.layers.core.inputs import BatchSlots
from decoding.params import SamplingParams


class Request(NamedTuple):
    """What the host remembers of the request in a slot."""

    params: SamplingParams
    seed: int
    uses: int  # the bits of its layers
    needs_history: bool  # more than its length, to decide a token


class Admission(NamedTuple):
    """The requests that a call such as `setup` is about to put into slots, one entry for each."""

    slots: list[int]
    params: Sequence[SamplingParams]
    prompts: TokenRows
    outputs: TokenRows | None


class RequestHooks:
    """For what concerns more than one slot or layer, such as the beams of a search."""

    def check(self, params: SamplingParams, uses: int) -> None:
        """Raise to refuse a request that uses the layers with these bits."""

    def check_under_way(self, params: SamplingParams, call: str) -> None:
        """Raise to refuse these parameters for a request that has begun, as in "update"."""

    def admit(self, admission: Admission) -> Callable[[], None] | None:
        """Raise to refuse a `setup`, and change nothing. What this returns is called after it."""
        return None

    def released(self, slots: list[int]) -> None:
        """Learn that these slots are free."""

    def check_change(self, batch_slots: BatchSlots, call: str) -> None:
        """Raise to refuse a call, such as "append", that treats each of these slots by itself."""

    def output_ids(self, slot: int) -> list[int] | None:
        """A request's output, if that is not what its slot holds."""
        return None

    def fails_with(self, slot: int) -> list[int]:
        """The other slots whose error would be the cause of this one's."""
        return []
