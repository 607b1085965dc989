"""The benchmark's clocks. Every figure is a median, in microseconds."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from decoding.bench.samplers import Step


def median(measure: Callable[[], float], seconds: float, least: int = 3, most: int = 200) -> float:
    """Repeat a measurement for about `seconds`."""
    deadline = time.perf_counter() + seconds
    samples = [measure() for _ in range(least)]
    while len(samples) < most and time.perf_counter() < deadline:
        samples.append(measure())
    return statistics.median(samples)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class WallClock:
    """Times eager calls, on any device."""

    method = "wall time of eager calls"
    copy_bytes = 1 << 27

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def step_us(self, step: Step, buffers: Sequence[Any]) -> float:
        """The time of one step, averaged over a sweep of the buffers."""

        def sweep() -> float:
            step.reset()
            synchronize(self.device)
            start = time.perf_counter()
            for buffer in buffers:
                result = step.run(buffer)
            synchronize(self.device)
            seconds = time.perf_counter() - start
            step.check(result)
            return seconds * 1e6 / len(buffers)

        step.reset()
        step.run(buffers[0])
        return median(sweep, 0.2)

    def host_us(self, call: Callable[[], object]) -> float:
        """The time until a call returns, starting from an idle device."""

        def once() -> float:
            synchronize(self.device)
            start = time.perf_counter()
            call()
            return (time.perf_counter() - start) * 1e6

        call()
        return median(once, 0.1)

    def bytes_per_second(self) -> float:
        """The memory traffic, read and written, of a copy far larger than any cache."""
        source = torch.rand(self.copy_bytes // 4, device=self.device)
        target = torch.empty_like(source)
        return 2 * self.copy_bytes / self.eager_us(lambda: target.copy_(source)) * 1e6

    def eager_us(
        self, run: Callable[[], object], reset: Callable[[], object] = lambda: None
    ) -> float:
        """The device's time for a call that is not captured."""
        return self.step_us(Step(lambda _: run(), reset), [None])


class GraphClock(WallClock):
    """Times the replay of a CUDA graph that holds one step per buffer.

    The current stream must not be the default one, which cannot be captured.
    """

    copy_bytes = 1 << 29

    def __init__(self, device: torch.device, warm_l2: bool) -> None:
        super().__init__(device)
        self.method = f"GPU time under graph replay, {'warm' if warm_l2 else 'cold'} L2 cache"
        # A small batch's buffers all fit in L2 at once, so reading this tensor evicts them.
        size = 0 if warm_l2 else 4 * torch.cuda.get_device_properties(device).L2_cache_size
        self._evictor = torch.zeros(size // 4, device=device)

    def step_us(self, step: Step, buffers: Sequence[Any]) -> float:
        graph, result = self._capture(step, buffers)

        def replay() -> float:
            step.reset()
            return self._events_us(graph.replay) / len(buffers)

        replay()  # the first replay uploads the graph
        microseconds = median(replay, 0.03)
        step.check(result)
        return microseconds

    def eager_us(
        self, run: Callable[[], object], reset: Callable[[], object] = lambda: None
    ) -> float:
        def once() -> float:
            reset()
            return self._events_us(run, 8_000_000)

        once()
        return median(once, 0.05)

    def _events_us(self, launch: Callable[[], object], cycles: int = 2_000_000) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._evictor.sum()
        torch.cuda._sleep(cycles)  # meanwhile the host queues all that is to be timed
        start.record()
        launch()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    def _capture(self, step: Step, buffers: Sequence[Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        step.reset()
        step.run(buffers[0])  # compiles
        # A step that synchronises fails here, and not inside a capture, which it would poison.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step.run(buffers[0])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # earlier graphs' memory cannot be reclaimed during a capture
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for buffer in buffers:
                result = step.run(buffer)
        finally:
            graph.capture_end()
        return graph, result
