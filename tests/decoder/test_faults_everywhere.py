"""The faults of test_faults.py that any entry point could have, on each of the others.

An entry point here takes logits, a vocabulary size and each row's parameters, and returns each
row's token, or None where it reports a failure.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from decoding import FinishReason, SamplingParams, ops
from decoding.layers import PenaltyLayer, TopKSamplingLayer, TopPSamplingLayer
from tests import oracle
from tests.support.backends import alone
from tests.support.checked import seeded
from tests.support.gpu import free_gpu_memory, require_gpu_memory
from tests.support.ops import columns, on_device  # noqa: F401
from tests.support.rows import SMALL, favouring, make_rows

pytestmark = alone
FILTERS = [{"top_k": 1}, {"top_k": 50}, {"top_k": 600}, {"top_p": 0.9}, {"top_p": 0.2}, {}]


def started(layer, params):
    layer.setup(list(range(len(params))), params)
    return layer, list(range(len(params)))


def tokens_of(ids, valid, vocab):
    assert all(-1 <= token < vocab for token in ids.tolist())
    return [token if ok else None for token, ok in zip(ids.tolist(), valid.tolist(), strict=True)]


def layers_alone(backend, logits, vocab, params):
    result = None
    for cls in (PenaltyLayer, TopKSamplingLayer, TopPSamplingLayer):
        layer, slots = started(backend.layer(cls, len(params), vocab), params)
        if cls is PenaltyLayer:
            layer.forward(logits, slots)
        else:
            result = layer.forward(logits, slots, out=result)
    return tokens_of(result.token_ids, result.finish_reasons != FinishReason.ERROR, vocab)


def verify(backend, logits, vocab, params, probs=None):
    decoder, slots = started(backend.decoder(len(params), vocab), params)
    result = decoder.verify(logits[:, None].expand(-1, 2, -1), slots, [[2]] * len(slots), probs)
    return tokens_of(result.token_ids[:, 0], result.finish_reasons != FinishReason.ERROR, vocab)


def verify_by_rejection(backend, logits, vocab, params):
    probs = backend.tensor(favouring([2] * len(params), vocab).exp()[:, None])
    return verify(backend, logits, vocab, params, probs)


def sample(backend, logits, vocab, params):
    result = ops.sample(logits[:, :vocab], **columns(backend.tensor, params))
    return tokens_of(result.token_ids, result.valid, vocab)


def sample_greedy(backend, logits, vocab, params):
    given, ids = columns(backend.tensor, params), backend.tensor([[0]] * len(params))
    filters = given["top_k"], given["top_p"], given["temperature"]
    valid = ops.sample_greedy(logits, ids, 0, *filters, random_seed=given["seed"], vocab_size=vocab)
    return tokens_of(ids[:, 0], valid, vocab)


def beams(backend, logits, vocab, params):
    """The best beam of a search for each row. Its temperature and filters must change nothing."""
    decoder, tokens = backend.decoder(2, vocab, max_beam_width=16), []
    for row, each in zip(logits, params, strict=True):
        decoder.setup([0, 1], each.model_copy(update={"beam_width": 2, "max_tokens": 1}))
        failed = decoder.forward(row.expand(2, -1), [0, 1]).finish_reasons[0] == FinishReason.ERROR
        tokens.append(None if failed else decoder.beams(0)[0].token_ids[0])
    return tokens


SAMPLERS = layers_alone, verify, verify_by_rejection, sample, sample_greedy
samplers_only = pytest.mark.parametrize("draw", SAMPLERS, indirect=True)


@pytest.fixture(params=[*SAMPLERS, beams])
def draw(request, backend, on_device):  # noqa: F811
    def call(logits, settings, vocab=None):
        if len(logits) < len(settings):
            logits = logits.repeat(len(settings), 1)
        params = seeded(settings, seed=7)
        return request.param(backend, on_device(logits), vocab or logits.shape[1], params)

    return call


def test_a_row_with_a_nan_or_no_token_fails_alone(draw):
    logits = favouring([4] * 18, SMALL)
    logits[::3, 2000], logits[1::3] = math.nan, -math.inf
    assert draw(logits, [f for f in FILTERS for _ in range(3)]) == [None, None, 4] * 6


def test_the_lowest_infinite_logit_wins(draw):
    logits = make_rows("zipf", 1, SMALL).index_fill(1, torch.tensor([700, 1900]), math.inf)
    assert draw(logits, FILTERS) == [700] * 6


def test_a_filter_may_ask_for_more_tokens_than_there_are(draw):
    logits = torch.full((1, SMALL), -math.inf).index_fill(1, torch.tensor([5, 900, 2002]), 1)
    assert set(draw(logits, FILTERS)) <= {5, 900, 2002}


def test_no_temperature_or_logit_overflows(draw):
    logits = torch.tensor([[3, 11, 5], [-3e38, 3e38, 2e38], [-3e38, -1e38, -2e38]])
    for temperature in (1e-5, 1e-44):
        assert draw(logits.clone(), [{"temperature": temperature}] * 3) == [1] * 3


def test_a_tie_for_the_best_goes_to_the_lower_id(draw):
    logits = torch.zeros(1, SMALL).index_fill(1, torch.tensor([1, 2, 1500]), 5)
    settings = [{"top_k": 1}, {"temperature": 0}, {"top_p": 0}, {"top_p": 1e-8}]
    assert draw(logits, settings) == [1] * 4


@samplers_only
def test_top_k_has_no_hidden_cap(draw):
    """Equal logits rank by id, so a cap of 1024 would leave only the ids below it."""
    for k in (1500, SMALL, SMALL + 1):
        settings = [{"top_k": k, "seed": seed} for seed in range(12)]
        assert 1024 <= max(draw(torch.zeros(1, SMALL), settings)) < k


@pytest.mark.parametrize("padding", [100, math.nan])
def test_padding_and_layout_change_nothing(draw, backend, padding):
    logits = make_rows("zipf", 6, 1001)
    wide = backend.tensor(torch.nn.functional.pad(logits, (3, 21), value=padding))
    assert draw(wide[:, 3:], FILTERS, vocab=1001) == draw(logits, FILTERS)


def test_an_offset_may_pass_32_bits(draw, backend, tmp_path):
    stride = 2**30 + 8
    if backend.kind == "gpu":
        require_gpu_memory(9)
        storage = torch.empty(2 * stride + 9, device=backend.device)
    else:  # a sparse file, which takes neither memory nor disk
        storage = torch.from_file(str(tmp_path / "logits"), shared=True, size=2 * stride + 9)
        (tmp_path / "logits").unlink()
    logits = storage.as_strided((3, 9), (stride, 1)).copy_(favouring([3, 5, 7], 9))
    assert draw(logits, [{}] * 3) == [3, 5, 7]
    del storage, logits
    free_gpu_memory()


@samplers_only
def test_a_seeded_row_draws_a_kept_token_whatever_its_place(draw):
    logits = make_rows("flat", 6, SMALL)
    tokens = draw(logits.clone(), FILTERS)
    assert draw(logits.flip(0), FILTERS[::-1]) == tokens[::-1]
    for row, settings, token in zip(logits, FILTERS, tokens, strict=True):
        assert oracle.Request(SamplingParams(**settings)).distribution(row.numpy())[token] > 0


def test_the_first_call_may_come_from_a_new_thread(draw):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(draw, favouring([4], 9), [{}]).result() == [4]
