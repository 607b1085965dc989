"""`verify` without probabilities gives the very tokens of `forward`; and its edge cases."""

import math

import pytest
import torch

from decoding import DynamicDecodeLayer, SamplingParams
from decoding.kernels.cuda import verify as cuda_verify
from decoding.kernels.jit.compiler import compile_cached
from decoding.layers import SpeculativeLayer
from decoding.result import VERIFY_FIELDS
from tests import oracle
from tests.support.backends import alone, everywhere, gpu_only, on
from tests.support.checked import seeded
from tests.support.drafts import check_against_forward
from tests.support.gpu import BUSY_REQUESTS, capture
from tests.support.rows import MEDIUM, favouring, make_rows, pack_bitmask
from tests.support.user_layers import CountingLayer

VOCAB, GREEDY = 300, SamplingParams(temperature=0)
REQUESTS = [
    *BUSY_REQUESTS,
    {"top_p": 0.95, "top_p_decay": 0.5, "top_p_reset_id": 0, "temperature": 2},
    {"top_p": 0.95, "top_p_decay": 0.7, "temperature": 2, "max_tokens": 7, "logprobs": 1},
    {"frequency_penalty": 3, "temperature": 0},
    {"end_ids": [0, 1], "min_tokens": 2},
    {"bad_words": [[0, 0], [0, 1]], "no_repeat_ngram_size": 2},
    {"dry_multiplier": 3, "dry_allowed_length": 1, "temperature": 0.5},
    {"thinking_budget": 2, "thinking_start": [2], "thinking_end": [250, 251]},
    {"stop_words": [[0, 0]], "min_tokens": 2, "temperature": 0.3},
    {"xtc_probability": 0.5, "xtc_threshold": 0.05, "typical_p": 0.9, "allowed_ids": range(40)},
    {"top_n_sigma": 3, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01},
]


def listed(result):
    return {name: getattr(result, name).tolist() for name in VERIFY_FIELDS}


def forcing(backend, *rows):
    """Logits `[B, K + 1, V]` that allow one token at each position."""
    return backend.tensor(torch.stack([favouring(row, VOCAB) for row in rows]))


def by_position(rows, steps, vocab=VOCAB, dtype=torch.float32):
    return make_rows("sorted", rows * steps, vocab, dtype).view(rows, steps, vocab)


@everywhere
def test_tokens_and_log_probs_are_those_of_forward(backend):
    check_against_forward(backend, REQUESTS, by_position(len(REQUESTS), 12))


@on("emulated", "gpu")
def test_a_large_batch_goes_one_depth_at_a_time(backend, monkeypatch):
    monkeypatch.setattr(cuda_verify, "MAX_AHEAD", 0)
    check_against_forward(backend, REQUESTS, by_position(len(REQUESTS), 8))


def test_rows_that_several_blocks_share(backend):
    logits = by_position(2, 8, MEDIUM, torch.bfloat16)
    check_against_forward(backend, [{"top_p": 0.9, "logprobs": 2}, {"presence_penalty": 1}], logits)


def test_each_position_has_its_own_grammar_mask(backend):
    allowed = torch.rand(4 * 8, VOCAB, generator=torch.Generator().manual_seed(0)) < 0.3
    masks = pack_bitmask(allowed).view(4, 8, -1)
    check_against_forward(backend, REQUESTS[:4], by_position(4, 8), masks)


@alone
def test_a_users_layer_sees_accepted_drafts_only(backend):
    settings = [{"temperature": 0}] * 3
    check_against_forward(backend, settings, by_position(3, 12), layers=[CountingLayer])


@alone
def test_the_layer_works_alone(backend):
    layer = backend.layer(SpeculativeLayer, 1, VOCAB)
    layer.setup([0], SamplingParams(top_k=1, end_ids=[6]))
    out = layer.forward(forcing(backend, [4, 5, 6, 7]), [0], [[4, 5, 6]])
    assert (out.token_ids.tolist(), layer.output_ids(0)) == ([[4, 5, 6, -1]], [4, 5, 6])


@pytest.mark.parametrize("with_probs", [False, True])
def test_drafts_are_cut_by_a_stop_a_limit_or_their_own_end(backend, with_probs):
    settings = [{"end_ids": [5]}, {"max_tokens": 2}, {}, {}, {}, {}, {}]
    decoder, slots = backend.decoder(7, VOCAB, max_seq_len=6), list(range(7))
    decoder.setup(slots, seeded(settings), [[], [], [1, 1, 1], [], [], [], []])
    drafts = [[4, 5, 6]] * 3 + [[4, -1, 6], [-1, -1, -1], [4, VOCAB, 6], [4, 5 + 2**32, 6]]
    probs = backend.tensor(torch.full((7, 3, VOCAB), 1 / VOCAB)) if with_probs else None
    out = decoder.verify(
        forcing(backend, *[[4, 5, 6, 7]] * 7), slots, backend.tensor(drafts), probs
    )
    assert [decoder.output_ids(slot) for slot in slots] == [[4, 5, 6][:n] for n in out.num_tokens]
    assert out.num_tokens.tolist() == [2, 2, 3, 2, 1, 2, 2]
    assert out.finish_reasons.tolist() == [oracle.END_ID, oracle.LENGTH, oracle.LENGTH, 0, 0, 0, 0]


