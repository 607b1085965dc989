"""One rank's side of a decoder whose vocabulary is split: see docs/tensor-parallel.md."""

import itertools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from decoding.kernels.backends import shard_for
from decoding.kernels.cuda.exchanges import (
    MAX_RANKS,
    MAX_SHARD_CANDIDATES,
    NUCLEUS_CANDIDATES,
    Needs,
)
from decoding.kernels.interfaces import Ranks
from decoding.kernels.protocol import Stage
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.core.requests import Admission, Request, RequestHooks
from decoding.layers.core.slots import Slots
from decoding.layers.core.steps import StepChecks
from decoding.layers.top_k import top_k_of
from decoding.layers.top_p import has_top_p
from decoding.params import SamplingParams
from decoding.philox import split_seed
from decoding.result import DecodeResult
from decoding.tensor_parallel.ranks import gather_columns, require_alike, share_records


class _ShardChecks(StepChecks):
    """For logits that are one rank's columns."""

    def __init__(self, slots: Slots, layers: int, ranks: int) -> None:
        super().__init__(slots, layers)
        self._ranks, self._padded = ranks, slots.capacity.vocab_size_padded

    def check_columns(self, logits: Tensor) -> None:
        if logits.shape[-1] != (width := self._padded // self._ranks):
            raise ValueError(
                f"logits has the shape {list(logits.shape)}, but each of {self._ranks} ranks "
                f"passes {width} of the vocab_size_padded={self._padded} columns"
            )


class Shards(RequestHooks):
    """Draws from this rank's columns where it can, and gathers whole rows where it cannot.

    Every rank keeps all of every slot's state. Which collectives a step makes depends only on the
    calls made so far, which are the same on every rank.
    """

    def __init__(self, slots: Slots, ranks: Ranks, fuse: bool, gather_in_graphs: bool) -> None:
        size, padded = ranks.size, slots.capacity.vocab_size_padded
        if size > MAX_RANKS:
            raise ValueError(f"process_group has {size} ranks, and at most {MAX_RANKS} can share")
        if padded % size:
            raise ValueError(
                f"vocab_size_padded={padded} must be a multiple of the {size} ranks of "
                f"process_group, such as {padded + -padded % size}"
            )
        self.ranks, self._slots = ranks, slots
        self._fuse, self._gather_in_graphs = bool(fuse), bool(gather_in_graphs)
        self._shardable = sum(member.spec.bit for member in slots.members if member.spec.shardable)
        self._checks = _ShardChecks(slots, self._shardable, size)
        self._shard = shard_for(slots.backend, ranks) if fuse else None
        self.workspace_size = self._shard.workspace_size if self._shard else 0
        self.serves_later_requests: Callable[[], bool] = slots.backend.capturing
        """Whether the next step must be ready for requests that have yet to come."""
        self._needs: dict[int, Needs | None] = {}  # by slot; None for a request that needs a gather
        self._joined: list[Needs | None] = []  # those of all requests, once they are known
        self._captured = False
        slots.hooks.append(weakref.proxy(self))

    def agree(self) -> None:
        """Compare the ranks' settings, and take all later seeds from one that rank 0 draws."""
        slots = self._slots
        settings = {
            **slots.capacity.model_dump(),
            "backend": slots.backend.name,
            "fuse": self._fuse,
            "gather_in_graphs": self._gather_in_graphs,
            "layers": [f"{member.spec.name:.80}" for member in slots.members],
        }
        record = {"settings": settings, "seed": slots.fresh_seeds(1)[0]}
        records = share_records(self.ranks, record, slots.device)
        for rank, each in enumerate(records):
            if "error" in each:
                raise ValueError(f"rank {rank} could not build its decoder: {each['error']}")
        require_alike([each["settings"] for each in records])
        seeds = (split_seed(records[0]["seed"], index) for index in itertools.count(1))
        slots.fresh_seeds = lambda count: list(itertools.islice(seeds, count))

    def warmup(self, dtype: torch.dtype) -> None:
        if self._shard:
            self._shard.load(dtype)

    def _obstacle(self, params: SamplingParams, uses: int) -> str | None:
        """What a request uses that needs whole rows, if anything."""
        k = top_k_of(params, self._slots.capacity.vocab_size)
        if params.top_p_joint and k > 1 and has_top_p(params):
            return "top_p_joint"
        members = (x for x in self._slots.members if x.spec.bit & uses & ~self._shardable)
        return next((member.layer.__class__.__name__ for member in members), None)

    def check(self, params: SamplingParams, uses: int) -> None:
        if self._captured and (obstacle := self._obstacle(params, uses)):
            raise ValueError(
                f"this request uses {obstacle}, which needs gathered logits, and a graph has been "
                "captured that does not gather them; build the decoder with gather_in_graphs=True"
            )

    def _needs_of(self, request: Request) -> Needs | None:
        """The host's side of `Way` in shard/messages.cuh."""
        params, uses, bits = request.params, request.uses, self._slots.bits
        if self._obstacle(params, uses):
            return None
        k, has_p = top_k_of(params, self._slots.capacity.vocab_size), has_top_p(params)
        needs = Needs(picks=params.logprobs is not None, reported=params.logprobs or 0)
        if 0 < k <= MAX_SHARD_CANDIDATES:
            return needs._replace(num_top=k if k > 1 else 0)
        return needs._replace(
            num_top=MAX_SHARD_CANDIDATES if k else NUCLEUS_CANDIDATES if has_p else 0,
            large_k=k > 0,
            searches_p=has_p,
            kept_masses=bool(k or has_p or uses & bits(Stage.EARLY_FILTER, Stage.LATE_FILTER)),
            picks=True,
            edits=bool((k or has_p) and uses & bits(Stage.PENALTY, Stage.EDIT, Stage.FORCE)),
        )

    def admit(self, admission: Admission) -> Callable[[], None]:
        def record() -> None:
            self._needs.update(
                {slot: self._needs_of(self._slots.requests[slot]) for slot in admission.slots}
            )
            self._joined.clear()

        return record

    def released(self, slots: list[int]) -> None:
        for slot in slots:
            del self._needs[slot]
        self._joined.clear()

    def needs(self) -> Needs | None:
        """What the next step has to exchange, or None if it has to gather the logits."""
        if not self._joined:
            each = {*self._needs.values(), Needs()}
            joined = Needs._make(map(max, zip(*filter(None, each), strict=True)))
            self._joined.append(joined if self._shard and None not in each else None)
        if self._joined[0] is None or not self.serves_later_requests():
            return self._joined[0]
        return (
            None if self._gather_in_graphs else Needs.everything(self._slots.capacity.max_logprobs)
        )

    def gather(self, logits: Tensor, batch_slots: BatchSlots, bitmask: Tensor | None) -> Tensor:
        """A step's whole rows, from every rank's columns. Bad input makes no collective."""
        self._checks.check(logits, batch_slots, bitmask)
        return gather_columns(self.ranks, logits)

    def gather_drafts(self, logits: Tensor, flat: bool) -> Tensor:
        """The same for a verification."""
        self._checks.check_logits(logits, 2 if flat else 3)
        return gather_columns(self.ranks, logits)

    def forward(
        self,
        needs: Needs,
        logits: Tensor,
        batch_slots: BatchSlots,
        bitmask: Tensor | None,
        out: DecodeResult | None,
    ) -> DecodeResult:
        """A step without a gather."""
        assert self._shard
        step = self._checks.check_draw(logits, batch_slots, bitmask, False, out)
        if self._slots.capacity.max_beam_width > 1:  # a beam would have needed the gather
            step.result._make_parents(themselves=True)
        if len(logits):
            self._captured |= self.serves_later_requests()
            with self._slots.changing(step.slots, 1):
                self._shard.draw(step, needs)
        return step.result
