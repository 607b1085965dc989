"""What stands in for vLLM's `RejectionSampler`."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from decoding import VerifyResult
from decoding.engines.vllm import logprobs
from decoding.engines.vllm.requests import NO_REPORT
from decoding.engines.vllm.sampler import Sampler


class Verifier(RejectionSampler):  # type: ignore[misc]
    """vLLM's class still finds the drafts, cuts a large batch into chunks and counts rejections."""

    def __init__(self, ours: Sampler, spec_config: Any) -> None:
        device = ours.decoder.device
        super().__init__(ours.stock, spec_config, device)
        self._ours = ours
        self._draft_offsets = torch.arange(1, self.num_speculative_steps + 1, device=device)
        # What the methods that vLLM calls for each chunk know of the step.
        self._has_prefill = self._stock_edits = self._reports_itself = False
        self._step: VerifyResult | None = None

    def __call__(self, logits: Tensor, input_batch: Any, draft_logits: Any = None) -> Any:
        self._has_prefill = input_batch.has_prefill
        edits, columns = self._ours.needs(input_batch)
        self._stock_edits = edits
        self._reports_itself = columns != NO_REPORT and self._ours.reports_itself(columns, edits)
        output = super().__call__(logits, input_batch, draft_logits)
        if self._reports_itself:  # our report gives every request the same number of rows
            ids, values, ranks, *_ = output.logprobs_tensors
            starts = list(range(0, len(ranks) + 1, self.num_speculative_steps + 1))
            output.logprobs_tensors = logprobs.Report(ids, values, ranks, starts)
        return output

    def _verify(
        self,
        logits: Tensor,
        draft_logits: Any,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: Any,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ours, slots = self._ours, idx_mapping
        if self._has_prefill:  # a prompt that is only partly prefilled has a row, but no token
            lengths = pos[cu_num_logits[1:] - 1] + 1
            slots = torch.where(lengths >= ours.req_states.prefill_len.gpu[slots], slots, -1)
        if self._stock_edits:
            context = LogitsContext(
                expanded_idx_mapping=expanded_idx_mapping,
                idx_mapping=idx_mapping,
                idx_mapping_np=idx_mapping_np,
                expanded_local_pos=expanded_local_pos,
                input_ids=draft_sampled,
                pos=pos,
                seq_lens_upper_bound_np=seq_lens_upper_bound_np,
            )
            logits = ours.edit(logits, context)
        # `draft_sampled` has each row's input: a request's last token, then its drafts.
        rows = (cu_num_logits[:-1, None] + self._draft_offsets).clamp_(max=len(draft_sampled) - 1)
        step = self._step = ours.decoder.verify(
            ours.padded(logits),
            slots,
            draft_sampled[rows],
            cu_num_logits=cu_num_logits,
            draft_logits=self._after_temperature(draft_logits, idx_mapping, idx_mapping_np),
        )
        return logits, step.token_ids, step.num_tokens

    def _after_temperature(self, cache: Any, slots: Tensor, host_slots: Any) -> Tensor | None:
        """What the drafts were drawn from. Greedy requests take no account of it."""
        temperature = self.sampler.sampling_states.temperature
        if cache is None or not temperature.np[host_slots].any():
            return None
        divisors = temperature.gpu[slots]
        divisors = divisors.masked_fill_(divisors == 0, 1)[:, None, None]
        return self._ours.padded(cache.values[slots] / divisors)

    def _get_logprobs_tensors(self, *args: Any) -> Any:
        if not self._reports_itself:
            return super()._get_logprobs_tensors(*args)
        assert self._step is not None
        *_, logprobs_dims = args
        return logprobs.from_result(self._step, max(logprobs_dims))
