"""The base of every layer."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.jit import program
from decoding.kernels.protocol import Plan, Stage, TokenChange
from decoding.kernels.storage import Views
from decoding.layers.core import inputs, user_checks, user_cuda
from decoding.layers.core.inputs import BatchSlots, TokenLists
from decoding.layers.core.slots import Slots
from decoding.params import SamplingParams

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

    _source: ClassVar[str | None] = None  # the CUDA file with a struct named like this class
    _name: str
    _built_in: ClassVar[bool] = True
    _user_code: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._built_in = cls.__module__.startswith("decoding.") and not cls.cuda_file
        if "_name" not in vars(cls):
            words = re.sub("(?<=.)(Sampling)?Layer$", "", cls.__name__)
            name = re.sub("(?<=.)(?=[A-Z])", "_", words).lower()
            cls._name = name if cls._built_in else f"user_{name}"  # never a keyword of C++

    def __init__(
        self,
        max_batch_size: int,
        vocab_size: int,
        vocab_size_padded: int | None = None,
        max_seq_len: int = 8192,
        device: torch.device | str | None = None,
        *,
        _slots: Slots | None = None,
        **capacity: Any,
    ) -> None:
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
            _slots = Slots(sizes, inputs.resolve_device(device))
        self._slots, self.capacity, self.device = _slots, _slots.capacity, _slots.device
        if not self._built_in and (self._source or not self._defines("_lineup")):
            self._adopt()
        if not self._alone:
            self._bit = self._bits = _slots.join(self)
            return
        arguments = max_batch_size, vocab_size, vocab_size_padded, max_seq_len, self.device
        for factory in self._lineup():
            if factory is type(self):
                self._bit = _slots.join(self)
            else:
                user_checks.join(factory, arguments, _slots)
        self._bits = _slots.bits(*Stage)  # the layers that this one's `forward` applies
        _slots.allocate()

    def _adopt(self) -> None:
        """Check a user's layer, and put guards in front of the methods that the library calls."""
        user_checks.check_class(self)
        own = vars(self)
        own.update(pack=user_checks.checked_pack(self), edit=user_checks.in_place(self.edit))
        if self.cuda_file:
            self._user_code = user_cuda.device_code(self)
            own["fields"] = {**user_cuda.HIDDEN_FIELDS, **self.fields}
        if self._defines("forward") and not self._alone:
            forward = user_checks.in_place(self.forward)
            own["forward"] = functools.partial(self._edit_own_rows, forward)

    def _lineup(self) -> Sequence[LayerFactory]:
        """The layers that do this one's work when it stands alone, itself included."""
        return (type(self),)

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(BaseSamplingLayer, method)

    # What callers use.

    @property
    def backend(self) -> str:
        """ "cuda" for the kernels, or "torch"."""
        return self._slots.backend.name

    @property
    def allocated_size(self) -> int:
        """The bytes of the slots' state. A layer inside a decoder counts only its own."""
        if self._alone:
            return self._slots.storage.nbytes
        return self._slots.layout.sections[self._name].size * self.capacity.max_batch_size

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
    ) -> None:
        """Start a request in each slot, erasing the last one. A call that fails changes nothing.

        `params` is one for all, or one each. To resume a request, pass its `outputs` so far, its
        `cum_log_probs`, and parameters with its seed.
        """
        self._slots.setup(batch_slots, params, prompts, outputs, cum_log_probs)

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

    def release(self, batch_slots: BatchSlots) -> None:
        """Free slots that are in use."""
        self._slots.release(batch_slots)

    def output_ids(self, slot: int) -> list[int]:
        """All the tokens that the slot's request has generated. This synchronises."""
        return self._slots.output_ids(slot)

    def seed(self, slot: int) -> int:
        """The seed of the slot's request, whether it was given or chosen at `setup`."""
        return self._slots.seed(slot)

    def warmup(self, dtype: torch.dtype) -> None:
        """Compile and load all that `forward` needs for logits of this dtype."""
        inputs.check_dtype(dtype)
        draws = self.stage == Stage.DRAW
        if self._built_in or self._user_code:
            self._slots.backend.warmup(dtype, draws, not draws and self.stage != Stage.FINISH)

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
        return Views(self._slots.storage, self._slots.layout.sections[self._name])

    def position(self, slots: Tensor) -> Tensor:
        """int64 `[len(slots)]`: how many tokens each request has generated."""
        return self._slots.storage.generated(slots).long()

    def last_tokens(self, slots: Tensor, n: int) -> Tensor:
        """int64 `[len(slots), n]`: the end of each sequence, prompt included, or -1 before it."""
        storage = self._slots.storage
        steps = torch.arange(-n, 0, device=self.device)
        return storage.tokens_at(slots, storage.core.length[slots, None] + steps)

    # What the back ends call on the built-in layers.

    def _configure(self, plan: Plan, slots: Tensor) -> None:
        """Write the layer's part of the plan. In slots that do not use it, its fields are 0."""

    def _finish(self, slots: Tensor, lengths: Tensor) -> Tensor | None:
        """`[n, m]`: why each sequence, cut to `lengths` `[n, m]`, is finished; 0 if it is not."""
        return None

    def _device_code(self) -> str | None:
        """The CUDA source of a struct that is named like this class and derives from `Layer`."""
        return program.include(f"layers/{self._source}") if self._source else self._user_code

    def _edit_in_place(
        self, logits: Tensor, batch_slots: BatchSlots, bitmask: Tensor | None = None
    ) -> Tensor:
        slots = self._slots.batch(logits, batch_slots)
        layers = self._bits & self._slots.wanted()
        if not (layers and len(slots)):
            return logits
        if len(slots) > 1 and logits.stride(0) == 0:
            raise ValueError(
                "the rows of logits share their memory, so none can be edited in place"
            )
        with torch.inference_mode():
            if self.backend == "cuda" and self._device_code() is None:
                self._edit_own_rows(self.edit, logits[:, : self.capacity.vocab_size], slots)
            elif logits.stride(1) == 1:
                self._slots.backend.edit(layers, logits, slots, bitmask)
            else:
                adjacent = logits.contiguous()
                self._slots.backend.edit(layers, adjacent, slots, bitmask)
                logits.copy_(adjacent)
        return logits

    def _edit_own_rows(
        self, edit: Callable[[Tensor, Tensor], None], logits: Tensor, slots: Tensor
    ) -> Tensor:
        """Apply `edit` to the running requests that use this layer. A GPU does not synchronise."""
        storage = self._slots.storage
        slots = storage.index(slots)
        mine = storage.running(slots) & storage.using(slots, self._bit)
        if self.backend == "cuda":
            edited = logits.to(torch.float32, copy=True)
            edit(edited, torch.where(mine, slots, storage.spare))
            logits.copy_(torch.where(mine[:, None], edited, logits))
        elif mine.any():
            edited = logits[mine].float()
            edit(edited, slots[mine])
            logits[mine] = edited.to(logits.dtype)
        return logits
