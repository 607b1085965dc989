"""Ways to run a decoder and to compare it with the oracle."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from decoding import SamplingParams
from decoding.result import RESULT_FIELDS
from tests import oracle
from tests.support.rows import four_steps

SLACK = 2e-5  # how far float32 sums may move a threshold, as a share of it
RTOL = 2e-4  # of a probability, and so the absolute error of a log-prob
SIGNIFICANCE = 1e-5


def label(value):
    """A test id for a dict of parameters."""
    if isinstance(value, dict):
        return ",".join(f"{name}={item}" for name, item in value.items())[:80] or "plain"
    return None


def seeded(settings, **shared):
    """One `SamplingParams` per dict, each with a seed of its own."""
    return [SamplingParams(**{"seed": seed, **shared, **s}) for seed, s in enumerate(settings)]


def fields(result):
    """A result's tensors as lists, which `==` compares exactly."""
    lists = {name: getattr(result, name).tolist() for name in RESULT_FIELDS}
    return lists | {"kept_ids": result.kept_ids.sort().values.tolist()}  # these come in any order


def kept(probs):
    """The ids that a row of `probs` can draw."""
    return probs.nonzero().flatten().tolist()


class Allocations(TorchDispatchMode):
    """Adds up the bytes of the new tensors that torch's operators make: a measure of work too."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in args if isinstance(x, torch.Tensor)}
        for x in result if isinstance(result, tuple) else [result]:
            if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() not in given:
                self.nbytes += x.nbytes
        return result


def assert_probs(actual, request, logits, bitmask=None):
    """`actual` is the oracle's distribution, for some threshold within rounding of the true one."""
    tight = request.distribution(logits, bitmask, -SLACK)
    loose = request.distribution(logits, bitmask, SLACK)
    low = np.minimum(tight, loose) * (1 - RTOL) - 1e-30
    high = np.maximum(tight, loose * tight.max() / loose.max()) * (1 + RTOL)
    high[high > 0] += 1e-30
    wrong = np.flatnonzero(~((low <= actual) & (actual <= high)))
    assert not len(wrong), (
        f"{request.params.model_dump(exclude_defaults=True)} after {len(request.output)} tokens: "
        f"kept {np.count_nonzero(actual)}, expected {np.count_nonzero(tight)}; {len(wrong)} wrong, "
        f"ids {wrong[:4]} have {actual[wrong[:4]]} in place of {tight[wrong[:4]]}"
    )
    assert actual.sum(dtype=np.float64) == pytest.approx(1, abs=RTOL)


def chi_square(counts, probs, size):
    """The statistic and its degrees of freedom, over bins that each expect at least `size` draws.

    Tokens are binned by rank, so that the tail is seen as well as the head.
    """
    assert len(counts) == len(probs)
    ids = oracle.rank(probs)[: np.count_nonzero(probs)]
    expected = probs[ids] * counts.sum()
    cumulative, starts = np.cumsum(expected), [0]
    while True:
        end = np.searchsorted(cumulative, cumulative[starts[-1]] - expected[starts[-1]] + size)
        if end + 1 >= len(ids) or cumulative[-1] - cumulative[end] < size:
            break
        starts.append(end + 1)
    observed, expected = np.add.reduceat(counts[ids], starts), np.add.reduceat(expected, starts)
    return ((observed - expected) ** 2 / expected).sum(), len(starts) - 1


def assert_follows(tokens, probs):
    counts = np.bincount(tokens, minlength=len(probs))
    statistic, freedom = chi_square(counts, probs, max(8, len(tokens) / 256))
    assert stats.chi2.sf(statistic, max(1, freedom)) > SIGNIFICANCE, (statistic, freedom)


def draw_many(backend, row, params, count, prompt=None):
    """At least `count` draws from one row, without `return_probs`, by many seeds and positions.

    With a `prompt`, each token is taken back so that all draws see the same history.
    """
    rows = min(count, 256 if count <= 65536 else 1024)
    decoder, slots = backend.decoder(rows, len(row)), list(range(rows))
    logits, tokens = backend.tensor(row).expand(rows, -1), []
    streams = params.split(rows if prompt is None else count + rows)
    for done in range(0, count, rows):
        if prompt is not None:
            decoder.setup(slots, streams[done : done + rows], prompts=[prompt] * rows)
        elif done == 0:
            decoder.setup(slots, streams)
        result = decoder.forward(logits, slots)
        tokens.append(result.token_ids)
    assert result.finish_reasons.count_nonzero() == 0
    return torch.cat(tokens).cpu().numpy()


