"""Layers that users write: in torch, with a CUDA function, or by overriding `forward`."""

import math

import pytest
import torch

from decoding import FinishReason, SamplingParams
from tests.support.backends import Backend, alone, everywhere, gpu_only, on
from tests.support.gpu import capture
from tests.support.user_layers import LAYERS, EchoLayer, FatigueLayer, NewLayer, Params, watermark

VOCAB = 203  # ends inside a span


def rows(n, seed=0):
    return torch.randn(n, VOCAB, generator=torch.Generator().manual_seed(seed))


def expected_logits(row, params, prompt, output):
    """The user layers' edits, written out token by token."""
    z, history = row.double().clone(), [-1, -1, *prompt, *output]
    for token in range(VOCAB):
        if params.echo:
            z[token] = max(z[token], -1) + (token + len(output)) % 4 / 2
            z[token] += params.echo * (token == history[-2])
        z[token] -= params.fatigue * history.count(token)
    if params.watermark_key is not None:
        green = watermark.is_green(
            torch.arange(VOCAB), torch.tensor(history[-1]), params.watermark_key
        )
        z += params.watermark_strength * green
    z[5] += 3 * bool(params.shift)
    z /= params.temperature
    return z.masked_fill(z < z.max() - (params.keep_within or math.inf), -math.inf)


def check_step(backend, decoder, params, prompts, seed):
    slots, logits = list(range(len(params))), rows(len(params) + 1, seed)
    expected = [
        expected_logits(logits[slot], params[slot], prompts[slot], decoder.output_ids(slot))
        for slot in slots
    ]
    result = decoder.forward(backend.tensor(logits), [*slots, -1], return_probs=True)
    probs = result.probs[:-1].cpu().double()
    torch.testing.assert_close(probs, torch.stack(expected).softmax(1), rtol=2e-4, atol=1e-9)
    assert result.num_tokens.tolist() == [1] * len(slots) + [0]


@everywhere
@pytest.mark.parametrize(
    "settings",
    [
        [{"echo": 4}, {}, {"watermark_key": 7}, {"echo": 1, "watermark_key": 9}],
        [{"fatigue": 1, "echo": 2}, {}, {"shift": 1}, {"keep_within": 1, "temperature": 2}],
    ],
    ids=["cuda", "torch"],
)
def test_each_request_gets_its_own_layers_and_no_others(backend, settings):
    decoder = backend.decoder(5, VOCAB, layers=LAYERS)
    params = [Params(seed=1, **each) for each in settings]
    prompts = [[3, 202, 3], [1], [], [8]]
    decoder.setup([0, 1, 2, 3], params, prompts)
    for seed in range(3):
        check_step(backend, decoder, params, prompts, seed)


@everywhere
def test_the_hook_follows_draws_resumes_appends_rewinds_and_new_requests(backend):
    decoder = backend.decoder(5, VOCAB, layers=LAYERS)
    counts = next(x for x in decoder.layers if isinstance(x, FatigueLayer)).state.counts

    def check(*prompts):
        for slot, prompt in enumerate(prompts):
            history = torch.tensor(prompt + decoder.output_ids(slot), dtype=torch.int64)
            assert counts[slot].tolist() == history.bincount(minlength=VOCAB).tolist()

    params = Params(fatigue=0.5, end_ids=[9], logit_bias={9: -99})
    decoder.setup([0, 1, 2], [params, params, Params()], [[4, 4, 0], [], [7]], [[6], [6, 6], []])
    check([4, 4, 0], [])
    decoder.forward(backend.tensor(rows(4)), [1, -1, 2, 0])
    check([4, 4, 0], [])
    decoder.append([0, 1], [[1, 9, 2], [3]])  # the end id cuts the first
    decoder.append(backend.tensor([1, 4]), backend.tensor([[8, -1], [2, 2]]))  # 4 is free
    decoder.forward(backend.tensor(rows(2)), [0, 1])  # 0 is frozen
    check([4, 4, 0], [])
    decoder.rewind([0, 1], [3, 1])
    decoder.rewind(backend.tensor([1]), backend.tensor([2]))
    assert [len(decoder.output_ids(slot)) for slot in (0, 1)] == [1, 3]
    check([4, 4, 0], [])
    decoder.setup([0], params, [[2]])
    check([2], [])
    assert not counts[2:5].any()


@alone
@pytest.mark.parametrize(
    ("cls", "setting"), [(EchoLayer, {"echo": 4}), (FatigueLayer, {"fatigue": 2})]
)
def test_a_layer_alone_edits_its_rows_in_place(backend, cls, setting):
    layer, params = backend.layer(cls, 3, VOCAB), Params(**setting)
    layer.warmup(torch.float32)
    layer.setup([2, 0], [params, SamplingParams()], [[7], [7]])
    layer.append([2], [[11]])
    before = torch.nn.functional.pad(rows(3), (0, 5), value=-9)
    logits = backend.tensor(before.clone())
    assert layer.forward(logits, [0, 2, -1]) is logits
    before[1, :VOCAB] = expected_logits(before[1, :VOCAB], params, [7], [11])
    torch.testing.assert_close(logits.cpu(), before)


