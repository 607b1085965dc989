"""The part of the serving benchmark that runs in vLLM's worker."""

import itertools
import statistics
from time import perf_counter
from typing import Any

import torch
from torch import Tensor


class TimedSampler:
    """Notes the host's clock around a sampler's calls. It never waits for the device."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.admitting = 0.0
        self.steps: list[tuple[int, float, float]] = []  # rows that decode, start, end

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    def add_request(self, slot: int, params: Any) -> None:
        start = perf_counter()
        self.sampler.add_request(slot, params)
        self.admitting += perf_counter() - start

    def apply_staged_writes(self) -> None:
        start = perf_counter()
        self.sampler.apply_staged_writes()
        self.admitting += perf_counter() - start

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        start = perf_counter()
        output = self.sampler(logits, batch)
        self.steps.append((0 if batch.has_prefill else batch.num_reqs, start, perf_counter()))
        return output


class Timing:
    """For `worker_extension_cls`: the methods that the benchmark calls on a worker."""

    model_runner: Any

    def time_sampler(self, name: str) -> None:
        runner = self.model_runner
        if not hasattr(self, "_plugin_sampler"):
            if not hasattr(runner.sampler, "decoder"):
                raise RuntimeError("the plugin has not taken over; is this project installed?")
            if runner.rejection_sampler is not None:
                raise RuntimeError("this benchmark does not time speculation")
            self._plugin_sampler = runner.sampler
        ours = self._plugin_sampler
        runner.sampler = TimedSampler(ours if name == "ours" else ours.stock)

    def sampler_times(self, rows: int) -> dict[str, float]:
        """In seconds: the median decode step of `rows` rows, its sampler's call, and an admission.

        The host is at most one step ahead of the device, so its clock gives the engine's pace.
        """
        timed = self.model_runner.sampler
        pairs = [(a, b) for a, b in itertools.pairwise(timed.steps) if a[0] == b[0] == rows]
        if not pairs:
            raise RuntimeError(f"{rows} requests never decoded together; raise --tokens")
        return {
            "step": statistics.median(b[2] - a[2] for a, b in pairs),
            "call": statistics.median(b[2] - b[1] for _, b in pairs),
            "admit": timed.admitting / rows,
        }

    @torch.no_grad()
    def spread_logits(self, deviation: float) -> None:
        """Dummy weights give flat logits. Make them normal, with this deviation."""
        model = self.model_runner.get_model()
        head = model.lm_head.weight
        model.model.embed_tokens.weight.normal_()
        model.model.norm.weight.fill_(1)
        head.normal_(std=deviation / head.shape[1] ** 0.5)
