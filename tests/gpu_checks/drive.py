"""Launch every kernel on every way to select a token, in few launches, for compute-sanitizer."""

import contextlib
import math
import sys
from unittest import mock

import torch

from decoding import DynamicDecodeLayer, FinishReason, SamplingParams, ops
from decoding.bench.local_ranks import run_ranks
from decoding.kernels.cuda import operator_kernels
from decoding.kernels.jit import runtime
from decoding.layers import MinPLayer, TopPSamplingLayer
from decoding.ops import repeats
from tests import emulator
from tests.gpu_checks import parser_for
from tests.support.programs import all_kernels
from tests.support.rows import LARGE, SMALL, make_rows, pack_bitmask

BF16 = torch.bfloat16
SAMPLED = {"logprobs": 2, "logprobs_mode": "sampled"}
ROLLOUT = {"return_entropy": True, "return_kept": True}
SCORES = {"return_rank": True, "logprob_ids": [0, SMALL - 1]}
PROMPT = [5, 6, 7, 1500, 5, 6, 7, 9, 5, 6]

# A kind of row and a request, for each way to select.
SELECTIONS = [
    ("tied", {"temperature": 0}),
    ("zipf", {"temperature": 1.3, "logprobs": 5}),
    ("zipf", {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 5}),
    ("tied", {"top_k": 300, **SAMPLED}),
    ("flat", {"top_k": 1500, "top_p": 0.8, "top_p_mode": "clipped", **SAMPLED}),
    ("flat", {"top_p": 0.5}),
    ("zipf", {"top_p": 0.3}),
    ("equal", {"top_p": 0.4, "top_p_mode": "clipped"}),
    ("equal", {"top_k": 9}),
]
LAYERS = [
    ("zipf", {"temperature": 0, "logprobs": 3, "logit_bias": {3: 2.0, 700: -math.inf}}),
    ("sparse", {"min_p": 0.01, "logprobs": 2, "logprobs_mode": "processed"}),
    ("zipf", {"top_p": 0.9, "top_p_decay": 0.9, "frequency_penalty": -0.3, **SAMPLED}),
    ("zipf", {"top_k": 20, "min_p": 0.01, "min_p_last": True}),
    ("zipf", {"dry_multiplier": 1, "dry_breakers": [[1500]], "repetition_penalty": 1e-35}),
    ("zipf", {"top_p": 0.9, "top_p_decay": 0.5, "top_p_reset_id": 7, "stop_words": [[7, 9]]}),
    ("flat", {"bad_words": [[6, 8]], "no_repeat_ngram_size": 2}),
    ("flat", {"allowed_ids": range(0, 1900, 3), "end_ids": [3], "min_tokens": 2}),
    ("flat", {"thinking_budget": 1, "thinking_start": [9], "thinking_end": [10, 11]}),
    ("zipf", {"top_n_sigma": 2, "typical_p": 0.8}),
    ("zipf", {"epsilon_cutoff": 1e-4, "eta_cutoff": 1e-3, "max_tokens": 1}),
    ("zipf", {"xtc_probability": 1, "xtc_threshold": 0.02}),
    ("zipf", {"top_k": 100, "logprobs": 2, "logit_bias": {3: 30.0}}),
    ("zipf", {"min_p": 0.01}),
    ("zipf", {"top_k": 30, "top_p": 0.5, "top_p_joint": True, "logprobs": 2, **SCORES}),
    ("flat", {"top_k": 900, "top_p": 0.3, "top_p_joint": True, **SAMPLED, **SCORES}),
    ("zipf", {"reverse_penalties": True, "repetition_penalty": 2, "logit_bias": {5: 1}}),
    ("zipf", {"top_p": 0.8, **SAMPLED, **ROLLOUT}),
    ("sparse", {"presence_penalty": 1, **ROLLOUT}),
    ("zipf", {"min_p": 0.01, "typical_p": 0.5, **SAMPLED, **ROLLOUT}),
    ("zipf", {"allowed_ids": [3], "bad_words": [[3]], "fallback_id": 1}),
    ("zipf", {"top_h": 0.6, "dynatemp_range": 0.5, **SAMPLED}),
    ("zipf", {"top_k": 40, "typical_p": 0.5, "dynatemp_range": 0.5, "temperature_last": True}),
    ("flat", {"repetition_penalty": 1.3, "presence_penalty": 1, "penalty_window": 3}),
    ("flat", {"sequence_bias": {(7, 8): 2, (9, 7, 8): 1}, "no_repeat_ngram_size": 18}),
    ("flat", {"begin_suppress_tokens": [3], "forced_eos_token_id": [5, 1900], "max_tokens": 2}),
]


