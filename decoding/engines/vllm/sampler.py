"""What stands in for vLLM's `Sampler`. Its host time is most of what a step costs."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams as StockParams
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from decoding.engines.vllm import log, logprobs
from decoding.engines.vllm.requests import Plan, Planner, build_decoder, leave_edits_to_stock

_BUILT_IN_PROCESSORS = 3  # bias, penalties and bad words; the server's own follow


class Sampler:
    """Draws every token. vLLM's `req_idx` is the slot.

    A request whose edits we cannot make exactly has vLLM's processors make them first. For all
    other slots those processors hold neutral parameters, so they leave the rest of a batch alone.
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
        self._neutral = StockParams()

        self._new: dict[int, Plan] = {}
        self._stock_has_writes = False
        self.stock_edits = np.zeros(states.max_num_reqs, dtype=bool)
        self._tokens = states.all_token_ids.gpu.unbind()
        self._counts = functools.cache(self._make_counts)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        # This keeps the number of log-probs and the drafter's temperature, and chooses a seed
        # that all ranks agree on.
        self.sampling_states.add_request(req_idx, sampling_params)
        self.stock.logprob_token_ids_state.add_request(req_idx, sampling_params)
        # vLLM measures memory with requests that do not exist. They take the costlier way.
        stock_edits = req_idx not in self.req_states.index_to_req_id
        for processor in self._custom:
            if processor.add_request(req_idx, sampling_params) and not stock_edits:
                stock_edits = leave_edits_to_stock("a custom logits processor")
        plan = self._new[req_idx] = self._planner.plan(sampling_params, stock_edits)
        if plan.stock_edits or self.stock_edits[req_idx]:
            for processor in self._built_in:
                processor.add_request(
                    req_idx, sampling_params if plan.stock_edits else self._neutral
                )
            self.stock_edits[req_idx] = plan.stock_edits
            self._stock_has_writes = True

    def apply_staged_writes(self) -> None:
        if self._stock_has_writes or self._custom:
            self.stock.apply_staged_writes()
            self._stock_has_writes = False
        else:
            self.stock.logprob_token_ids_state.apply_staged_writes()
            if self._speculates:
                self.sampling_states.apply_staged_writes()
        if self._new:
            self._setup(self._new)
            self._new = {}

    def _setup(self, plans: dict[int, Plan]) -> None:
        slots, states = list(plans), self.req_states
        index = np.array(slots)
        starts, ends = states.prompt_len.np[index].tolist(), states.prefill_len.np[index].tolist()
        prompts: list[Any] | None = None
        outputs: list[Any] | None = None
        if any(plan.reads_prompt for plan in plans.values()):
            prompts = [
                self._tokens[slot][:start] if plans[slot].reads_prompt else []
                for slot, start in zip(slots, starts, strict=True)
            ]
        if starts != ends:  # a request returns from preemption with its output
            outputs = [
                self._tokens[slot][start:end] if start < end else []
                for slot, start, end in zip(slots, starts, ends, strict=True)
            ]
        params = [plan.params for plan in plans.values()]
        seeds = self.sampling_states.seeds.np[index].tolist()
        self.decoder.setup(slots, params, prompts, outputs, seeds=seeds)

    def __call__(self, logits: Tensor, input_batch: Any) -> Any:
        batch, slots = input_batch, input_batch.idx_mapping
        num_nans = get_num_nans(logits) if self.stock.compute_nans else None
        num_sampled, num_rejected = self._counts(batch.num_reqs)
        if batch.has_prefill:  # a prompt that is only partly prefilled has a row, but no token
            ready = batch.seq_lens[: batch.num_reqs] >= self.req_states.prefill_len.gpu[slots]
            slots, num_sampled = torch.where(ready, slots, -1), ready.int()

        stock_edits = self.has_stock_edits(batch.idx_mapping_np)
        edited = self.edit(logits, _context(batch)) if stock_edits else logits
        step = self.decoder.forward(self.padded(edited), slots)
        tokens = step.token_ids.unsqueeze(1)

        report = None
        if dims := self.stock.get_logprobs_dims(batch.idx_mapping_np):
            if self.reports_itself(dims, stock_edits):
                report = logprobs.from_result(step, max(dims))
            else:
                report = self._stock_report(logits, step.token_ids, batch, dims)
        return SamplerOutput(tokens, report, num_nans, num_sampled, num_rejected)

    def has_stock_edits(self, slots: Any) -> bool:
        return bool(np.count_nonzero(self.stock_edits[slots]))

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

    def reports_itself(self, dims: tuple[int, int], stock_edits: bool) -> bool:
        """Whether our step has this batch's log-probs. If not, vLLM finds the raw ones."""
        mode = self.stock.logprobs_mode
        if mode == "raw_logits":
            log.once("vLLM's own code reports raw logits")
            return False
        if max(dims) > self.decoder.capacity.max_logprobs:
            log.once(f"vLLM's own code reports more than {self.decoder.capacity.max_logprobs} ids")
            return False
        return mode == "processed_logprobs" or not stock_edits

    def _stock_report(self, logits: Tensor, ids: Tensor, batch: Any, dims: tuple[int, int]) -> Any:
        return compute_topk_scores(
            logits,
            dims[0],
            ids,
            logprob_token_ids_state=self.stock.logprob_token_ids_state,
            expanded_idx_mapping=batch.expanded_idx_mapping,
            max_per_req_token_ids=dims[1],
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