def check_draws(backend, row, params, prompt=None, count=None):
    """Tokens drawn from `row` follow the oracle's distribution, and none lies outside it."""
    tokens = draw_many(backend, row, params, count or backend.draws(len(row)), prompt)
    request, logits = oracle.Request(params, prompt or ()), row.float().numpy()
    assert request.distribution(logits, slack=SLACK)[tokens].all()
    assert_follows(tokens, request.distribution(logits))


class Checked:
    """A decoder with the oracle beside it. Every call goes to both, and every result is checked."""

    def __init__(self, backend, *args, **kwargs):
        self.backend, self.decoder, self.requests = backend, backend.decoder(*args, **kwargs), {}

    def setup(self, slots, params, prompts=None, outputs=None, cum_log_probs=None):
        self.decoder.setup(slots, params, prompts, outputs, cum_log_probs)
        vocab = self.decoder.capacity.vocab_size
        for row, slot in enumerate(slots):
            self.requests[slot] = oracle.Request(
                params[row] if isinstance(params, list) else params,
                [t if 0 <= t < vocab else -1 for t in prompts[row]] if prompts else (),
                outputs[row] if outputs else (),
                cum_log_probs[row] if cum_log_probs else 0.0,
                self.decoder.capacity.max_seq_len,
            )
        return self

    def append(self, slots, tokens):
        self.decoder.append(slots, tokens)
        for slot, row in zip(slots, tokens, strict=True):
            self.requests[slot].append(row)

    def rewind(self, slots, n):
        self.decoder.rewind(slots, n)
        for slot in slots:
            self.requests[slot].rewind(n)

    def update(self, slots, params):
        self.decoder.update(slots, params)
        for slot, own in zip(slots, params, strict=True):
            self.requests[slot].update(own)

    def step(self, logits, slots, bitmask=None, forced=None):
        """Run `forward` with `return_probs`, and return its tensors on the CPU."""
        masks = None if bitmask is None else self.backend.tensor(bitmask)
        result = self.decoder.forward(
            self.backend.tensor(logits), slots, masks, return_probs=True, forced_ids=forced
        )
        tensors = {name: getattr(result, name).cpu() for name in (*RESULT_FIELDS, "probs")}
        rows = logits[:, : self.decoder.capacity.vocab_size].float().cpu().numpy()
        for row, slot in enumerate(slots):
            got = SimpleNamespace(**{name: value[row].numpy() for name, value in tensors.items()})
            mask = None if bitmask is None else bitmask[row].cpu().numpy()
            if slot == -1:
                assert (got.token_ids, got.finish_reasons) == (0, oracle.NONE)
                _check_idle(got)
            else:
                _check_row(got, self.requests[slot], rows[row], mask, forced[row] if forced else -1)
                assert self.decoder.output_ids(slot) == self.requests[slot].output
        return SimpleNamespace(**tensors)


def _check_idle(got):
    assert (got.num_tokens, got.log_probs, got.ranks) == (0, 0, 0)
    assert (got.entropy, got.num_kept) == (0, 0) and (got.kept_ids == -1).all()
    assert not got.probs.any()
    assert (got.top_ids == -1).all()
    assert (got.top_log_probs == -math.inf).all()


def _check_row(got, request, logits, bitmask, forced=-1):
    token = int(got.token_ids)
    assert 0 <= token < len(logits)
    if request.reason != oracle.NONE:
        assert token == (request.output[-1] if request.output else 0)
        _check_idle(got)
    elif request.fails(logits, bitmask) and request.params.fallback_id is not None:
        assert (token, got.num_tokens, got.ranks) == (request.params.fallback_id, 1, 0)
        assert np.isnan(got.log_probs) == (request.params.logprobs is not None)
        assert not got.probs.any() and (got.top_ids == -1).all()
        request.append([token], math.nan)
    elif request.fails(logits, bitmask):
        request.reason = oracle.ERROR
        _check_idle(got)
    else:
        assert got.num_tokens == 1
        assert_probs(got.probs, request, logits, bitmask)
        assert got.probs[token] > 0 if forced < 0 else token == forced
        _check_reports(got, request, logits, bitmask)
        request.append([token], _check_log_probs(got, request, logits, bitmask))
    assert got.finish_reasons == request.reason
    total, error = request.sums[-1], RTOL * (1 + len(request.output))
    assert float(got.cum_log_probs) == pytest.approx(total, rel=1e-5, abs=error, nan_ok=True)


