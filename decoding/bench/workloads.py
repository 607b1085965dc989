"""What the benchmark samples: the requests, their logits and their histories."""

import math
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from decoding.bench.recording import Recording
from decoding.params import SamplingParams

# "recorded" stands for the rows of --logits, and for Zipf rows without that flag.
Rows = Literal["recorded", "zipf", "flat", "equal"]

DISTINCT_ROWS = 128
LONG_HISTORY = 100_000


@dataclass(frozen=True)
class Workload:
    """The requests of a batch, which its rows take in turn, and the kind of their logits."""

    requests: tuple[SamplingParams, ...]
    rows: Rows = "recorded"


_REQUESTS = {
    "greedy": SamplingParams(temperature=0),
    "temp": SamplingParams(temperature=0.8),
    "topk": SamplingParams(temperature=0.8, top_k=50),
    "topk_topp": SamplingParams(temperature=0.7, top_k=20, top_p=0.8),
    "topp": SamplingParams(temperature=0.8, top_p=0.9),
    "minp": SamplingParams(min_p=0.05),
    "chat": SamplingParams(
        repetition_penalty=1.1,
        presence_penalty=0.5,
        frequency_penalty=0.5,
        temperature=0.7,
        top_k=50,
        top_p=0.9,
        logprobs=5,
    ),
}
# The default table.
EVERYDAY = {name: Workload((request,)) for name, request in _REQUESTS.items()} | {
    "mixed": Workload(tuple(_REQUESTS.values())),
    "topp_flat": Workload((_REQUESTS["topp"],), "flat"),
}
# Inputs on which a sampler's shortcuts stop working.
AWKWARD = {
    "topk_5000": Workload((SamplingParams(temperature=0.8, top_k=5000),)),
    "topp_hot": Workload((SamplingParams(temperature=1.5, top_p=0.99),)),
    "topp_tiny_flat": Workload((SamplingParams(top_p=0.01),), "flat"),
    "topk_equal": Workload((_REQUESTS["topk"],), "equal"),
    "topp_penalty": Workload((SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.1),)),
    "topp_sampled": Workload((SamplingParams(top_p=0.9, logprobs=0, logprobs_mode="sampled"),)),
    "topp_equal": Workload((_REQUESTS["topp"],), "equal"),
}
_SAMPLED: dict[str, Any] = {"logprobs": 0, "logprobs_mode": "sampled"}
# What model cards, chat clients and RL trainers ask for.
_PRESETS = {
    "greedy": _REQUESTS["greedy"],
    "plain": SamplingParams(),
    "nucleus": SamplingParams(temperature=0.6, top_p=0.9),
    "nucleus_hot": SamplingParams(top_p=0.95),
    "thinking": SamplingParams(temperature=0.6, top_k=20, top_p=0.95),
    "presence": SamplingParams(temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5),
    "greedy_penalty": SamplingParams(temperature=0, repetition_penalty=1.1),
    "plain_penalty": SamplingParams(temperature=0.7, frequency_penalty=0.3),
    "nucleus_penalty": SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.1),
    "nucleus_minp": SamplingParams(top_p=0.95, min_p=0.05),
    "local": SamplingParams(
        temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, min_p_last=True, repetition_penalty=1.1
    ),
    "roleplay": SamplingParams(min_p=0.02, dry_multiplier=0.8, xtc_probability=0.5),
    "wide_k": SamplingParams(top_k=1000, top_p=0.95),
    "rollout": SamplingParams(logprobs=0),
    "rollout_nucleus": SamplingParams(top_p=0.95, **_SAMPLED),
    "greedy_top20": SamplingParams(temperature=0, logprobs=20),
    "nucleus_top20": SamplingParams(temperature=0.8, top_p=0.95, logprobs=20),
    "chat": _REQUESTS["chat"],
}
DEPLOYED = {name: Workload((request,)) for name, request in _PRESETS.items()} | {
    "traffic": Workload(tuple(_PRESETS.values())),
    "rollout_entropy": Workload((SamplingParams(top_p=0.95, return_entropy=True, **_SAMPLED),)),
    "rollout_kept": Workload((SamplingParams(top_p=0.95, return_kept=True, **_SAMPLED),)),
}
# Rarer requests, at which a quick way may end.
_NARROW: dict[str, Any] = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
_RARE: dict[str, dict[str, Any]] = {
    "banned_range": _NARROW | {"logit_bias": dict.fromkeys(range(200, 456), -math.inf)},
    "many_biases": _NARROW | {"logit_bias": dict.fromkeys(range(100, 400), 1.0)},
    "min_p_last": {"temperature": 0.8, "top_p": 0.9, "min_p": 0.05, "min_p_last": True},
    "k_200": {"top_k": 200},
    "k_3000": {"top_k": 3000},
    "k_100000": {"temperature": 0.8, "top_k": 100_000, "top_p": 0.9},
    "typical": {"typical_p": 0.9},
    "typical_penalty": {"typical_p": 0.9, "repetition_penalty": 1.1},
    "rollout_hot": {"temperature": 1.5, "top_p": 0.95, **_SAMPLED},
}
DEPLOYED |= {name: Workload((SamplingParams(**fields),)) for name, fields in _RARE.items()}
WORKLOADS = EVERYDAY | AWKWARD | DEPLOYED