@alone
def test_alone_an_overridden_forward_is_simply_called(backend):
    layer = backend.layer(NewLayer, 1, VOCAB)
    layer.setup([0], Params(shift=1))
    assert layer.forward(backend.tensor(torch.zeros(1, VOCAB)), [0])[0, 5] == 3


@on("emulated", "gpu")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_fused_layer_goes_with_penalties_masks_and_filters_as_in_torch(backend, dtype):
    vocab, generator = 1500, torch.Generator().manual_seed(0)
    logits = (torch.randn(5, vocab, generator=generator) * 2).to(dtype)
    mask = torch.randint(-(2**31), 2**31, (5, 47), generator=generator, dtype=torch.int32)
    settings = [
        {"temperature": 0, "echo": 1},
        {"top_k": 3, "repetition_penalty": 9},
        {"top_p": 0.7, "logprobs": 0},
        {"temperature": 0, "presence_penalty": 9, "watermark_strength": -9},
        {"logit_bias": {700: 5}, "min_p": 0.1, "logprobs": 0, "logprobs_mode": "processed"},
    ]
    results = []
    for each in (backend, Backend("cpu")):
        decoder, slots = each.decoder(5, vocab, layers=LAYERS), list(range(5))
        params = [Params(seed=2, watermark_key=3, **setting) for setting in settings]
        decoder.setup(slots, params, logits.topk(4).indices.tolist())
        steps = [decoder.forward(each.tensor(logits), slots, m) for m in (None, each.tensor(mask))]
        steps.append(decoder.forward(each.tensor(logits), slots, return_probs=True))
        results.append([x.cpu() for s in steps for x in (s.token_ids, s.log_probs)])
        results[-1].append(steps[-1].probs.cpu())
    torch.testing.assert_close(*results, rtol=2e-4, atol=1e-5)


@pytest.mark.parametrize("setting", [{"echo": 3, "watermark_key": 1}, {"fatigue": 2, "shift": 1}])
def test_verified_drafts_reach_the_layers_as_drawn_tokens_do(backend, setting):
    decoder, logits = backend.decoder(5, VOCAB, layers=LAYERS), backend.tensor(rows(5))
    decoder.setup([0, 1], Params(seed=4, top_k=3, **setting), [[7, 8]] * 2)
    for row in logits:
        decoder.forward(row[None], [0])
    expected = decoder.output_ids(0)
    decoder.verify(logits[None, :4], [1], [[*expected[:2], (expected[2] + 1) % VOCAB]])
    assert decoder.output_ids(1) == expected[:3]
    decoder.verify(logits[None, 3:], [1], [expected[3:4]])
    assert decoder.output_ids(1) == expected
    counts = next(x for x in decoder.layers if isinstance(x, FatigueLayer)).state.counts
    assert counts[1].tolist() == counts[0].tolist()


def test_masks_hold_whatever_a_layer_does(backend):
    decoder = backend.decoder(5, VOCAB, layers=LAYERS)
    decoder.setup([0], Params(echo=1))
    nothing = backend.tensor([[0] * 7], torch.int32)
    result = decoder.forward(backend.tensor(rows(1)), [0], nothing)
    assert result.finish_reasons.tolist() == [FinishReason.ERROR]


def test_the_detector_finds_the_mark_only_with_its_key(backend):
    decoder = backend.decoder(5, VOCAB, layers=LAYERS)
    decoder.setup([0, 1], [Params(seed=1), Params(seed=1, watermark_key=5, watermark_strength=4)])
    for _ in range(30):
        decoder.forward(backend.tensor(torch.zeros(2, VOCAB)), [0, 1])
    plain, marked = decoder.output_ids(0), decoder.output_ids(1)
    assert watermark.z_score(marked, 5) > 6
    assert abs(watermark.z_score(marked, 6)) < 3
    assert abs(watermark.z_score(plain, 5)) < 3


@gpu_only
def test_no_step_synchronises_and_a_graph_serves_requests_admitted_later(backend):
    eager, graphed = (backend.decoder(5, VOCAB, layers=LAYERS) for _ in range(2))
    logits, slots = backend.tensor(rows(4)), backend.tensor([0, 1, 2, -1])
    for decoder in (eager, graphed):
        decoder.warmup(torch.float32)
    graph, _ = capture(lambda: graphed.forward(logits, slots))
    settings = [{"fatigue": 2, "shift": 1}, {"echo": 3, "watermark_key": 1}, {"keep_within": 2}]
    params = [Params(seed=3, **each) for each in settings]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for decoder in (eager, graphed):
            decoder.setup([0, 1, 2], params, [[1], [2], [3]])
        for _ in range(8):
            eager.forward(logits, slots)
            graph.replay()
        for decoder in (eager, graphed):
            decoder.rewind(slots, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for slot in range(3):
        assert len(eager.output_ids(slot)) == 7
        assert graphed.output_ids(slot) == eager.output_ids(slot)
