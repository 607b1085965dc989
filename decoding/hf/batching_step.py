"""Continuous batching: the decoder's step, after each batch of the model.

The step is no part of what transformers compiles or captures. That only hands the scores over,
and the decoder then runs on the same stream. So it waits for nothing, runs once for each batch,
and can be replaced by a larger one at any time.
"""

import contextlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decoding.hf import decoder_cache as decoders
from decoding.params import SamplingParams
from decoding.result import FinishReason

_FIRST_SIZES = {"max_batch_size": 16, "max_seq_len": 8192}

_Outcome = tuple[Any, Tensor, dict[str, Exception]]
"""A batch, the finish reason of each of its new tokens, and why some requests were refused."""
_NO_OUTCOME: _Outcome = (None, torch.empty(0), {})


@dataclass
class _Request:
    state: Any
    slot: int
    length: int
    """The tokens in the slot, with those that the host has not yet seen."""


class _Slots:
    """transformers has no slots, and tells of no request's end; its scheduler shows who is left."""

    def __init__(
        self, scheduler: Any, params_of: Callable[..., SamplingParams], scores: Tensor
    ) -> None:
        self._scheduler, self._params_of = scheduler, params_of
        self._sizes = dict(_FIRST_SIZES)
        self.decoder = decoders.build(scores.shape[1], scores.device, self._sizes)
        self._requests: dict[str, _Request] = {}
        self._free = list(range(self.decoder.capacity.max_batch_size))
        # transformers has just seeded torch, and alike on all ranks that share a model.
        self._seeds = random.Random(torch.initial_seed())

    def _drop_departed(self) -> None:
        for name, request in list(self._requests.items()):
            if self._scheduler.active_requests.get(name) is not request.state:
                self._free.append(self._requests.pop(name).slot)

    def _make_room(self, needs: dict[str, int]) -> None:
        """Move the requests to a larger decoder if need be. Only that waits for the device."""
        old = self.decoder
        if decoders.is_enough(old, needs):
            return
        sizes = self._sizes | {name: max(n, self._sizes.get(name, 0)) for name, n in needs.items()}
        new = decoders.build(old.capacity.vocab_size, old.device, sizes)
        self._drop_departed()
        slots = [request.slot for request in self._requests.values()]
        new.restore(slots, old.export(slots))
        self._free += range(old.capacity.max_batch_size, new.capacity.max_batch_size)
        self.decoder, self._sizes = new, sizes

    def _set_up(self, states: Sequence[Any]) -> None:
        """Start or resume all these requests, or none of them."""
        vocab = self.decoder.capacity.vocab_size
        params = [self._params_of(state, vocab, self._seeds.getrandbits(64)) for state in states]
        if len(self._free) < len(states):
            self._drop_departed()
        needs = {"max_batch_size": len(self._requests) + len(states)}
        needs["max_seq_len"] = max(state.position_offset for state in states) + 2
        self._make_room(needs | decoders.needs_of(params))
        slots, prompts, outputs = self._free[-len(states) :], [], []
        for state in states:
            tokens = [int(token) for token in (*state.initial_tokens, *state.generated_tokens)]
            # Preemption moves the output into `initial_tokens`.
            split = state._true_initial_tokens or len(state.initial_tokens)
            prompts.append(tokens[:split])
            outputs.append(tokens[split:])
        self.decoder.setup(slots, params, prompts, outputs)
        del self._free[-len(states) :]
        for state, slot in zip(states, slots, strict=True):
            self._requests[state.request_id] = _Request(state, slot, state.position_offset)

    def _is_current(self, state: Any) -> bool:
        """Whether a slot holds just this request's tokens. Preemption may discard one in flight."""
        request = self._requests.get(state.request_id)
        if request and (request.state is not state or request.length != state.position_offset):
            self._free.append(self._requests.pop(state.request_id).slot)
        return state.request_id in self._requests

    def for_step(self, states: Sequence[Any]) -> tuple[list[int], dict[str, Exception]]:
        """The slot of each request that is to gain a token, and why some have none."""
        errors: dict[str, Exception] = {}
        if new := [state for state in states if not self._is_current(state)]:
            try:
                self._set_up(new)
            except ValueError:
                for state in new:
                    try:
                        self._set_up([state])
                    except ValueError as error:
                        errors[state.request_id] = error
        slots, longest = [], 0
        for state in states:
            request = self._requests.get(state.request_id)
            slots.append(request.slot if request else -1)
            if request:
                request.length += 1
                longest = max(longest, request.length)
        self._make_room({"max_seq_len": longest + 1})  # a full slot would end its request
        return slots, errors

    def failure(self, state: Any) -> Exception:
        """Why a request has finished with `ERROR`, unless it has been preempted since."""
        request = self._requests.get(state.request_id)
        cause = self.decoder.error(request.slot) if request else None
        return RuntimeError("no token could be chosen" + (f": {cause}" if cause else ""))


