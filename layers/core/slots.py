"""The batch slots that some layers share, and the host's record of them."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.cuda.backend import CudaBackend
from decoding.kernels.jit import runtime
from decoding.kernels.layout import Layout
from decoding.kernels.portable.backend import TorchBackend
from decoding.kernels.protocol import (
    Backend,
    DrawOptions,
    LogprobsMode,
    PackedRequest,
    Stage,
    TokenRows,
)
from decoding.kernels.storage import CORE_FIELDS, CORE_TABLES, Storage
from decoding.layers.core import inputs
from decoding.layers.core.inputs import BatchSlots, TokenLists
from decoding.layers.core.observers import Watch
from decoding.params import FLOAT32_MAX, SamplingParams
from decoding.philox import signed
from decoding.result import DecodeResult

if TYPE_CHECKING:
    from decoding.layers.base import BaseSamplingLayer

_MAX_LAYERS = 31  # each has a bit of an int32
_MODES = {mode.name.lower(): mode for mode in LogprobsMode}


class Slots:
    """Checks each call, and hands it to a back end. Layers join first; then `allocate` runs."""

    storage: Storage
    backend: Backend

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.layers: list[BaseSamplingLayer] = []
        self.layout = Layout()
        self._core = self.layout.add("core", CORE_FIELDS, CORE_TABLES)
        self.fresh_seeds = _fresh_seeds  # ranks that share a vocabulary replace it
        self._live: set[int] = set()
        self._seeds: dict[int, int] = {}
        self._uses: dict[int, int] = {}
        self._in_use: int | None = 0
        self._last_list: tuple[list[int], Tensor] | None = None

    def join(self, layer: "BaseSamplingLayer") -> int:
        """Make room for a layer, and return its bit."""
        if len(self.layers) == _MAX_LAYERS:
            raise ValueError(f"a decoder holds at most {_MAX_LAYERS} layers, its own included")
        self.layout.add(layer._name, layer.fields, layer.tables())
        self.layers.append(layer)
        return 1 << len(self.layers) - 1

    def allocate(self) -> None:
        kernels = runtime.runtime_for(self.device)
        in_torch = [layer for layer in self.layers if not (kernels and layer._source)]
        self._observers = [x for x in in_torch if x._defines("observe") or x._defines("reset")]
        self.storage = Storage(self.capacity, self.layout, self.device, bool(kernels and in_torch))
        self._packers = [(x.pack, x._bit, self.layout.sections[x._name].pack) for x in self.layers]
        if kernels:
            self.backend = CudaBackend(kernels, self.storage, self.layers)
        else:
            self.backend = TorchBackend(self.storage, self.layers)

    @property
    def observed(self) -> bool:
        """Whether any layer keeps state in torch."""
        return bool(self._observers)

    def bits(self, *stages: Stage) -> int:
        """The bits of the layers of these stages."""
        return sum(layer._bit for layer in self.layers if layer.stage in stages)

    def wanted(self) -> int:
        """The bits of the layers that some request uses; under graph capture, of all layers."""
        if self.backend.capturing():
            return (1 << len(self.layers)) - 1
        if self._in_use is None:
            self._in_use = functools.reduce(operator.or_, self._uses.values(), 0)
        return self._in_use

    def watch(self, slots: Tensor) -> Watch | None:
        """Call before a change to these slots' tokens; `report` on the result after it."""
        if not self._observers:
            return None
        wanted = self.wanted()
        layers = [layer for layer in self._observers if layer._bit & wanted]
        return Watch(self.storage, layers, slots, self.backend.name == "cuda") if layers else None

    def _refuse_capture(self, what: str) -> None:
        if self.backend.capturing():
            raise ValueError(f"{what} cannot be captured in a graph")

    def device_slots(self, batch_slots: BatchSlots) -> Tensor:
        """The slots of a batch as a tensor. Those from the host must be in use, or -1."""
        if isinstance(batch_slots, Tensor) and not (
            batch_slots.is_cpu and self.device.type != "cpu"
        ):
            inputs.check_tensor(batch_slots, "batch_slots", 1, self.device)
            if batch_slots.dtype in (torch.int32, torch.int64):
                return batch_slots
            inputs.check_integers(batch_slots, "batch_slots")
            return batch_slots.long()
        self._refuse_capture("batch_slots from the host (pass a tensor on the device instead)")
        slots = inputs.integer_list(batch_slots, "batch_slots")
        if self._last_list is None or self._last_list[0] != slots:
            inputs.check_slots(slots, self.capacity.max_batch_size, self._live, may_skip=True)
            if len(slots) > self.capacity.max_batch_size:
                self.capacity.require("max_rows", len(slots), f"a batch of {len(slots)} rows")
            self._last_list = slots, self.backend.slot_tensor(slots)
        return self._last_list[1]

    def _host_slots(self, batch_slots: BatchSlots, call: str) -> list[int]:
        self._refuse_capture(call)
        slots = inputs.integer_list(batch_slots, "batch_slots")
        inputs.check_slots(slots, self.capacity.max_batch_size, None, may_skip=False)
        return slots

    def live_slot(self, slot: int) -> int:
        slots = inputs.integer_list([slot], "slot")
        inputs.check_slots(slots, self.capacity.max_batch_size, self._live, may_skip=False)
        return slots[0]

    def _pack(self, params: SamplingParams) -> tuple[PackedRequest, int]:
        """A request but for its core, and the bits of the layers that it uses."""
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must hold SamplingParams, not {type(params).__name__}")
        if params.logprobs:
            self.capacity.require("max_logprobs", params.logprobs, f"logprobs={params.logprobs}")
        request, uses = PackedRequest(bytearray(self.layout.state_bytes), []), 0
        for values_of, bit, pack in self._packers:
            if (values := values_of(params)) is not None:
                pack(values, request)
                uses |= bit
        return request, uses

    def _check_room(self, prompts: TokenRows, outputs: TokenRows | None) -> None:
        generated = outputs.lengths() if outputs else [0] * (len(prompts.bounds) - 1)
        for prompt, output in zip(prompts.lengths(), generated, strict=True):
            if prompt + max(output, 1) > self.capacity.max_seq_len:
                what = f"a prompt of {prompt} tokens with {max(output, 1)} of output"
                self.capacity.require("max_seq_len", prompt + max(output, 1), what)

    def _sums(self, sums: Sequence[float] | Tensor | None, slots: int) -> list[float] | Tensor:
        """`cum_log_probs` as numbers, or as a tensor if they are on the device."""
        if sums is None:
            return [0.0] * slots
        inputs.check_count(len(sums), "cum_log_probs", slots)
        if isinstance(sums, Tensor) and not sums.is_cpu:
            inputs.check_tensor(sums, "cum_log_probs", 1, self.device)
            return sums.detach().float()
        values = [float(value) for value in sums]
        for value in values:
            if value > FLOAT32_MAX or -math.inf < value < -FLOAT32_MAX:
                raise ValueError(f"cum_log_probs must be sums of log-probs in float32, not {value}")
        return values

    def setup(
        self,
        batch_slots: BatchSlots,
        params: SamplingParams | Sequence[SamplingParams],
        prompts: TokenLists | None,
        outputs: TokenLists | None,
        cum_log_probs: Sequence[float] | Tensor | None,
    ) -> None:
        slots = self._host_slots(batch_slots, "setup")
        count, capacity = len(slots), self.capacity
        each = params if isinstance(params, Sequence) else [params] * count
        inputs.check_count(len(each), "params", count)
        packed = {key: self._pack(p) for key, p in {id(p): p for p in each}.items()}
        prompt_rows = inputs.token_rows(prompts, "prompts", count, capacity, self.device)
        output_rows = None
        if outputs is not None:
            output_rows = inputs.token_rows(outputs, "outputs", count, capacity, self.device)
        self._check_room(prompt_rows, output_rows)
        sums = self._sums(cum_log_probs, count)
        if not slots:
            return

        # Nothing below fails on bad input, so a refused call has changed nothing.
        unseeded = sum(p.seed is None for p in each)
        fresh = iter(self.fresh_seeds(unseeded) if unseeded else ())
        requests, lengths = [], prompt_rows.lengths()
        for row, (slot, p) in enumerate(zip(slots, each, strict=True)):
            shared, self._uses[slot] = packed[id(p)]
            seed = self._seeds[slot] = next(fresh) if p.seed is None else p.seed
            core = {
                "seed": signed(seed),
                "live": 1,
                "uses": self._uses[slot],
                "prompt_length": lengths[row],
                "logprobs": -1 if p.logprobs is None else p.logprobs,
                "logprobs_mode": _MODES[p.logprobs_mode],
                "cum_log_prob": sums[row] if isinstance(sums, list) else 0.0,
            }
            requests.append(PackedRequest(shared.state.copy(), shared.tables))
            self._core.pack(core, requests[-1])
        self._live.update(slots)
        self._in_use = None
        self.backend.admit(slots, requests, prompt_rows)
        if self._observers or output_rows or isinstance(sums, Tensor):
            self._resume(self.device_slots(slots), max(lengths), output_rows, sums)

    def _resume(
        self, slots: Tensor, longest: int, outputs: TokenRows | None, sums: list[float] | Tensor
    ) -> None:
        if watch := self.watch(slots):
            watch.report(longest, prompt=True)
        if isinstance(sums, Tensor):
            self.storage.core.cum_log_prob.index_copy_(0, slots.long(), sums)
        if outputs and outputs.bounds[-1]:
            self._append(slots, outputs, resumes=True)

    def _append(self, slots: Tensor, tokens: TokenRows | Tensor, resumes: bool = False) -> None:
        watch = self.watch(slots)
        self.backend.append(slots, tokens, resumes)
        if watch:
            watch.report(tokens.shape[1] if isinstance(tokens, Tensor) else max(tokens.lengths()))

    def append(self, batch_slots: BatchSlots, tokens: Any) -> None:
        slots = self.device_slots(batch_slots)
        rows: TokenRows | Tensor
        if isinstance(tokens, Tensor):
            inputs.check_integers(tokens, "tokens")
            if tokens.dim() not in (1, 2):
                raise ValueError(
                    f"tokens must have the shape [B] or [B, n], not {list(tokens.shape)}"
                )
            inputs.check_count(len(tokens), "tokens", len(slots))
            rows = (tokens if tokens.dim() == 2 else tokens[:, None]).long()
            on_host = rows.device != self.device
            if on_host:
                inputs.check_ids(rows.clamp(min=0), "tokens", self.capacity, self.device)
        else:
            if not hasattr(tokens, "__len__"):
                raise TypeError(f"tokens must hold a token or a list for each slot, not {tokens!r}")
            lists = [
                row if getattr(row, "ndim", hasattr(row, "__len__")) else [row] for row in tokens
            ]
            rows = inputs.token_rows(lists, "tokens", len(slots), self.capacity, self.device)
            on_host = True
        if on_host:
            self._refuse_capture("tokens from the host (pass a tensor on the device instead)")
        if len(slots):
            self._append(slots, rows)

    def rewind(self, batch_slots: BatchSlots, n: int | Sequence[int] | Tensor) -> None:
        slots = self.device_slots(batch_slots)
        most = self.capacity.max_seq_len
        if isinstance(n, Tensor) and n.device == self.device:
            inputs.check_integers(n, "n")
            counts = n.long().expand(len(slots)) if n.dim() == 0 else n.long()
            inputs.check_tensor(counts, "n", 1, self.device)
        else:
            each = bool(getattr(n, "ndim", hasattr(n, "__len__")))
            values = inputs.integer_list(n if each else [n], "n")
            for value in values:
                if not 0 <= value <= most:
                    raise ValueError(f"n must be from 0 to max_seq_len={most}, not {value}")
            most = max(values, default=0)
            if each:
                self._refuse_capture("n from the host (pass a tensor on the device instead)")
                counts = torch.tensor(values, dtype=torch.int64, device="cpu")
            else:
                counts = torch.full((len(slots),), most, dtype=torch.int64, device=self.device)
        inputs.check_count(len(counts), "n", len(slots))
        if len(slots):
            watch = self.watch(slots)
            self.backend.rewind(slots, counts)
            if watch:
                watch.report(most, taken_back=True)

    def release(self, batch_slots: BatchSlots) -> None:
        slots = self._host_slots(batch_slots, "release")
        if slots:
            self.backend.release(self.device_slots(slots))
        self._live.difference_update(slots)
        for slot in slots:
            del self._uses[slot]
        self._in_use = self._last_list = None

    def output_ids(self, slot: int) -> list[int]:
        slot, core = self.live_slot(slot), self.storage.core
        return self.storage.tokens[
            slot, int(core.prompt_length[slot]) : int(core.length[slot])
        ].tolist()

    def seed(self, slot: int) -> int:
        return self._seeds[self.live_slot(slot)]

    def batch(self, logits: Tensor, batch_slots: BatchSlots) -> Tensor:
        """Check a step's logits and slots, and return the slots as a tensor."""
        rows = inputs.check_logits(logits, self.capacity, self.device)
        slots = self.device_slots(batch_slots)
        inputs.check_count(rows, "logits", slots.shape[0])
        return slots

    def result(self, rows: int, return_probs: bool, out: DecodeResult | None) -> DecodeResult:
        """A new result, or `out` once it is checked."""
        shape = rows, self.capacity.max_logprobs
        if out is None:
            out = DecodeResult(*shape, self.device)
            if not return_probs:
                return out
        elif not isinstance(out, DecodeResult):
            raise TypeError(f"out must be the result of an earlier step, not {type(out).__name__}")
        elif out._shape != shape or out._buffer.device != self.device:
            raise ValueError(
                f"out has (rows, max_logprobs) = {out._shape} on {out._buffer.device}, but this "
                f"step needs {shape} on {self.device}"
            )
        size = rows, self.capacity.vocab_size
        if not return_probs:
            out.probs = None
        elif out.probs is None or out.probs.shape != size:
            out.probs = torch.empty(size, dtype=torch.float32, device=self.device)
        return out

    def draw(
        self,
        draw: DrawOptions,
        logits: Tensor,
        slots: Tensor,
        result: DecodeResult,
        bitmask: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> None:
        """`Backend.draw`, and the report of its tokens."""
        watch = self.watch(slots)
        self.backend.draw(draw, logits, slots, result, bitmask, reference)
        if watch:
            watch.report(1)


def _fresh_seeds(count: int) -> list[int]:
    seeds = torch.randint(-(2**63), 2**63 - 1, (count,), dtype=torch.int64, device="cpu")
    return seeds.tolist()