@pytest.mark.parametrize("with_probs", [False, True])
def test_a_ban_sees_the_drafts_before_it(backend, with_probs):
    decoder, logits = backend.decoder(1, VOCAB), forcing(backend, [8, 9, 4])
    logits[0, 1, 3] = -50
    decoder.setup([0], SamplingParams(bad_words=[[7, 8, 9]]), outputs=[[7]])
    probs = logits[:, :2].softmax(2) if with_probs else None
    assert decoder.verify(logits, [0], [[8, 9]], probs).token_ids.tolist() == [[8, 3, -1]]


def test_skipped_frozen_free_and_failing_rows(backend):
    decoder = backend.decoder(5, VOCAB, max_rows=7)
    decoder.setup(range(4), SamplingParams(end_ids=[9]), outputs=[[9], [], [], []])
    logits = forcing(backend, *[[4, 5, 6]] * 7)
    logits[4, 0, 0] = logits[5, 1, 0] = logits[6, 2, 0] = math.nan
    slots, drafts = backend.tensor([-1, 0, 4, 99, 1, 2, 3]), [[4, 5]] * 6 + [[4, 8]]
    out = decoder.verify(logits, slots, drafts)
    assert out.token_ids.tolist() == [[-1] * 3] * 5 + [[4, -1, -1], [4, 5, -1]]
    assert out.path.tolist() == [[-1] * 2] * 5 + [[0, -1]] * 2
    assert out.num_tokens.tolist() == [0, 0, 0, 0, 0, 1, 2]
    assert out.finish_reasons.tolist() == [0, oracle.END_ID, *[oracle.ERROR] * 4, 0]
    assert (out.top_ids == -1).all() and not out.log_probs.any()


def test_no_drafts_no_rows_any_layout_and_out(backend):
    decoder = backend.decoder(1, VOCAB)
    decoder.setup([0], GREEDY)
    assert decoder.verify(forcing(backend, [4]), [0], [[]]).token_ids.tolist() == [[4]]
    assert decoder.verify(forcing(backend, [4, 5])[:0], [], []).token_ids.shape == (0, 2)
    padded = torch.nn.functional.pad(forcing(backend, [5, 6]), (1, 2), value=math.nan)
    out = decoder.verify(padded[:, :, 1:], [0], backend.tensor([[5]], torch.int32))
    strided = forcing(backend, [7, 8]).mT.contiguous().mT
    assert decoder.verify(strided, [0], backend.tensor([[1]], torch.uint8), out=out) is out
    assert (out.token_ids.tolist(), decoder.output_ids(0)) == ([[7, -1]], [4, 5, 6, 7])


#   root -+- 0:(4) -+- 2:(6)
#         |         +- 3:(7) --- 5:(8)
#         +- 1:(5) --- 4:(7)
TREE, TREE_IDS = [-1, -1, 0, 0, 1, 3], [4, 5, 6, 7, 7, 8]


@everywhere
def test_a_tree_gives_the_accepted_path(backend):
    wanted = [[4, 7, 0, 0, 8, 0, 9], [5, 0, 7, 0, 0, 3, 0], [7] * 7, [4, 8, 0, 0, 0, 0, 0]]
    decoder, slots = backend.decoder(4, VOCAB), [0, 1, 2, 3]
    for parents in (TREE, backend.tensor([TREE] * 4, torch.int32)):
        decoder.setup(slots, GREEDY)
        out = decoder.verify(
            forcing(backend, *wanted), slots, [TREE_IDS] * 4, draft_parents=parents
        )
        assert [decoder.output_ids(s) for s in slots] == [[4, 7, 8, 9], [5, 7, 3], [7], [4, 8]]
        assert out.token_ids[0].tolist() == [4, 7, 8, 9, -1, -1, -1]
        assert [row[row >= 0].tolist() for row in out.path] == [[0, 3, 5], [1, 4], [], [0]]
    logits = forcing(backend, wanted[0])
    out = decoder.verify(logits, [0], [TREE_IDS], draft_parents=TREE, max_depth=1)
    assert (out.token_ids[0, :3].tolist(), out.path[0, :2].tolist()) == ([4, 7, -1], [0, -1])