def placed(backend, rows, offset=0):
    """`rows` on the device, each `offset` elements past a multiple of 16 bytes.

    The allocation ends with the 16-byte word that holds the last logit: kernels may read that far.
    """
    padding = offset, -(offset + rows.shape[-1]) % (16 // rows.itemsize)
    padded = torch.nn.functional.pad(rows, padding, value=math.nan)
    return backend.tensor(padded).narrow(-1, offset, rows.shape[-1])


def rows_of(cases, vocab, dtype):
    return torch.cat([make_rows(kind, 1, vocab, dtype, i) for i, (kind, _) in enumerate(cases)])


def admit(layer, cases):
    slots = list(range(len(cases)))
    params = [SamplingParams(seed=i, **settings) for i, (_, settings) in enumerate(cases)]
    layer.setup(slots, params, [PROMPT] * len(slots))
    return slots


def read(result, errors=0):
    """Copy a result to the host, where initcheck reports any part that was not written."""
    assert (result.finish_reasons.cpu() == FinishReason.ERROR).sum() == errors
    for tensor in vars(result).values():
        if isinstance(tensor, torch.Tensor):
            tensor.cpu()


def steps(backend):
    cases = SELECTIONS + LAYERS
    decoder, rows = (
        backend.decoder(len(cases), SMALL, max_kept=300),
        rows_of(cases, SMALL, torch.float32),
    )
    slots = admit(decoder, cases)
    read(decoder.forward(placed(backend, rows), slots))
    decoder.append(slots, [[7, 9]] * len(slots))
    decoder.rewind(slots, 1)
    mask = backend.tensor(pack_bitmask(torch.arange(SMALL).expand(len(slots), -1) != 4))
    forced = [7 if slot % 2 else -1 for slot in slots]
    read(decoder.forward(placed(backend, rows, 1), slots, mask, True, forced_ids=forced))
    long = SamplingParams(no_repeat_ngram_size=40, repetition_penalty=1.2, penalty_window=550)
    decoder.setup([6], long, [PROMPT * 60], [PROMPT])
    word = [*PROMPT * 4, 5]  # so many tokens of words and of output go through the sieve
    sifted = SamplingParams(
        stop_words=[[*word, 8], [8, 8]],
        dry_multiplier=1,
        dry_breakers=[word],
        thinking_budget=900,
        thinking_start=word,
        thinking_end=[*word, 8],
    )
    decoder.setup([4], sifted, [PROMPT], [PROMPT * 60])
    padded = backend.tensor([[*PROMPT, -1]])
    decoder.setup([5], SamplingParams(), padded, padded)
    rows[0, 17], rows[1, 1999], rows[2] = math.nan, math.inf, -math.inf
    decoder.release([3])
    unchecked = backend.tensor([0, 1, 2, 3, -1, len(slots), -7])
    read(decoder.forward(placed(backend, rows[:7]), unchecked), errors=5)


def moves(backend):
    """Forks by one block and by several, of rows of tokens that are aligned and that are not."""
    for max_seq_len in (16384, 19):
        decoder = backend.decoder(2 * len(LAYERS), SMALL, max_seq_len=max_seq_len)
        slots, logits = (
            admit(decoder, LAYERS),
            placed(backend, rows_of(LAYERS, SMALL, torch.float32)),
        )
        forks = [slot + len(slots) for slot in slots]
        decoder.append(slots, [[7, 9]] * len(slots))
        decoder.fork(slots, forks)
        decoder.fork([2], forks[-1:], seeds=[5])
        states = decoder.export(forks)
        decoder.update(forks, [state.params for state in states[::-1]])
        decoder.restore(slots, states[::-1])
    read(decoder.forward(logits, forks).to("cpu", non_blocking=True))


def wide_steps(backend):
    """Several blocks share a row, and its tiles take several rounds."""
    cases = [
        *SELECTIONS,
        ("flat", {"top_p": 0.5, "presence_penalty": 1}),
        ("zipf", {"top_p": 0.98, **SAMPLED}),
        ("zipf", {"typical_p": 0.9}),
    ]
    decoder, rows = backend.decoder(len(cases), LARGE), rows_of(cases, LARGE, BF16)
    slots = admit(decoder, cases)
    read(decoder.forward(placed(backend, rows), slots))
    read(decoder.forward(placed(backend, rows[1:3], 1), slots[1:3]))


def rewrite(backend):
    decoder = backend.layer(DynamicDecodeLayer, 2, SMALL, fuse=False)
    logits = placed(backend, rows_of(LAYERS[:2], SMALL, torch.float32))
    read(decoder.forward(logits, admit(decoder, LAYERS[:2])))
    layer, cases = backend.layer(MinPLayer, 1, SMALL), [("zipf", {"min_p": 0.1})]
    rows = rows_of(cases, SMALL, torch.float32)
    layer.forward(placed(backend, rows, 1), admit(layer, cases)).cpu()


def from_probs(backend):
    layer, cases = backend.layer(TopPSamplingLayer, 3, SMALL), SELECTIONS[5:8]
    probs = rows_of(cases, SMALL, torch.float32).softmax(-1)
    read(layer.forward(placed(backend, probs), admit(layer, cases), from_probs=True))


def verify(backend):
    cases = [SELECTIONS[0], SELECTIONS[2], LAYERS[2]]
    decoder = backend.decoder(len(cases), SMALL)
    rows = rows_of(cases, SMALL, torch.float32)[:, None].repeat(1, 3, 1)
    slots, logits = admit(decoder, cases), placed(backend, rows)
    drafts = backend.tensor(rows[:, 1:].argmax(-1))
    read(decoder.verify(logits, slots, drafts))
    read(decoder.verify(logits, slots, drafts, placed(backend, (4 * rows[:, 1:]).softmax(-1))))
    for sharpness in (0.5, 4):
        probs = placed(backend, (sharpness * rows[:, 1:]).softmax(-1))
        read(decoder.verify(logits, slots, drafts, probs, block=True))
    read(decoder.verify(logits, slots, drafts, draft_parents=backend.tensor([-1, -1])))
    starts = backend.tensor([0, 3, 4, 6])
    read(decoder.verify(logits.flatten(0, 1)[:6], slots, drafts, cu_num_logits=starts))
    # Rejected drafts whose distributions leave a tiny residual, and none; and a row that fails.
    rows[..., 0] = -math.inf
    probs = rows[:, 1:].softmax(-1) * torch.tensor([0.9999, 1.01, 1])[:, None, None]
    probs[..., 0], rows[2, :, 1] = 1e-4, math.nan
    slots, logits = admit(decoder, [("zipf", {})] * 3), placed(backend, rows)
    read(decoder.verify(logits, slots, [[0, 0]] * 3, placed(backend, probs)), errors=1)


def beams(backend):
    decoder, slots = backend.decoder(4, SMALL, max_beam_width=16), [0, 1, 2, 3]
    params = SamplingParams(beam_width=4, end_ids=[0], max_tokens=3, repetition_penalty=1.1)
    decoder.setup(slots, params, [PROMPT] * 4)
    for step in range(3):
        read(decoder.forward(placed(backend, make_rows("sorted", 4, SMALL, seed=step)), slots))
    assert decoder.beams(0)


def sample(backend):
    logits = placed(backend, rows_of(SELECTIONS[:4], SMALL, torch.float32))
    top_k, top_p = backend.tensor([1, 0, 50, 900]), backend.tensor([1, 0.9, 0.9, 1])
    out = ops.sample(logits, top_k=top_k, top_p=top_p, seed=0, logprobs=2, return_probs=True)
    assert all(tensor.cpu().any() for tensor in out)
    history = backend.tensor([PROMPT] * 4)
    valid = ops.sample_greedy(logits, history, 9, top_k, top_p, 0.8, repetition_penalty=1.2)
    assert valid.cpu().all()
    assert ops.token_penalty_once(history, logits, 1.2).cpu().isfinite().all()


def score(backend):
    logits = placed(backend, rows_of(SELECTIONS[:3], SMALL, torch.float32), 1)
    assert all(x.cpu().any() for x in ops.score(logits, backend.tensor([5, 2002, -1]), top_n=3))


def wide_score(backend):
    logits = placed(backend, rows_of(SELECTIONS[:1], LARGE, BF16))
    assert all(x.cpu().any() for x in ops.score(logits, backend.tensor([LARGE - 1]), top_n=1))


def training(backend):
    """By filters, by a list that is gathered and by one that becomes a mask."""
    rows, tokens = rows_of(SELECTIONS[:4], SMALL, torch.float32), backend.tensor([5, 2002, -1, 0])
    filters = {"top_k": backend.tensor([0, 50, 0, 0]), "top_p": backend.tensor([1, 0.9, 1, 0.9])}
    for width in (0, 9, 2049):
        logits, lists = (
            placed(backend, rows, width % 2).requires_grad_(),
            torch.arange(width) % SMALL,
        )
        out = ops.score_for_training(
            logits,
            tokens,
            **filters,
            top_p_mode="clipped",
            kept_ids=backend.tensor(lists.repeat(4, 1)),
            inplace_backward=width == 9,
        )
        assert torch.autograd.grad(out.entropy.sum(), logits)[0].cpu().isfinite().all()


def shards(backend):
    rows = rows_of(SELECTIONS, 2016, BF16)

    def rank(ranks):
        decoder = DynamicDecodeLayer(
            len(rows), SMALL, 2016, device=backend.device, process_group=ranks
        )
        columns = placed(backend, rows.chunk(ranks.size, 1)[ranks.rank], ranks.rank)
        read(decoder.forward(columns, admit(decoder, SELECTIONS)))

    run_ranks(2, rank)


SCENARIOS = (
    steps,
    moves,
    wide_steps,
    rewrite,
    from_probs,
    verify,
    beams,
    sample,
    score,
    wide_score,
    training,
    shards,
)


@contextlib.contextmanager
def recording(runtime_class):
    """Gives the list of the kernels that are launched."""
    launched, make = [], runtime_class.launcher

    def launcher(self, source, kernel):
        launch = make(self, source, kernel)
        return lambda *values: (launched.append(kernel), launch(*values))

    loaded_earlier = mock.patch.dict(operator_kernels._kernels, clear=True)
    called_earlier = mock.patch.dict(repeats._known, clear=True)
    with mock.patch.object(runtime_class, "launcher", launcher), loaded_earlier, called_earlier:
        yield launched


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("--only", choices=[scenario.__name__ for scenario in SCENARIOS])
    args = parser.parse_args(argv)
    on_gpu = args.backend.kind == "gpu"
    with (
        contextlib.nullcontext() if on_gpu else emulator.emulated(),
        recording(runtime.Gpu if on_gpu else emulator.Emulator) as launched,
    ):
        for scenario in SCENARIOS:
            if args.only in (None, scenario.__name__):
                scenario(args.backend)
    print(f"{len(launched)} launches of {len(set(launched))} kernels")
    if not args.only and (missed := all_kernels() - set(launched)):
        sys.exit(f"never launched: {', '.join(sorted(missed))}")


if __name__ == "__main__":
    main()
