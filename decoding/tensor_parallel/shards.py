"""The decoder of one rank among several that share a vocabulary."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.decoder import DynamicDecodeLayer
from decoding.kernels.cuda.backend import CudaBackend
from decoding.kernels.cuda.exchanges import (
    MAX_RANKS,
    MAX_SHARD_CANDIDATES,
    NUCLEUS_CANDIDATES,
    Needs,
    Ranks,
)
from decoding.kernels.cuda.shards import CudaShard
from decoding.kernels.protocol import Stage
from decoding.kernels.shard_torch import TorchShard
from decoding.layers.base import BaseSamplingLayer
from decoding.layers.core import inputs
from decoding.layers.core.inputs import BatchSlots, TokenLists
from decoding.layers.lineup import default_layers
from decoding.layers.min_p import MinPLayer
from decoding.params import SamplingParams
from decoding.philox import split_seed
from decoding.result import DecodeResult, VerifyResult
from decoding.tensor_parallel.ranks import GroupRanks, gather_columns, require_alike, share_records


class ShardedDecodeLayer(DynamicDecodeLayer):
    """What `DynamicDecodeLayer(..., process_group=group)` builds: see docs/tensor-parallel.md.

    Every rank keeps all of every slot's state. Which collectives a step makes depends only on the
    calls made so far, which are the same on every rank.
    """

    def __init__(
        self,
        max_batch_size: int,
        vocab_size: int,
        vocab_size_padded: int | None = None,
        max_seq_len: int = 8192,
        device: torch.device | str | None = None,
        *,
        process_group: Any,
        gather_in_graphs: bool = False,
        fuse: bool = True,
        **others: Any,
    ) -> None:
        self._ranks = self._connect(process_group)
        device = inputs.resolve_device(device)
        self._gather_in_graphs, self._always_gathers = gather_in_graphs, not fuse
        sizes = max_batch_size, vocab_size, vocab_size_padded, max_seq_len
        try:
            super().__init__(*sizes, device, fuse=fuse, **others)
            self._build_shard()
        except Exception as error:  # the other ranks are waiting to hear from this one
            share_records(self._ranks, {"error": f"{error!s:.600}"}, device)
            raise
        self._base_seed, self._seeds_taken = self._agree(), 0
        self._slots.fresh_seeds = self._fresh_seeds
        self._needs: dict[int, Needs | None] = {}  # None for a request that needs a gather
        self._joined: list[Needs | None] = []  # those of all requests, once they are known
        self._captured = False

    def _connect(self, process_group: Any) -> Ranks:
        return GroupRanks(process_group)

    def _build_shard(self) -> None:
        size, padded = self._ranks.size, self.capacity.vocab_size_padded
        if size > MAX_RANKS:
            raise ValueError(f"process_group has {size} ranks, and at most {MAX_RANKS} can share")
        if padded % size:
            raise ValueError(
                f"vocab_size_padded={padded} must be a multiple of the {size} ranks of "
                f"process_group, such as {padded + -padded % size}"
            )
        self._width, built_in = padded // size, default_layers(self.capacity)

        def works_on_shards(layer: BaseSamplingLayer) -> bool:
            filters = layer.stage in (Stage.EARLY_FILTER, Stage.LATE_FILTER)
            return type(layer) in built_in and (isinstance(layer, MinPLayer) or not filters)

        sharded = [layer for layer in self._slots.layers if works_on_shards(layer)]
        self._unsharded = [layer for layer in self.layers if layer not in sharded]
        self._sharded_bits = sum(layer._bit for layer in sharded)
        self._edit_bits = self._slots.bits(Stage.PENALTY, Stage.EDIT)
        self._filter_bits = self._slots.bits(Stage.EARLY_FILTER, Stage.LATE_FILTER)
        backend = self._slots.backend
        self._shard: CudaShard | TorchShard
        if isinstance(backend, CudaBackend):
            self._shard = CudaShard(backend, sharded, self._ranks)
        else:
            self._shard = TorchShard(self._slots.storage, sharded, self._ranks)

    def _agree(self) -> int:
        """Compare the ranks' settings, and return the seed that rank 0 has drawn."""
        settings = {
            **self.capacity.model_dump(),
            "backend": self.backend,
            "fuse": not self._always_gathers,
            "gather_in_graphs": bool(self._gather_in_graphs),
            "layers": [f"{layer._name:.100}" for layer in self.layers],
        }
        record = {"settings": settings, "seed": self._slots.fresh_seeds(1)[0]}
        records = share_records(self._ranks, record, self.device)
        for rank, each in enumerate(records):
            if "error" in each:
                raise ValueError(f"rank {rank} could not build its decoder: {each['error']}")
        require_alike([each["settings"] for each in records])
        return int(records[0]["seed"])

    def _fresh_seeds(self, count: int) -> list[int]:
        start = self._seeds_taken + 1
        self._seeds_taken += count
        return [split_seed(self._base_seed, index) for index in range(start, start + count)]

    @property
    def workspace_size(self) -> int:
        return super().workspace_size + self._shard.workspace_size

    def warmup(self, dtype: torch.dtype) -> None:
        super().warmup(dtype)
        self._shard.warmup(dtype)

    def _needs_of(self, params: SamplingParams, uses: int) -> Needs | None:
        """What a request needs, given the bits of its layers: the host's side of `Way`."""
        if uses & ~self._sharded_bits:
            return None
        top_k, top_p = self._drawing
        k, has_p = (top_k.pack(params) or {"k": 0})["k"], bool(uses & top_p._bit)
        needs = Needs(picks=params.logprobs is not None, reported=params.logprobs or 0)
        if 0 < k <= MAX_SHARD_CANDIDATES:
            return needs._replace(num_top=k if k > 1 else 0)
        return needs._replace(
            num_top=MAX_SHARD_CANDIDATES if k else NUCLEUS_CANDIDATES * has_p,
            large_k=k > 0,
            searches_p=has_p,
            kept_masses=bool(k or has_p or uses & self._filter_bits),
            picks=True,
            edits=bool((k or has_p) and uses & self._edit_bits),
        )

    def _refuse_unsharded(self, params: SamplingParams) -> None:
        for layer in self._unsharded:
            if isinstance(params, SamplingParams) and layer.pack(params) is not None:
                raise ValueError(
                    f"this request uses {type(layer).__name__}, which needs gathered logits, and "
                    "a graph has been captured that does not gather them; build the decoder with "
                    "gather_in_graphs=True"
                )

    def setup(
        self,
        batch_slots: BatchSlots,
        params: SamplingParams | Sequence[SamplingParams],
        prompts: TokenLists | None = None,
        outputs: TokenLists | None = None,
        cum_log_probs: Sequence[float] | Tensor | None = None,
    ) -> None:
        slots = self._slots._host_slots(batch_slots, "setup")
        each = params if isinstance(params, Sequence) else [params] * len(slots)
        if self._captured:
            for request in {id(p): p for p in each}.values():
                self._refuse_unsharded(request)
        super().setup(slots, params, prompts, outputs, cum_log_probs)
        for slot, request in zip(slots, each, strict=True):
            self._needs[slot] = self._needs_of(request, self._slots._uses[slot])
        self._joined.clear()

    def release(self, batch_slots: BatchSlots) -> None:
        super().release(batch_slots)
        self._joined.clear()

    def _current_needs(self) -> Needs | None:
        """What the requests in the slots need, or None if some need a gather."""
        if not self._joined:
            each = {self._needs[slot] for slot in self._slots._live} | {Needs()}
            sharded = [needs for needs in each if needs is not None]
            joined = Needs._make(map(max, zip(*sharded, strict=True)))
            self._joined.append(None if None in each or self._always_gathers else joined)
        return self._joined[0]

    def _step_needs(self) -> Needs | None:
        """What the next step has to exchange, or None if it has to gather the logits."""
        needs = self._current_needs()
        if needs is None or not self._slots.backend.capturing():
            return needs
        # A graph serves requests that have yet to come.
        return None if self._gather_in_graphs else Needs.everything(self.capacity.max_logprobs)

    def _check_columns(self, logits: Tensor, name: str, dims: int) -> None:
        inputs.check_tensor(logits, name, dims, self.device)
        inputs.check_dtype(logits.dtype, name)
        if logits.shape[-1] != self._width:
            raise ValueError(
                f"{name} has the shape {list(logits.shape)}, but each of {self._ranks.size} ranks "
                f"passes {self._width} of the vocab_size_padded={self.capacity.vocab_size_padded} "
                "columns"
            )

    def forward(
        self,
        logits: Tensor,
        batch_slots: BatchSlots,
        token_bitmask: Tensor | None = None,
        return_probs: bool = False,
        out: DecodeResult | None = None,
    ) -> DecodeResult:
        """As `DynamicDecodeLayer.forward`, on this rank's columns and the whole `token_bitmask`."""
        shared = self._slots
        self._check_columns(logits, "logits", 2)
        rows = len(logits)
        self.capacity.require("max_rows", rows, f"a batch of {rows} rows")
        slots = shared.device_slots(batch_slots)
        inputs.check_count(rows, "logits", len(slots))
        if token_bitmask is not None:
            token_bitmask = inputs.check_bitmask(token_bitmask, rows, self.device)
        if return_probs or (needs := self._step_needs()) is None:
            whole = gather_columns(self._ranks, logits)
            return super().forward(whole, batch_slots, token_bitmask, return_probs, out)
        result = shared.result(rows, False, out)
        if self.capacity.max_beam_width > 1:  # no row is a beam, so each continues itself
            with torch.inference_mode():
                result.parents = torch.arange(rows, device=self.device, out=result.parents)
        if rows:
            self._captured |= shared.backend.capturing()
            step = self._step if token_bitmask is None else self._masked_step
            adjacent = logits if logits.stride(1) == 1 else logits.contiguous()
            watch = shared.watch(slots)
            layers = step.layers & self._sharded_bits
            self._shard.step(layers, needs, adjacent, slots, token_bitmask, result)
            if watch:
                watch.report(1)
        return result

    def verify(self, logits: Tensor, *args: Any, **kwargs: Any) -> VerifyResult:
        """As `DynamicDecodeLayer.verify`, on this rank's columns. All else spans the vocabulary."""
        self._check_columns(logits, "logits", 3)
        return super().verify(gather_columns(self._ranks, logits), *args, **kwargs)