def test_a_tree_draws_what_forward_draws(backend):
    """Every node has all three tokens as children, so two drafts are always accepted."""
    parents, ids = [-1] * 3 + [0] * 3 + [1] * 3 + [2] * 3, [0, 1, 2] * 4
    logits, slots = backend.tensor(4 * make_rows("flat", 13, 3)), list(range(8))
    plain, fast = (backend.decoder(8, 3, max_draft_tokens=12) for _ in range(2))
    for decoder in (plain, fast):
        decoder.setup(slots, SamplingParams(seed=1, frequency_penalty=1).split(8))
    out = fast.verify(logits.expand(8, -1, -1), slots, [ids] * 8, draft_parents=parents)
    nodes = torch.zeros_like(out.path[:, 0])
    for depth in range(3):
        tokens = plain.forward(logits[nodes], slots).token_ids
        assert torch.equal(out.token_ids[:, depth], tokens)
        nodes = 3 * nodes + 1 + tokens


def test_a_beam_cannot_be_verified(backend):
    decoder, logits = backend.decoder(4, VOCAB, max_beam_width=16), forcing(backend, [4, 5], [4, 5])
    decoder.setup([0, 1, 2], [*[SamplingParams(beam_width=2)] * 2, GREEDY])
    with pytest.raises(ValueError, match="slot 0, which is in a beam search"):
        decoder.verify(logits, [0, 2], [[4], [4]])
    out = decoder.verify(logits, backend.tensor([0, 2]), [[4], [4]])
    assert (out.finish_reasons.tolist(), out.num_tokens.tolist()) == ([oracle.ERROR, 0], [0, 2])


REFUSED = {
    "logits must have 3 dimensions": {"logits": torch.zeros(1, VOCAB)},
    r"\[B, K \+ 1, V\]": {"logits": torch.zeros(1, 0, VOCAB)},
    "max_draft_tokens=9": {"logits": torch.zeros(1, 10, VOCAB)},
    "draft_ids has the shape": {"draft_ids": torch.zeros(1, 3, dtype=torch.int64)},
    "draft_ids has a row of 3": {"draft_ids": [[1, 2, 3]]},
    f"draft_ids holds {VOCAB}": {"draft_ids": [[VOCAB]]},
    "draft_ids must hold integers": {"draft_ids": torch.zeros(1, 2)},
    "each row of draft_ids": {"draft_ids": [1]},
    "draft_probs has the shape": {"draft_probs": torch.zeros(1, 3, VOCAB)},
    "draft_probs has no columns": {"draft_probs": torch.zeros(1, 2, 0)},
    "without draft_probs": {"draft_probs": torch.zeros(1, 2, VOCAB), "draft_parents": [-1, 0]},
    "draft_parents holds 2": {"draft_parents": [-1, 2]},
    "draft_parents has 1 entries": {"draft_parents": [-1]},
    "needs draft_parents": {"max_depth": 1},
    "token_bitmask has the shape": {"token_bitmask": torch.zeros(1, 2, 10, dtype=torch.int32)},
    "out must be": {"out": 3},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_call_changes_nothing(message):
    decoder = DynamicDecodeLayer(1, VOCAB, device="cpu")
    decoder.setup([0], GREEDY)
    usual = {"logits": torch.zeros(1, 3, VOCAB), "batch_slots": [0], "draft_ids": [[0, 0]]}
    with pytest.raises((ValueError, TypeError), match=message):
        decoder.verify(**usual | REFUSED[message])
    assert decoder.output_ids(0) == []


@gpu_only
@pytest.mark.parametrize("rows", [len(REQUESTS), cuda_verify.MAX_AHEAD // 2])
@pytest.mark.parametrize("layers", [[], [CountingLayer]], ids=["built in", "user"])
def test_a_graph_serves_requests_admitted_later(backend, rows, layers):
    graphed, eager = (backend.decoder(rows, VOCAB, layers=layers) for _ in range(2))
    slots, logits = backend.tensor(range(rows)), backend.tensor(by_position(rows, 4))
    probs = logits[:, :3].softmax(2)
    drafts = probs.argmax(2)
    graphed.warmup(torch.float32)
    graph, replayed = capture(lambda: graphed.verify(logits, slots, drafts, probs))
    for settings in ([{}] * rows, (REQUESTS * rows)[:rows]):
        for decoder in (graphed, eager):
            decoder.setup(range(rows), seeded(settings))
        for _ in range(3):
            torch.cuda.set_sync_debug_mode("error")
            try:
                graph.replay()
                out = eager.verify(logits, slots, drafts, probs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert listed(replayed) == listed(out)
        assert out.num_tokens.max() > 1


@on("emulated")
@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)], ids=str)
def test_the_kernel_compiles(backend, capability):
    program = backend.decoder(1, VOCAB)._slots.backend.kernels.program(
        cuda_verify.VERIFY, torch.bfloat16
    )
    assert compile_cached(program.source, capability).startswith(b"\x7fELF")
