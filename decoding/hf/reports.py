"""What `params` ask to have reported about each token, gathered over the steps of a call."""

import warnings
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.decoder import DynamicDecodeLayer
from decoding.params import SamplingParams
from decoding.result import DecodeResult

_USUAL_MAX_KEPT = 1024


def asked_for(params: Sequence[SamplingParams]) -> list[str]:
    """The fields of a step's result that these requests fill."""
    wanted = {
        "log_probs": any(p.logprobs is not None for p in params),
        "ranks": any(p.return_rank for p in params),
        "entropy": any(p.return_entropy for p in params),
    }
    wanted |= dict.fromkeys(("top_ids", "top_log_probs"), any(map(_top_width, params)))
    wanted |= dict.fromkeys(("num_kept", "kept_ids"), any(p.return_kept for p in params))
    return [name for name in wanted if wanted[name]]


def _top_width(params: SamplingParams) -> int:
    return (params.logprobs or 0) + len(params.logprob_ids)


def wants_raw(params: SamplingParams) -> bool:
    return params.logprobs_mode == "raw" and (params.logprobs is not None or params.return_entropy)


class RawReplay:
    """Gives "raw" reports where processors run first, and so hide the model's logits.

    A second slot for each row is forced to the row's token on those logits.
    """

    def __init__(self, decoder: DynamicDecodeLayer, params: Sequence[SamplingParams]) -> None:
        names = {"logprobs", "logprob_ids", "return_rank", "return_entropy"}
        own = [SamplingParams(temperature=0, **p.model_dump(include=names)) for p in params]
        self._decoder, slots = decoder, range(len(own), 2 * len(own))
        decoder.setup(slots, own)
        wanted = [slot if wants_raw(p) else -1 for slot, p in zip(slots, params, strict=True)]
        self._wanted = torch.tensor(wanted, device=decoder.device)

    def step(self, logits: Tensor, drawn: DecodeResult) -> DecodeResult:
        slots = self._wanted.masked_fill(drawn.num_tokens == 0, -1)
        return self._decoder.forward(logits, slots, forced_ids=drawn.token_ids)


class Reports:
    """By default, `max_kept` is the largest top-k if every request has one."""

    def __init__(self, params: Sequence[SamplingParams], max_kept: int | None) -> None:
        if max_kept is None:
            max_kept = max((p.top_k if p.top_k > 0 else _USUAL_MAX_KEPT for p in params), default=0)
        elif type(max_kept) is not int or max_kept < 0:
            raise ValueError(f"max_kept must be an integer of at least 0, not {max_kept!r}")
        elif not any(p.return_kept for p in params):
            raise ValueError("max_kept has no effect without params that set return_kept=True")
        self._steps: dict[str, list[Tensor]] = {name: [] for name in asked_for(params)}
        self._top = max(map(_top_width, params), default=0)
        self._kept = max_kept if "kept_ids" in self._steps else 0

    def needs(self, vocab: int) -> dict[str, int]:
        """The capacity that a decoder needs for them."""
        sizes = {"max_logprobs": self._top, "max_kept": min(self._kept, vocab)}
        return {name: size for name, size in sizes.items() if size}

    def add(self, result: DecodeResult, raw: DecodeResult | None = None) -> None:
        """The decoder may have more room than was asked for. `raw` is a step of a `RawReplay`."""
        for name, steps in self._steps.items():
            values: Tensor = getattr(result, name)
            if raw is not None and name not in ("num_kept", "kept_ids"):
                replayed = (raw.num_tokens > 0).view(-1, *[1] * (values.dim() - 1))
                values = torch.where(replayed, getattr(raw, name), values)
            if name == "kept_ids":
                fits = result.num_kept[:, None] <= self._kept
                steps.append(torch.where(fits, values[:, : self._kept], -1))
            else:
                steps.append((values if values.dim() == 1 else values[:, : self._top]).clone())

    def stacked(self, steps: int | None) -> dict[str, Tensor]:
        """Each field as `[B, steps, ...]`."""
        return {name: torch.stack(each[:steps], 1) for name, each in self._steps.items()}


def found_in(output: Any) -> dict[str, Tensor]:
    """The reports in the result of a loop."""
    names = output if isinstance(output, Mapping) else ()
    return {name: output[name] for name in names if name in DecodeResult.__annotations__}


def put_back(output: Any, reports: Mapping[str, Tensor], loops: int) -> None:
    """Whisper builds its result anew from those of its loops, and keeps theirs only in segments."""
    if not reports or found_in(output) or (isinstance(output, Mapping) and "segments" in output):
        return
    if loops == 1 and isinstance(output, MutableMapping):
        for name, values in reports.items():
            output[name] = values
    else:
        warnings.warn(f"this generate has dropped {', '.join(reports)}", stacklevel=4)