class Sampler:
    """Attaches itself to a `ContinuousBatchProcessor`, and lives as long as that does."""

    def __init__(self, processor: Any, params_of: Callable[..., SamplingParams]) -> None:
        self._processor, self._params_of = processor, params_of
        runner, io = self._runner, self._io = processor.model_runner, processor.inputs_and_outputs
        self._compute_batch, self._read_batch = runner.compute_batch, io.prepare_batch_update
        runner._sample, runner.compute_batch = self._hand_over, self._step
        io.prepare_batch_update = self._read
        self._slots: _Slots | None = None
        self._scores = torch.empty(0)
        self._is_static = False
        # For each of the engine's one or two sets of buffers, what its last step has to tell.
        self._outcomes: dict[int, _Outcome] = {}

    def _hand_over(self, scores: Tensor, output_ids: Tensor) -> None:
        if self._is_static:
            self._scores[: scores.shape[1]].copy_(scores[0])
        else:
            self._scores = scores[0]

    def _on_stream(self) -> contextlib.AbstractContextManager[Any]:
        stream = self._io.compute_stream
        return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)

    def _make_static(self, model: Any, batch_data: dict[str, Any]) -> None:
        """Graphs need one address for the scores. Only a run of the model tells their width."""
        if self._runner.supports_logits_to_keep(model):
            batch_data = batch_data | {"logits_to_keep": batch_data["logits_indices"]}
        pool = self._runner.mem_pool  # where the engine has left room for a batch
        with contextlib.nullcontext() if pool is None else torch.cuda.use_mem_pool(pool):
            self._runner._forward_process_and_sample(model, batch_data, *self._io.get_cb_kwargs())
        rows = self._runner.cb_config.max_requests_per_batch
        with torch.inference_mode(False):
            shape, device = (rows, self._scores.shape[1]), self._scores.device
            self._scores = torch.empty(shape, dtype=torch.float32, device=device)
        self._is_static = True

    def _host_io(self) -> Any:
        io = self._io
        return io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io

    def _step(self, model: Any, batch_data: dict[str, Any]) -> None:
        if self._runner.pad_inputs and not self._is_static:
            with self._on_stream():
                self._make_static(model, batch_data)
        self._compute_batch(model, batch_data)
        scheduler, batch = self._processor.scheduler, self._host_io().requests_in_batch
        states = [future.state for future in batch if future.has_new_token]
        with self._on_stream():
            if self._slots is None:
                self._slots = _Slots(scheduler, self._params_of, self._scores)
                self._slots.decoder.warmup(self._scores.dtype)
            # The requests of a warm-up are not the scheduler's.
            if states and states[0].request_id in scheduler.active_requests:
                slots, errors = self._slots.for_step(states)
                result = self._slots.decoder.forward(self._scores[: len(slots)], slots)
                output = self._io.get_cb_kwargs()[2][:, : len(slots)]
                output[0].copy_(result.token_ids)
                if self._runner.return_logprobs:
                    output[1].copy_(result.log_probs.view(torch.int32))
                # The engine waits for this stream before it reads the batch.
                reasons = result.finish_reasons.to("cpu", non_blocking=True)
                self._outcomes[id(self._host_io())] = batch, reasons, errors
        if not self._is_static:
            self._scores = torch.empty(0)

    def _fail(self, state: Any, error: Exception) -> None:
        self._processor._handle_request_error(error, state)
        self._processor.scheduler.finish_request(state.request_id)
        self._processor.scheduler.block_new_requests = False

    def _read(self) -> tuple[list[Any], list[int], list[float] | None]:
        """The engine's batch, less the requests that have failed. It ends those that we have."""
        batch, tokens, log_probs = self._read_batch()
        stepped, reasons, errors = self._outcomes.pop(id(self._host_io()), _NO_OUTCOME)
        if stepped is not batch or not (errors or reasons.any()):
            return batch, tokens, log_probs
        futures = [future for future in batch if future.has_new_token]
        rest, rows = [future for future in batch if not future.has_new_token], []
        for row, (future, reason) in enumerate(zip(futures, reasons.tolist(), strict=True)):
            state = future.state
            if self._processor.scheduler.active_requests.get(state.request_id) is not state:
                continue  # it has ended or been preempted while this batch ran
            if state.request_id in errors or reason == FinishReason.ERROR:
                assert self._slots is not None
                with self._on_stream():
                    error = errors.get(state.request_id) or self._slots.failure(state)
                self._fail(state, error)
                continue
            if reason != FinishReason.NONE:
                state._new_tokens_limit = min(state._new_tokens_limit, state.generated_len() + 1)
            rest.append(future)
            rows.append(row)
        log_probs = None if log_probs is None else [log_probs[row] for row in rows]
        return rest, [tokens[row] for row in rows], log_probs
