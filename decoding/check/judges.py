"""Each check: it says what it has found right, or raises `Difference`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from decoding.check import inputs, runs
from decoding.check.runs import Record, Subject

_LEAST_P = 1e-5
_FILTERS: list[inputs.Settings] = [
    {"temperature": 1.2},
    {"top_p": 0.9},
    {"top_k": 20, "top_p": 0.8},
    {"top_k": 1000, "temperature": 0.8},
]


class Difference(Exception):
    """A result is not what it should be."""


def _compare(ours: Record, wanted: Record, tolerance: float, place: Callable[[int], str]) -> None:
    """`place` names a row. Integers must be equal."""
    for name, x in ours.items():
        y = wanted[name]
        if x.shape != y.shape:
            raise Difference(f"{place(0)}: {name} is {x.tolist()}, not {y.tolist()}")
        error = tolerance * x.is_floating_point()
        wrong = ~torch.isclose(x.double(), y.double(), error, error, equal_nan=True)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise Difference(f"{place(at[0])}: {name} has {x[at].item()}, not {y[at].item()}")


def _describe(subject: Subject, step: int, requests: list[int], row: int = 0) -> str:
    return f"step {step} of {inputs.requests(subject.sizes.vocab)[requests[row]]!s:.120}"


def _same_steps(subject: Subject, ours: list[Record], first: list[Record], rows: list[int]) -> None:
    """Bit for bit, where `ours` has only these rows of `first`."""
    for step, (record, wanted) in enumerate(zip(ours, first, strict=True)):
        wanted = {name: x[rows] for name, x in wanted.items()}
        _compare(record, wanted, 0, partial(_describe, subject, step, rows))


def _is_rounding(token: int, wanted: int, probs: Tensor) -> bool:
    """Whether two rare tokens are neighbours in the order of the draw."""
    first, last = sorted((token, wanted))
    if first < 0 or last >= len(probs):
        return False
    return bool(probs[token] > 0 and probs[first : last + 1].sum() < 1e-4)


def features(subject: Subject, ours: list[Record], wanted: list[Record]) -> str:
    """Compare the distributions, and all else that steps report."""
    rows = list(range(len(ours[0]["probs"])))
    total = len(rows)
    for step, (record, right) in enumerate(zip(ours, wanted, strict=True)):
        for row in list(rows):
            place = partial(_describe, subject, step, [row])
            p, q = record["probs"][row], right["probs"][row]
            # A rare token at the very edge of a filter may fall on either side.
            apart = ~torch.isclose(p, q, rtol=1e-3, atol=1e-12)
            if apart.sum() > 2 or not (p - q).abs().sum() < 1e-4:
                token = int((p - q).abs().where(apart, 0).argmax())
                raise Difference(
                    f"{place()}: token {token} has p = {p[token]:.6g}, not {q[token]:.6g}"
                )
            token, other = int(record["token_ids"][row]), int(right["token_ids"][row])
            if token != other and _is_rounding(token, other, q) and len(rows) > total * 7 / 8:
                rows.remove(row)  # its history differs from here on
                continue
            rest = {name: x[row : row + 1] for name, x in record.items() if name != "probs"}
            same = {name: right[name][row : row + 1] for name in rest}
            _compare(rest, same, 1e-3, place)
    parted = f"; {total - len(rows)} parted within rounding" if len(rows) < total else ""
    return f"{total} requests as on the CPU{parted}"


def as_on_the_cpu(ours: list[Record], wanted: list[Record]) -> str:
    if len(ours) != len(wanted):
        raise Difference(f"there are {len(ours)} results, not {len(wanted)}")
    for call, (record, right) in enumerate(zip(ours, wanted, strict=True)):
        _compare(record, right, 1e-3, f"result {call}, row {{}}".format)
    return "as on the CPU"


def repeatability(subject: Subject, first: list[Record]) -> str:
    """`first` asked for `probs`, and these runs do not."""
    requests = inputs.requests(subject.sizes.vocab)
    for rows in (list(range(len(requests)))[::-1], [3], [7]):
        _same_steps(subject, runs.steps(subject, {r: requests[r] for r in rows}), first, rows)
    return "bit for bit in other slots, and alone"


def graph_replay(subject: Subject, first: list[Record]) -> str:
    rows = list(range(len(first[0]["probs"])))
    _same_steps(subject, runs.steps(subject, graph=True), first, rows)
    return "bit for bit as without a graph"


def _distribution(
    logits: Tensor, temperature: float = 1, top_k: int = 0, top_p: float = 1
) -> Tensor:
    """By a sort in float64, with none of the library's code."""
    values, ids = logits.double().sort(descending=True, stable=True)
    p = (values[: top_k or None] / temperature).softmax(0)
    p = p[p.cumsum(0) - p < top_p]
    return torch.zeros_like(values).index_put_((ids[: len(p)],), p / p.sum())


def _chi_square(counts: Tensor, probs: Tensor) -> float:
    """The p-value, with the tokens in bins by rank that each expect about 1/32 of the draws."""
    ids = probs.argsort(descending=True, stable=True)[: int(probs.count_nonzero())]
    probs = probs[ids]
    bins = ((probs.cumsum(0) - probs) * 32).floor().clamp(max=31).unique(return_inverse=True)[1]
    expected, seen = bins.bincount(probs) * counts.sum(), bins.bincount(counts[ids].double())
    statistic = ((seen - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(statistic.new_tensor(len(seen) - 1) / 2, statistic / 2))


def draws(subject: Subject) -> str:
    least, total = 1.0, 0
    for settings in _FILTERS:
        counts = runs.counts(subject, settings)
        probs = _distribution(inputs.logits(subject.sizes, 1, 0)[0], **settings)
        if strays := counts[probs == 0].sum():
            raise Difference(f"{settings}: {strays} draws are of tokens that it removes")
        if not (p := _chi_square(counts, probs)) > _LEAST_P:
            raise Difference(f"{settings}: chi-square gives p = {p:.1e}")
        least, total = min(least, p), total + int(counts.sum())
    return f"{total:,} draws of {len(_FILTERS)} kinds; the least p is {least:.3f}"
