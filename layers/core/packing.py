"""Turns a request's parameters into the bytes of its slot."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from decoding.capacity import Capacity
from decoding.kernels.layout import Layout
from decoding.kernels.protocol import LogprobsMode, PackedRequest, Stage
from decoding.layers.core.members import Member
from decoding.params import SamplingParams
from decoding.philox import signed

_MODES = {mode.name.lower(): mode for mode in LogprobsMode}
_MAX_REMEMBERED = 64


class Packed(NamedTuple):
    """What follows from a request's parameters alone."""

    request: PackedRequest
    uses: int  # the bits of its layers
    needs_history: bool


class Packer:
    """Asks each layer for its values. Parameters that come again are packed only once."""

    def __init__(self, capacity: Capacity, layout: Layout, members: Sequence[Member]) -> None:
        self._capacity, self._state_bytes, self._core = (
            capacity,
            layout.state_bytes,
            layout.sections["core"],
        )
        self._members = [(member, layout.sections[member.spec.name]) for member in members]
        self._put_seed, self._put_length, self._put_sum = map(
            self._core.setter, ("seed", "prompt_length", "cum_log_prob")
        )
        # A user's `pack` may depend on more than its argument.
        self._remembers = all(member.spec.built_in for member in members)
        self._remembered: dict[int, tuple[SamplingParams, Packed]] = {}  # by id, which this keeps

    def pack(self, params: SamplingParams) -> Packed:
        if known := self._remembered.get(id(params)):
            return known[1]
        packed = self._pack(params)
        # A dict can be changed in place, and tables can be large.
        if (
            self._remembers
            and params.logit_bias is None
            and sum(len(x) for _, x in packed.request.tables) < 1024
        ):
            if len(self._remembered) == _MAX_REMEMBERED:
                self._remembered.clear()
            self._remembered[id(params)] = params, packed
        return packed

    def _pack(self, params: SamplingParams) -> Packed:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must hold SamplingParams, not {type(params).__name__}")
        if params.logprobs:
            self._capacity.require("max_logprobs", params.logprobs, f"logprobs={params.logprobs}")
        request, uses, finish, needs_history = (
            PackedRequest(bytearray(self._state_bytes), []),
            0,
            0,
            False,
        )
        for member, section in self._members:
            if (values := member.pack(params)) is None:
                continue
            section.pack(values, request)
            uses |= member.spec.bit
            needs_history = needs_history or member.needs_history(params)
            if member.spec.stage is Stage.FINISH:
                finish = finish or member.layer._finish_at_start(params)
        core = {
            "live": 1,
            "uses": uses,
            "finish": finish,
            "logprobs": -1 if params.logprobs is None else params.logprobs,
            "reads_history": needs_history,
            "logprobs_mode": _MODES[params.logprobs_mode],
        }
        self._core.pack(core, request)
        return Packed(request, uses, needs_history)

    def resume(
        self, packed: Packed, core: Mapping[str, float], sums: "array[float]"
    ) -> PackedRequest:
        """One request with these parameters, these values of the core's fields, and its `sums`."""
        state, (_, offset, _) = packed.request.state.copy(), self._core.tables["sums"]
        for name, value in core.items():
            self._core.setter(name)(state, value)
        return PackedRequest(state, [*packed.request.tables, *([(offset, sums)] if sums else [])])

    def start(self, packed: Packed, seed: int, prompt_length: int, total: float) -> PackedRequest:
        """One request with these parameters. `total` is the sum of its log-probs so far."""
        state = packed.request.state.copy()
        self._put_seed(state, signed(seed))
        self._put_length(state, prompt_length)
        if total:
            self._put_sum(state, total)
        return PackedRequest(state, packed.request.tables)
