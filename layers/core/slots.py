"""The batch slots that some layers share, and the host's record of them."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.backends import backend_for
from decoding.kernels.checks import check_integers, check_tensor
from decoding.kernels.interfaces import Backend
from decoding.kernels.protocol import (
    DrawOptions,
    Stage,
    Step,
    TokenRows,
)
from decoding.kernels.storage import Storage, core_layout
from decoding.layers.core import inputs, user_checks
from decoding.layers.core.inputs import BatchSlots, TokenLists
from decoding.layers.core.members import Member, UserMember
from decoding.layers.core.observers import observed
from decoding.layers.core.packing import Packed, Packer
from decoding.layers.core.requests import Admission, Request, RequestHooks
from decoding.params import SamplingParams
from decoding.result import DecodeResult

if TYPE_CHECKING:
    from decoding.layers.base import BaseSamplingLayer, LayerFactory

_MAX_LAYERS = 63  # each has a bit of an int64
_EVERY_ROW = DrawOptions()
_UNOBSERVED = contextlib.nullcontext(False)


class Slots:
    """Checks each call that changes a slot, and hands it to the back end. `build` comes first."""

    storage: Storage
    backend: Backend

    def __init__(self, capacity: Capacity, device: torch.device, backend: str | None) -> None:
        self.capacity, self.device, self._backend_name = capacity, device, backend
        self.members: list[Member] = []
        self.requests: dict[int, Request] = {}
        """By slot, for those in use."""
        self.hooks: list[RequestHooks] = []
        """One that refers to these slots must be added as a weak proxy."""
        self.fresh_seeds = _fresh_seeds  # ranks that share a vocabulary replace it
        self._uses: set[int] | None = None
        self._needs_history: bool | None = None
        self._last_list: tuple[list[int], Tensor] | None = None

    # The layers.

    def build(
        self, owner: "BaseSamplingLayer", factories: Sequence["LayerFactory"]
    ) -> list["BaseSamplingLayer"]:
        """Make a layer of each factory, allocate their state, and return them for `owner` to keep.

        The owner's own class stands for the owner.
        """
        sizes, layers = self.capacity, []
        arguments = (
            sizes.max_batch_size,
            sizes.vocab_size,
            sizes.vocab_size_padded,
            sizes.max_seq_len,
            self.device,
        )
        for factory in factories:
            if factory is type(owner):
                self.join(owner)
                continue
            user_checks.check_factory(factory, arguments)
            before = len(self.members)
            layers.append(factory(*arguments, _slots=self))
            if [member.layer for member in self.members[before:]] != layers[-1:]:
                raise user_checks.not_joined(factory)
        layout = core_layout(len(self.members))
        for member in self.members:
            layout.add(member.spec.name, member.fields, member.layer.tables())
        self.packer = Packer(self.capacity, layout, self.members)
        self.backend = backend_for(
            self.device, self._backend_name, self.capacity, layout, self.members
        )
        self.storage = self.backend.storage
        self._observers = [
            member
            for member in self.members
            if (member.layer._defines("observe") or member.layer._defines("reset"))
            and not (self.backend.fuses and member.spec.built_in)
        ]
        return layers

    def join(self, layer: "BaseSamplingLayer") -> None:
        """Give a layer its place among the members, while `build` runs."""
        if len(self.members) == _MAX_LAYERS:
            raise ValueError(f"a decoder holds at most {_MAX_LAYERS} layers, its own included")
        kind = Member if layer._device_header else UserMember
        layer._member = kind(layer, 1 << len(self.members))
        self.members.append(layer._member)

    def bits(self, *stages: Stage) -> int:
        """The bits of the layers of these stages."""
        return sum(member.spec.bit for member in self.members if member.spec.stage in stages)

    def uses(self) -> set[int]:
        """The sets of layers that requests use. A graph must be ready for all, and for none."""
        if self.backend.capturing():
            return {0, (1 << len(self.members)) - 1}
        if self._uses is None:
            self._uses = {request.uses for request in self.requests.values()} or {0}
        return self._uses

    def wanted(self) -> int:
        """The bits of the layers that some request uses; under graph capture, of all layers."""
        return functools.reduce(operator.or_, self.uses())

    def needs_history(self) -> bool:
        """Whether some request needs more of its sequence than the length; in a graph, may need."""
        if self._needs_history is None:
            self._needs_history = any(request.needs_history for request in self.requests.values())
        return self._needs_history or self.backend.capturing()

    def record(self, slots: list[int], requests: list[Request]) -> None:
        """Note that these slots are about to hold these requests."""
        self.requests.update(zip(slots, requests, strict=True))
        self._uses = self._needs_history = None

    def observed(self) -> bool:
        """Whether a layer in use follows tokens in torch."""
        return any(member.spec.bit & self.wanted() for member in self._observers)

    def changing(
        self, slots: Tensor, most: int, taken_back: bool = False, prompt: bool = False
    ) -> contextlib.AbstractContextManager[bool]:
        """The context of every change of at most `most` tokens in each of these slots.

        At its end, the layers that follow tokens in torch are told. It gives whether there are any.
        """
        if not self._observers:
            return _UNOBSERVED
        wanted = self.wanted()
        if observers := [member for member in self._observers if member.spec.bit & wanted]:
            return observed(self.backend, observers, slots, most, taken_back, prompt)
        return _UNOBSERVED

    def draw(self, step: Step[DecodeResult], options: DrawOptions = _EVERY_ROW) -> None:
        if not self._observers:  # the usual step, whose every microsecond counts
            self.backend.draw(step, options)
            return
        with self.changing(step.slots, 1):
            self.backend.draw(step, options)

    # Checks of slots.

    def refuse_capture(self, what: str) -> None:
        if self.backend.capturing():
            raise ValueError(f"{what} cannot be captured in a graph")

    def device_slots(self, batch_slots: BatchSlots) -> Tensor:
        """The slots of a batch as a tensor. Those from the host must be in use, or -1."""
        if isinstance(batch_slots, Tensor) and not (
            batch_slots.is_cpu and self.device.type != "cpu"
        ):
            check_tensor(batch_slots, "batch_slots", 1, self.device)
            if batch_slots.dtype in (torch.int32, torch.int64):
                return batch_slots
            check_integers(batch_slots, "batch_slots")
            return batch_slots.long()
        self.refuse_capture("batch_slots from the host (pass a tensor on the device instead)")
        slots = inputs.integer_list(batch_slots, "batch_slots")
        if self._last_list is None or self._last_list[0] != slots:
            inputs.check_slots(
                slots, self.capacity.max_batch_size, self.requests.keys(), may_skip=True
            )
            if len(slots) > self.capacity.max_batch_size:
                self.capacity.require("max_rows", len(slots), f"a batch of {len(slots)} rows")
            self._last_list = slots, self.backend.sequences.slot_tensor(slots)
        return self._last_list[1]

    def host_slots(
        self, batch_slots: BatchSlots, call: str, name: str = "batch_slots"
    ) -> list[int]:
        self.refuse_capture(call)
        slots = inputs.integer_list(batch_slots, name)
        inputs.check_slots(slots, self.capacity.max_batch_size, None, False, name)
        return slots

    def live_slots(
        self, batch_slots: BatchSlots, call: str, name: str = "batch_slots"
    ) -> list[int]:
        self.refuse_capture(call)
        slots = inputs.integer_list(batch_slots, name)
        inputs.check_slots(slots, self.capacity.max_batch_size, self.requests.keys(), False, name)
        return slots

    def live_slot(self, slot: int) -> int:
        slots = inputs.integer_list([slot], "slot")
        inputs.check_slots(
            slots, self.capacity.max_batch_size, self.requests.keys(), may_skip=False
        )
        return slots[0]

    def check_change(self, batch_slots: BatchSlots, call: str) -> None:
        for hooks in self.hooks:
            hooks.check_change(batch_slots, call)

    # The calls.

    def pack(self, params: SamplingParams) -> Packed:
        packed = self.packer.pack(params)
        for hooks in self.hooks:
            hooks.check(params, packed.uses)
        return packed

    def check_room(self, prompt: int, output: int) -> None:
        if prompt + max(output, 1) > self.capacity.max_seq_len:
            what = f"a prompt of {prompt} tokens with {max(output, 1)} of output"
            self.capacity.require("max_seq_len", prompt + max(output, 1), what)

    def validate(self, params: SamplingParams, prompt_length: int, output_length: int) -> None:
        if min(inputs.integer_list([prompt_length, output_length], "the lengths")) < 0:
            raise ValueError(
                f"the lengths must be at least 0, not {prompt_length} and {output_length}"
            )
        self.pack(params)
        self.check_room(prompt_length, output_length)

    def setup(
        self,
        batch_slots: BatchSlots,
        params: SamplingParams | Sequence[SamplingParams],
        prompts: TokenLists | None,
        outputs: TokenLists | None,
        cum_log_probs: Sequence[float] | Tensor | None,
        seeds: Sequence[int] | Tensor | None,
    ) -> None:
        slots = self.host_slots(batch_slots, "setup")
        count, capacity = len(slots), self.capacity
        each = params if isinstance(params, Sequence) else [params] * count
        inputs.check_count(len(each), "params", count)
        packed = {key: self.pack(p) for key, p in {id(p): p for p in each}.items()}
        prompt_rows = inputs.token_rows(
            prompts, "prompts", count, capacity, self.device, any_id=capacity.prompt_placeholders
        )
        output_rows = None
        if outputs is not None:
            output_rows = inputs.token_rows(outputs, "outputs", count, capacity, self.device)
        generated = output_rows.lengths() if output_rows else [0] * count
        for prompt, output in zip(prompt_rows.lengths(), generated, strict=True):
            self.check_room(prompt, output)
        sums = inputs.sums(cum_log_probs, count, self.device)
        chosen = inputs.seeds(seeds, each)
        admission = Admission(slots, each, prompt_rows, output_rows)
        afterwards = [hooks.admit(admission) for hooks in self.hooks]
        if slots:  # nothing below fails on bad input, so a refused call has changed nothing
            self._admit(admission, [packed[id(p)] for p in each], sums, chosen)
            for finish in filter(None, afterwards):
                finish()

    def _admit(
        self,
        admission: Admission,
        packed: list[Packed],
        sums: list[float] | Tensor,
        seeds: Sequence[int | None],
    ) -> None:
        slots, each, prompts, outputs = admission
        unseeded = seeds.count(None)
        fresh = iter(self.fresh_seeds(unseeded) if unseeded else ())
        requests, lengths = [], prompts.lengths()
        known = sums if isinstance(sums, list) else [0.0] * len(slots)
        for slot, params, own, seed, length, total in zip(
            slots, each, packed, seeds, lengths, known, strict=True
        ):
            seed = next(fresh) if seed is None else seed
            self.requests[slot] = Request(params, seed, own.uses, own.needs_history)
            requests.append(self.packer.start(own, seed, length, total))
        self._uses = self._needs_history = None
        if self._observers:
            with self.changing(self.device_slots(slots), max(lengths), prompt=True):
                self.backend.sequences.admit(slots, requests, prompts)
        else:
            self.backend.sequences.admit(slots, requests, prompts)
        if isinstance(sums, Tensor):
            self.storage.core.cum_log_prob.index_copy_(0, self.device_slots(slots).long(), sums)
        if outputs and outputs.bounds[-1]:
            self._append(self.device_slots(slots), outputs, resumes=True)

    def _append(self, slots: Tensor, tokens: TokenRows | Tensor, resumes: bool = False) -> None:
        most = tokens.shape[1] if isinstance(tokens, Tensor) else max(tokens.lengths())
        with self.changing(slots, most):
            self.backend.sequences.append(slots, tokens, resumes)

    def append(self, batch_slots: BatchSlots, tokens: Any) -> None:
        self.check_change(batch_slots, "append")
        slots = self.device_slots(batch_slots)
        rows = inputs.new_tokens(tokens, len(slots), self.capacity, self.device)
        if not (isinstance(rows, Tensor) and rows.device == self.device):
            self.refuse_capture("tokens from the host (pass a tensor on the device instead)")
        if len(slots):
            self._append(slots, rows)

    def rewind(self, batch_slots: BatchSlots, n: int | Sequence[int] | Tensor) -> None:
        self.check_change(batch_slots, "rewind")
        slots = self.device_slots(batch_slots)
        most = self.capacity.max_seq_len
        if isinstance(n, Tensor) and n.device == self.device:
            check_integers(n, "n")
            counts = n.long().expand(len(slots)) if n.dim() == 0 else n.long()
            check_tensor(counts, "n", 1, self.device)
        else:
            each = bool(getattr(n, "ndim", hasattr(n, "__len__")))
            values = inputs.integer_list(n if each else [n], "n")
            for value in values:
                if not 0 <= value <= most:
                    raise ValueError(f"n must be from 0 to max_seq_len={most}, not {value}")
            most = max(values, default=0)
            if each:
                self.refuse_capture("n from the host (pass a tensor on the device instead)")
                counts = torch.tensor(values, dtype=torch.int64, device="cpu")
            else:
                counts = torch.full((len(slots),), most, dtype=torch.int64, device=self.device)
        inputs.check_count(len(counts), "n", len(slots))
        if len(slots):
            with self.changing(slots, most, taken_back=True):
                self.backend.sequences.rewind(slots, counts)

    def release(self, batch_slots: BatchSlots) -> None:
        slots = self.host_slots(batch_slots, "release")
        if slots:
            self.backend.sequences.release(self.device_slots(slots))
        for slot in slots:
            del self.requests[slot]
            self.storage.seen.note(slot, None)
        self._uses = self._needs_history = self._last_list = None
        for hooks in self.hooks:
            hooks.released(slots)

    def output_ids(self, slot: int) -> list[int]:
        slot, core = self.live_slot(slot), self.storage.core
        for hooks in self.hooks:
            if (ids := hooks.output_ids(slot)) is not None:
                return ids
        return self.storage.tokens[
            slot, int(core.prompt_length[slot]) : int(core.length[slot])
        ].tolist()


def _fresh_seeds(count: int) -> list[int]:
    seeds = torch.randint(-(2**63), 2**63 - 1, (count,), dtype=torch.int64, device="cpu")
    return seeds.tolist()
