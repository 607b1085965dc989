"""What stands in for vLLM's `Sampler`. Its host time is most of what a step costs."""

import functools
import math
import random
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams as StockParams
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from decoding.engines.vllm import log, logprobs
from decoding.engines.vllm.requests import (
    NO_REPORT,
    Plan,
    Planner,
    build_decoder,
    leave_edits_to_stock,
)

_BUILT_IN_PROCESSORS = 3  # bias, penalties and bad words; the server's own follow


class Sampler:
    """Draws every token. vLLM's `req_idx` is the slot.

    A request whose edits we cannot make exactly has vLLM's processors make them first. For all
    other slots those processors hold neutral parameters, so they leave the rest of a batch alone.

    The host's records are plain Python. Between two calls the engine evicts this code from the
    CPU's caches, and then one call of numpy costs as much as a loop over hundreds of rows.
    """

    def __init__(self, stock: Any, config: Any) -> None:
        self.stock = stock
        self.req_states = states = stock.req_states
        # The model runner reads these in each step.
        self.penalties_state, self.sampling_states = stock.penalties_state, stock.sampling_states

        self.decoder = build_decoder(config, states.max_num_reqs, states.device)
        for dtype in {config.model_config.head_dtype, torch.float32}:  # stock edits are in float32
            self.decoder.warmup(dtype)
        self._vocab_size = self.decoder.capacity.vocab_size
        self._planner = Planner(self.decoder, stock.logprobs_mode)
        self._speculates = config.speculative_config is not None
        self._custom = stock.logits_processors[_BUILT_IN_PROCESSORS:]
        self._built_in = stock.logits_processors[:_BUILT_IN_PROCESSORS]
        self._built_in.append(stock.thinking_budget_state)
        self._reporting = stock.sampling_states, stock.logprob_token_ids_state
        self._neutral = StockParams()
        # The ranks of one model admit the same requests in order, and so draw the same seeds.
        replica = config.parallel_config.data_parallel_index
        self._seeds = random.Random(f"{config.model_config.seed} {replica}")

        self.stock_edits: set[int] = set()
        self._columns = [NO_REPORT] * states.max_num_reqs
        self._new: dict[int, tuple[Plan, int]] = {}
        self._staged: dict[int, Any] = {}  # by id
        self._untold: dict[int, Any] = {}  # by slot: requests that `_reporting` does not know yet
        self._tokens = states.all_token_ids.gpu.unbind()
        self._prompt_lengths = memoryview(states.prompt_len.np)
        self._prefill_lengths = memoryview(states.prefill_len.np)
        self._counts = functools.cache(self._make_counts)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        slot, request = req_idx, sampling_params
        # vLLM measures memory with requests that do not exist. They take the costlier way.
        stock_edits = slot not in self.req_states.index_to_req_id
        if self._custom and self._stage(self._custom, slot, request) and not stock_edits:
            stock_edits = leave_edits_to_stock("a custom logits processor")
        plan = self._planner.plan(request, stock_edits)
        seed = self._seeds.getrandbits(63) if request.seed is None else request.seed
        self._new[slot] = plan, seed

        if plan.stock_edits:
            self._stage(self._built_in, slot, request)
            self.stock_edits.add(slot)
        elif slot in self.stock_edits:
            self._stage(self._built_in, slot, self._neutral)
            self.stock_edits.remove(slot)
        self._columns[slot] = plan.columns
        if self._speculates:  # vLLM's drafters read these in each step
            self._stage(self._reporting, slot, request)
        else:
            self._untold[slot] = request

    def _stage(self, parts: Iterable[Any], slot: int, request: Any) -> bool:
        """Tell parts of the stock sampler of a request. Return whether any will edit its logits."""
        edits = False
        for part in parts:
            self._staged[id(part)] = part
            edits |= bool(part.add_request(slot, request))
        return edits

    def _apply_staged(self) -> None:
        for part in self._staged.values():
            part.apply_staged_writes()
        self._staged.clear()

    def apply_staged_writes(self) -> None:
        self._apply_staged()
        if not self._new:
            return
        slots = list(self._new)
        plans, seeds = zip(*self._new.values(), strict=True)
        self._new.clear()
        starts = [self._prompt_lengths[slot] for slot in slots]
        ends = [self._prefill_lengths[slot] for slot in slots]
        prompts = outputs = None
        if any(plan.reads_prompt for plan in plans):
            read = [n if plan.reads_prompt else 0 for plan, n in zip(plans, starts, strict=True)]
            prompts = self._history(slots, [0] * len(slots), read)
        if starts != ends:  # a request returns from preemption with its output
            outputs = self._history(slots, starts, ends)
        self.decoder.setup(slots, [plan.params for plan in plans], prompts, outputs, seeds=seeds)

    def _history(self, slots: list[int], starts: list[int], ends: list[int]) -> list[Any]:
        """Each slot's tokens between two positions, which are on the device already."""
        return [
            self._tokens[slot][start:end] if start < end else []
            for slot, start, end in zip(slots, starts, ends, strict=True)
        ]

    def __call__(self, logits: Tensor, input_batch: Any) -> Any:
        batch, slots = input_batch, input_batch.idx_mapping
        num_nans = get_num_nans(logits) if self.stock.compute_nans else None
        num_sampled, num_rejected = self._counts(batch.num_reqs)
        if batch.has_prefill:  # a prompt that is only partly prefilled has a row, but no token
            ready = batch.seq_lens[: batch.num_reqs] >= self.req_states.prefill_len.gpu[slots]
            slots, num_sampled = torch.where(ready, slots, -1), ready.int()

        stock_edits, columns = self.needs(batch)
        edited = self.edit(logits, _context(batch)) if stock_edits else logits
        step = self.decoder.forward(self.padded(edited), slots)

        if columns == NO_REPORT:
            report = None
        elif self.reports_itself(columns, stock_edits):
            report = logprobs.from_result(step, columns)
        else:
            report = self._stock_report(logits, step.token_ids, batch)
        tokens = step.token_ids.unsqueeze(1)
        return SamplerOutput(tokens, report, num_nans, num_sampled, num_rejected)

    def needs(self, batch: Any) -> tuple[bool, int]:
        """Whether vLLM edits any row of a batch, and the columns of its widest report."""
        slots = batch.idx_mapping_np.tolist()
        return not self.stock_edits.isdisjoint(slots), max(map(self._columns.__getitem__, slots))

    def edit(self, logits: Tensor, context: Any) -> Tensor:
        """A copy of the logits after all that vLLM does before the temperature."""
        logits = logits.to(torch.float32, copy=True)
        for processor in self.stock.logits_processors:
            logits = processor.apply(logits, context)
        self.stock.thinking_budget_state.apply(logits, context)
        return logits

    def padded(self, logits: Tensor) -> Tensor:
        """Some models have fewer logits than their config has tokens."""
        if missing := self._vocab_size - logits.shape[-1]:
            return torch.nn.functional.pad(logits, (0, missing), value=-math.inf)
        return logits

    def reports_itself(self, columns: int, stock_edits: bool) -> bool:
        """Whether our step has this batch's log-probs. If not, vLLM finds the raw ones."""
        mode = self.stock.logprobs_mode
        if mode == "raw_logits":
            log.once("vLLM's own code reports raw logits")
            return False
        if columns > self.decoder.capacity.max_logprobs:
            log.once(f"vLLM's own code reports more than {self.decoder.capacity.max_logprobs} ids")
            return False
        return mode == "processed_logprobs" or not stock_edits

    def _stock_report(self, logits: Tensor, ids: Tensor, batch: Any) -> Any:
        for slot, request in self._untold.items():
            self._stage(self._reporting, slot, request)
        self._untold.clear()
        self._apply_staged()
        best, given = self.stock.get_logprobs_dims(batch.idx_mapping_np)
        return compute_topk_scores(
            logits,
            best,
            ids,
            logprob_token_ids_state=self.stock.logprob_token_ids_state,
            expanded_idx_mapping=batch.expanded_idx_mapping,
            max_per_req_token_ids=given,
            logits_mode=self.stock.logprobs_mode == "raw_logits",
        )

    def _make_counts(self, rows: int) -> tuple[Tensor, Tensor]:
        """`num_sampled` and `num_rejected` of a decode step, which vLLM only reads."""
        ones = torch.ones(rows, dtype=torch.int32, device=self.decoder.device)
        return ones, torch.zeros_like(ones)


def _context(batch: Any) -> Any:
    return LogitsContext(
        expanded_idx_mapping=batch.expanded_idx_mapping,
        idx_mapping=batch.idx_mapping,
        idx_mapping_np=batch.idx_mapping_np,
        expanded_local_pos=batch.expanded_local_pos,
        input_ids=batch.input_ids[batch.logits_indices],
        pos=batch.positions[batch.logits_indices],
        seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
    )
