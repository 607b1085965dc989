"""The base of every layer."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.checks import check_dtype
from decoding.kernels.protocol import Driver, Plan, Route, Scored, Stage, Step, TokenChange
from decoding.kernels.storage import Views
from decoding.layers.core import continuing, inputs, reading, user_checks
from decoding.layers.core.by_layer import edit_own_rows
from decoding.layers.core.inputs import BatchSlots, TokenLists
from decoding.layers.core.members import Member
from decoding.layers.core.slots import Slots
from decoding.layers.core.steps import StepChecks
from decoding.params import SamplingParams
from decoding.request_state import RequestState
from decoding.result import DecodeResult, FinishReason

Values = Mapping[str, Any] | None
Tables = Mapping[str, tuple[torch.dtype, int]]
LayerFactory = Callable[..., "BaseSamplingLayer"]


class BaseSamplingLayer:
    """One step on the way from logits to tokens, with its own state in each batch slot.

    A layer works alone, or as one of a `DynamicDecodeLayer`'s. All its memory is allocated in the
    constructor. Calls are ordered on torch's current stream, one stream at a time.

    Args:
        max_batch_size: The number of slots.
        vocab_size: The number of tokens. Further columns of the logits are ignored.
        vocab_size_padded: The width of the model's logits, if that is larger.
        max_seq_len: The most tokens of a request, prompt and output together.
        device: Where the logits will be. The default is the GPU, if there is one.
        backend: "cuda" or "hip" for the kernels, or "torch". The default follows the device.
        **capacity: Further limits; `decoding.capacity.Capacity` lists them.

    A subclass declares its state in `fields` and `tables`, fills it in `pack`, and acts in `edit`.
    docs/writing-a-layer.md shows how.
    """

    stage: ClassVar[Stage] = Stage.EDIT
    """When the layer acts: `EDIT` is before the masks, `EARLY_FILTER` after the temperature."""
    fields: ClassVar[Mapping[str, torch.dtype]] = {}
    """The layer's scalars in each slot."""
    cuda_file: ClassVar[str | os.PathLike[str] | None] = None
    """A CUDA file that does what `edit` does for one logit, relative to the class's module."""

    # What a built-in layer says about itself. `LayerSpec` explains each.
    _device_header: ClassVar[str | None] = None  # in kernels/device/layers
    _needs_history: ClassVar[bool] = True
    _shardable: ClassVar[bool] = False
    _step_input: ClassVar[str | None] = None
    _route: ClassVar[Route | None] = None
    _steps_apart: ClassVar[bool] = False
    _ignores_spare: ClassVar[bool] = False

    _member: Member  # given by the slots that the layer joins

    def __init__(
        self,
        max_batch_size: int,
        vocab_size: int,
        vocab_size_padded: int | None = None,
        max_seq_len: int = 8192,
        device: torch.device | str | None = None,
        *,
        backend: str | None = None,
        _slots: Slots | None = None,
        **capacity: Any,
    ) -> None:
        user_checks.refuse_derived(type(self))
        self._alone = _slots is None
        if _slots is None:
            if capacity.get("max_rows") is None:
                capacity["max_rows"] = max_batch_size
            sizes = Capacity(
                max_batch_size=max_batch_size,
                vocab_size=vocab_size,
                vocab_size_padded=vocab_size if vocab_size_padded is None else vocab_size_padded,
                max_seq_len=max_seq_len,
                **capacity,
            )
            _slots = Slots(sizes, inputs.resolve_device(device), backend)
        self._slots, self.capacity, self.device = _slots, _slots.capacity, _slots.device
        if self._alone:
            self._companions = _slots.build(self, self._lineup())
        else:
            _slots.join(self)

    def _lineup(self) -> Sequence[LayerFactory]:
        """The layers that do this one's work when it stands alone, itself included."""
        return (type(self),)

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(BaseSamplingLayer, method)

    # What callers use.

    @property
    def backend(self) -> str:
        """ "cuda" or "hip" for the kernels, or "torch"."""
        return self._slots.backend.name

    @property
    def allocated_size(self) -> int:
        """The bytes of the slots' state. A layer inside a decoder counts only its own."""
        if self._alone:
            return self._slots.storage.nbytes
        return self.state._section.size * self.capacity.max_batch_size

    @property
    def workspace_size(self) -> int:
        """The bytes of scratch memory kept for steps. A decoder's layers share the decoder's."""
        return self._slots.backend.workspace_size if self._alone else 0

    def setup(
        self,
        batch_slots: BatchSlots,
        params: SamplingParams | Sequence[SamplingParams],
        prompts: TokenLists | None = None,
        outputs: TokenLists | None = None,
        cum_log_probs: Sequence[float] | Tensor | None = None,
        *,
        seeds: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Start a request in each slot, erasing the last one. A call that fails changes nothing.

        `params` is one for all, or one each. To resume a request, pass its `outputs` so far, its
        `cum_log_probs`, and its seed. `seeds` replace those of `params`, so requests can share one.
        """
        self._slots.setup(batch_slots, params, prompts, outputs, cum_log_probs, seeds)

    def validate(
        self, params: SamplingParams, prompt_length: int = 0, output_length: int = 0
    ) -> None:
        """Raise what `setup` would for such a request. This touches no slot, and no device."""
        self._slots.validate(params, prompt_length, output_length)

    def forward(self, logits: Tensor, batch_slots: BatchSlots) -> Any:
        """Edit `logits` `[B, >= vocab_size]` in place, and return them. Row i is in slot i."""
        return self._edit_in_place(logits, batch_slots)

    def append(
        self, batch_slots: BatchSlots, tokens: Sequence[int | Sequence[int]] | TokenLists
    ) -> None:
        """Add tokens as if they had been drawn, up to the first that finishes the request.

        `tokens` has a token or a list per slot. In a tensor, a negative id ends its row.
        """
        self._slots.append(batch_slots, tokens)

    def rewind(self, batch_slots: BatchSlots, n: int | Sequence[int] | Tensor) -> None:
        """Take back the last `n` tokens, one number for all or one each, and with them a finish."""
        self._slots.rewind(batch_slots, n)

    def fork(
        self,
        source_slots: BatchSlots,
        target_slots: BatchSlots,
        *,
        seeds: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Copy each source's request to its target, on the device. No target may be a source.

        A fork draws as its source would, unless `seeds` gives it a stream of its own.
        """
        continuing.fork(self._slots, source_slots, target_slots, seeds)

    def update(
        self, batch_slots: BatchSlots, params: SamplingParams | Sequence[SamplingParams]
    ) -> None:
        """Replace requests' parameters, and keep their tokens, sums and finish.

        A request keeps its seed too, unless `params` names another than its last parameters did.
        """
        continuing.update(self._slots, batch_slots, params)

    def export(self, batch_slots: BatchSlots) -> list[RequestState[Any]]:
        """Each request as a value, for `restore`. It stays in its slot. This synchronises."""
        return reading.export(self._slots, batch_slots)

    def restore(self, batch_slots: BatchSlots, states: Sequence[RequestState[Any]]) -> None:
        """Continue an exported request in each slot, erasing the last one."""
        continuing.restore(self._slots, batch_slots, states)

    def release(self, batch_slots: BatchSlots) -> None:
        """Free slots that are in use."""
        self._slots.release(batch_slots)

    def output_ids(self, slot: int) -> list[int]:
        """All the tokens that the slot's request has generated. This synchronises."""
        return self._slots.output_ids(slot)

    def outputs(self, batch_slots: BatchSlots) -> list[list[int]]:
        """`output_ids` for many slots. This synchronises once."""
        return reading.outputs(self._slots, batch_slots)

    def error(self, slot: int) -> str | None:
        """Why the slot's request has finished with `ERROR`, if it has. This synchronises."""
        return reading.error(self._slots, slot)

    def seed(self, slot: int) -> int:
        """The seed of the slot's request, whether it was given or chosen at `setup`."""
        return self._slots.requests[self._slots.live_slot(slot)].seed

    def warmup(self, dtype: torch.dtype) -> None:
        """Compile and load all that `forward` needs for logits of this dtype."""
        check_dtype(dtype)
        if self._member.spec.struct and self.stage < Stage.FINISH:
            self._slots.backend.warmup(Driver.EDIT, dtype)

    # What subclasses define and use.

    def tables(self) -> Tables:
        """The layer's arrays in each slot, as {name: (dtype, length)}."""
        return {}

    def pack(self, params: SamplingParams) -> Values:
        """The values of a request's fields and tables, or None if it does not use this layer.

        Raise here to refuse a request. Fields left out are 0; tables are filled from their start.
        """
        return {}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        """Change float32 `logits` `[n, vocab_size]` in place; row i belongs to `slots[i]`.

        Here and in `reset` and `observe`, a GPU passes the rows of other requests too, so that
        nothing synchronises. They name a spare slot, and what is done to them has no effect.
        """

    def reset(self, slots: Tensor) -> None:
        """Clear the tables of slots that have just been given a new request."""

    def observe(self, change: TokenChange) -> None:
        """Learn of a prompt, or of tokens that were added or taken back in any way."""

    @functools.cached_property
    def state(self) -> Views:
        """The layer's fields and tables as tensors, indexed by slot."""
        if not hasattr(self._slots, "storage"):
            raise RuntimeError("a layer's state does not exist yet in __init__; fill it in `reset`")
        return Views(
            self._slots.storage, self._slots.storage.layout.sections[self._member.spec.name]
        )

    def position(self, slots: Tensor) -> Tensor:
        """int64 `[len(slots)]`: how many tokens each request has generated."""
        return self._slots.storage.generated(slots).long()

    def last_tokens(self, slots: Tensor, n: int) -> Tensor:
        """int64 `[len(slots), n]`: the end of each sequence, prompt included, or -1 before it."""
        storage = self._slots.storage
        steps = torch.arange(-n, 0, device=self.device)
        return storage.tokens_at(slots, storage.core.length[slots, None] + steps)

    # What the torch back end calls on the built-in layers.

    def _any(self, field: str, test: Callable[[Any], bool] = bool) -> bool:
        """Whether some request may have been packed with a value that passes the test."""
        return self._slots.storage.seen.any(self._member.spec.name, field, test)

    def _most(self, field: str, limit: int) -> int:
        """A bound on what `pack` has given any request in this field, which is at most `limit`."""
        return self._slots.storage.seen.most(self._member.spec.name, field, limit)

    def _configure(self, plan: Plan, slots: Tensor) -> None:
        """Write the layer's part of the plan. In slots that do not use it, its fields are 0."""

    def _finish(self, slots: Tensor, lengths: Tensor) -> Tensor | None:
        """`[n, m]`: why each sequence, cut to `lengths` `[n, m]`, is finished; 0 if it is not."""
        return None

    def _reads_history(self, params: SamplingParams) -> bool:
        """For every back end: whether `_needs_history` holds for a request that uses the layer."""
        return self._needs_history

    def _finish_at_start(self, params: SamplingParams) -> FinishReason:
        """For every back end: why a request is finished before its first token, if it is."""
        return FinishReason.NONE

    def _rescue(self, slots: Tensor) -> Tensor | None:
        """`[n]`: the tokens that these requests gain, in place of failing."""
        return None

    def _report(self, scored: Scored, result: DecodeResult) -> None:
        """Add to the result of rows whose log-probs are in it already."""

    # How a step reaches `forward`.

    def _applied_layers(self) -> int:
        """The bits of the layers whose rules this one's `forward` applies."""
        return self._slots.bits(*Stage) if self._alone else self._member.spec.bit

    @functools.cached_property
    def _step_checks(self) -> StepChecks:
        return StepChecks(self._slots, self._applied_layers())

    def _has_work(self, wanted: int) -> bool:
        """Whether a step that needs the layers with these bits has to call `forward`.

        The layers from `Stage.LATE_FILTER` on act within the `forward` of a drawing layer.
        """
        return self.stage < Stage.DRAW and bool(self._member.spec.bit & wanted)

    def _forward_in_step(self, step: Step[Any]) -> None:
        """Call `forward` with what it takes of a step."""
        spec = self._member.spec
        if spec.step_input:
            self.forward(
                step.logits, step.slots, **{spec.step_input: getattr(step, spec.step_input)}
            )
        elif spec.built_in or not self._defines("forward"):
            self.forward(step.logits, step.slots)
        else:  # a user's `forward` stands for `edit`, and gets the same rows
            edit = functools.partial(user_checks.edit_in_place, self.forward)
            edit_own_rows(self._slots, spec.bit, edit, step)

    def _edit_in_place(
        self, logits: Tensor, batch_slots: BatchSlots, bitmask: Tensor | None = None
    ) -> Tensor:
        step, backend = self._step_checks.check(logits, batch_slots, bitmask), self._slots.backend
        if logits.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "logits need a gradient, which an edit in place would make wrong; pass "
                "logits.detach().clone(), or call this under torch.no_grad()"
            )
        step.layers &= self._slots.wanted()
        if not (step.layers and len(logits)):
            return logits
        if len(logits) > 1 and logits.stride(0) == 0:
            raise ValueError(
                "the rows of logits share their memory, so none can be edited in place"
            )
        with torch.inference_mode():
            if backend.fuses and not self._member.spec.struct:
                edit_own_rows(self._slots, self._member.spec.bit, self._member.edit, step)
            else:
                backend.edit(step)
            if step.logits is not logits:
                logits.copy_(step.logits)
        return logits