def _check_reports(got, request, logits, bitmask):
    """The entropy, and the kept set. That may hold tokens which are too light for `probs`."""
    params, entropy = request.params, 0
    if params.return_entropy and params.logprobs_mode == "sampled":
        entropy = stats.entropy(got.probs.astype(np.float64))
    elif params.return_entropy:
        entropy = stats.entropy(np.exp(request.log_probs(logits, bitmask)))
    assert got.entropy == pytest.approx(entropy, abs=RTOL)
    ids = got.kept_ids[: got.num_kept] if got.num_kept <= len(got.kept_ids) else got.kept_ids[:0]
    assert (got.kept_ids[len(ids) :] == -1).all()
    if not params.return_kept:
        assert got.num_kept == 0
        return
    light = (request.distribution(logits, bitmask, SLACK) > 0) & (got.probs < 1e-30)
    surely, perhaps = set(np.flatnonzero(got.probs)), set(np.flatnonzero(light))
    assert len(surely) <= got.num_kept <= len(surely | perhaps) and len(set(ids)) == len(ids)
    assert not len(ids) or surely <= set(ids) <= surely | perhaps


def _check_log_probs(got, request, logits, bitmask):
    """Check the row's log-probs, and return the one that its token should have."""
    best, expected = [], np.zeros(len(logits))
    if request.params.logprobs is None:
        assert got.log_probs == 0
    elif request.params.logprobs_mode == "sampled":
        # `probs` has passed already, and settles which side of a rounded threshold a token is on.
        with np.errstate(divide="ignore"):
            expected = np.log(got.probs.astype(np.float64))
        for token, log_prob in zip(got.top_ids, got.top_log_probs, strict=True):
            if token >= 0 and log_prob < -80 and expected[token] < -80:
                expected[token] = log_prob  # it is kept, but too light for float32 `probs`
        order = oracle.rank(request.edited(logits, bitmask))
    else:
        expected = request.log_probs(logits, bitmask)
        order = oracle.rank(expected)
    if request.params.logprobs:
        best = order[expected[order] > -math.inf][: request.params.logprobs].tolist()
    given, gap = list(request.params.logprob_ids), (request.params.logprobs or 0) - len(best)
    unused = len(got.top_ids) - len(best) - gap - len(given)
    assert got.top_ids.tolist() == best + [-1] * gap + given + [-1] * unused
    wanted = [expected[got.token_ids], *expected[best], *[-math.inf] * gap, *expected[given]]
    wanted += [-math.inf] * unused
    assert got.ranks == (_rank(got, request, logits, bitmask) if request.params.return_rank else 0)
    np.testing.assert_allclose([got.log_probs, *got.top_log_probs], wanted, rtol=1e-5, atol=RTOL)
    return float(wanted[0])


def _rank(got, request, logits, bitmask):
    mode, token = request.params.logprobs_mode, int(got.token_ids)
    values = logits if mode == "raw" else request.edited(logits, bitmask)
    reach = values >= values[token]
    if mode == "sampled" and not got.probs[token]:  # forced, and so behind all
        return len(logits)
    if mode == "sampled":  # a clipped token has fallen behind those that it tied with
        reach &= (got.probs > 0) & (got.probs >= got.probs[token] * (1 - RTOL))
    return np.count_nonzero(reach)


def check_step(backend, logits, settings, prompts=None, outputs=None, bitmask=None, **capacity):
    """One checked step with a request for each dict of `settings`. A single row serves them all."""
    slots = list(range(len(settings)))
    capacity = {"vocab_size": logits.shape[1], **capacity}
    checked = Checked(backend, len(slots), **capacity)
    checked.setup(slots, seeded(settings), prompts, outputs)
    return checked.step(backend.tensor(logits).expand(len(slots), -1), slots, bitmask)


def run_four_steps(backend, **settings):
    """Run the rows of `four_steps`, and return the output and the ids allowed at each step."""
    checked = Checked(backend, 1, 9).setup([0], SamplingParams(**{"seed": 0, **settings}))
    allowed = [kept(checked.step(logits, [0]).probs[0]) for logits in four_steps()]
    return checked.decoder.output_ids(0), allowed