@dataclass(frozen=True)
class Problem:
    """One step to time."""

    workload: str
    batch: int
    vocab: int
    dtype: torch.dtype
    rows: Rows | None = None  # instead of the workload's
    history: int = 1024  # tokens that every request has generated already
    text: bool = False  # whether those are text, or uniformly random

    @property
    def requests(self) -> list[SamplingParams]:
        kinds = WORKLOADS[self.workload].requests
        return [kinds[row % len(kinds)] for row in range(self.batch)]

    @property
    def logits_bytes(self) -> int:
        return self.batch * self.vocab * self.dtype.itemsize


class Inputs:
    """Makes the tensors of a problem: the same ones for every sampler, and on every run."""

    def __init__(
        self, device: torch.device, recorded: Recording | None, text: Tensor | None
    ) -> None:
        self._device = device
        self._recorded = None if recorded is None else recorded.logits.to(device)
        self._histories = None if recorded is None else recorded.history
        self._text = None if text is None else text.to(device)
        self._random = torch.Generator(device)
        self._rows: dict[tuple[Rows, int], Tensor] = {}

    def logits(self, problem: Problem) -> list[Tensor]:
        """Buffers to rotate over: 2 to 16 of them, within 600 MB on a GPU and 20 MB elsewhere."""
        rows = self._distinct_rows(problem.rows or WORKLOADS[problem.workload].rows, problem.vocab)
        budget = 600e6 if self._device.type == "cuda" else 20e6
        count = min(16, max(2, int(budget / problem.logits_bytes)))
        self._random.manual_seed(1)
        rows = rows.to(problem.dtype)
        return [rows[picks] for picks in self._integers(len(rows), count, problem.batch)]

    def rows_with_histories(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """The distinct rows, and the text before each. Unless recorded, that is unrelated."""
        rows = self._distinct_rows("recorded", problem.vocab).to(problem.dtype)
        if self._histories is None:
            return rows, self.history(replace(problem, batch=len(rows), text=True), rows)
        return rows, self._histories.to(self._device).long() % problem.vocab

    def history(self, problem: Problem, logits: Tensor) -> Tensor:
        """int64 `[batch, history]`."""
        self._random.manual_seed(2)
        if problem.text:
            return self._text_history(problem)
        # Random ids are nearly all distinct. A few likely ones make penalties change the ranking.
        ids = self._integers(problem.vocab, problem.batch, problem.history)
        likely = logits.topk(min(64, problem.vocab)).indices
        ids[:, :32] = likely.gather(1, ids[:, :32] % likely.shape[1])
        return ids

    def _text_history(self, problem: Problem) -> Tensor:
        text = self._text
        if text is None:  # log-uniform ids follow Zipf's law
            text = (problem.vocab ** self._uniform(LONG_HISTORY)).long().sub(1)
        starts = self._integers(len(text), problem.batch, 1)
        return text[(starts + torch.arange(problem.history, device=self._device)) % len(text)]

    def _distinct_rows(self, kind: Rows, vocab: int) -> Tensor:
        if kind == "recorded" and self._recorded is None:
            kind = "zipf"
        if (kind, vocab) not in self._rows:
            makers: dict[Rows, Callable[[int], Tensor]] = {
                "recorded": self._widened,
                "zipf": self._zipf,
                "flat": self._normal,
                "equal": lambda width: torch.zeros(1, width, device=self._device),
            }
            self._random.manual_seed(0)
            self._rows[kind, vocab] = makers[kind](vocab)
        return self._rows[kind, vocab]

    def _widened(self, vocab: int) -> Tensor:
        """The recorded rows, cut short or extended with samples of their own lower half."""
        assert self._recorded is not None
        rows = self._recorded[:, :vocab]
        count, width = rows.shape
        tail = rows.sort().values.gather(1, self._integers(width // 2, count, vocab - width))
        return torch.cat((rows, tail), 1)

    def _zipf(self, vocab: int) -> Tensor:
        """Noisy power laws with exponents from 1.1 to 2.5, each over its own order of the ids."""
        order = [
            torch.randperm(vocab, device=self._device, generator=self._random)
            for _ in range(DISTINCT_ROWS)
        ]
        exponents = 1.1 + 1.4 * self._uniform(DISTINCT_ROWS, 1)
        return 0.5 * self._normal(vocab) - exponents * torch.stack(order).log1p()

    def _normal(self, vocab: int) -> Tensor:
        return torch.randn(DISTINCT_ROWS, vocab, device=self._device, generator=self._random)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self._device, generator=self._random)

    def _integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, device=self._device, generator=self._random)


def _load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise ValueError(f"{path} is not a tensor saved by torch.save") from error


def _tensor(loaded: Any, path: Path) -> Tensor:
    if not isinstance(loaded, Tensor):
        raise ValueError(f"{path} holds a {type(loaded).__name__}, not a tensor")
    return loaded.detach()


def read_logits(path: Path) -> Recording:
    """Read what `torch.save` has made of logits `[rows, vocabulary]`, or of a recording."""
    fields = loaded if isinstance(loaded := _load(path), dict) else {"logits": loaded}
    if "logits" not in fields:
        raise ValueError(f"{path} holds a dict without the key 'logits'")
    rows, history = _tensor(fields["logits"], path), fields.get("history")
    if rows.dim() != 2 or not rows.is_floating_point() or len(rows) < 1 or rows.shape[1] < 2:
        raise ValueError(
            f"{path} must hold floating-point logits of shape [rows, vocabulary], "
            f"not {rows.dtype} {list(rows.shape)}"
        )
    if rows.isnan().any():
        raise ValueError(f"{path} holds NaN logits")
    if history is not None and (_tensor(history, path).dim() != 2 or len(history) != len(rows)):
        raise ValueError(f"the history in {path} must have a row of ids for each row of logits")
    return Recording(rows, history)


def read_history(path: Path, vocab: int) -> Tensor:
    """Read token ids: a `.pt` tensor, a JSON list, or numbers between commas or white space."""
    if path.suffix == ".pt":
        ids = _tensor(_load(path), path).flatten()
        if ids.is_floating_point():
            raise ValueError(f"{path} must hold integer token ids, not {ids.dtype}")
    else:
        words = re.findall(r"[^\s,\[\]]+", path.read_text("utf-8-sig", errors="replace"))
        for word in words:
            if not re.fullmatch(r"[0-9]{1,18}", word):
                raise ValueError(f"{path} must hold token ids, not {word[:20]!r}")
        ids = torch.tensor([int(word) for word in words])
    if len(ids) < LONG_HISTORY:
        raise ValueError(f"{path} holds {len(ids)} token ids; {LONG_HISTORY} are needed")
    ids = ids.long()
    if len(outside := ids[(ids < 0) | (ids >= vocab)]):
        raise ValueError(f"{path} holds the token id {outside[0]}, outside --vocab {vocab}")
    return ids
