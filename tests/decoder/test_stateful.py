"""Random sequences of calls on one decoder, against the oracle.

The lineup has a user's layer, so steps are fused only while no request uses that.

Before each step a second decoder is set up afresh from the oracle's record. Its results are checked
against the oracle, and the decoder that has lived through every call must give the same bits.
"""

import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from decoding import RequestState, SamplingParams
from tests import oracle
from tests.support.checked import RTOL, SLACK, Checked
from tests.support.moves import PaddedFatigueLayer, TiringRequest
from tests.support.rows import DTYPES, KINDS, make_rows, pack_bitmask
from tests.support.user_layers import Params

SLOTS, MAX_SEQ_LEN, DRAFTS = 3, 24, 2
PER_TOKEN = {"token_ids": -1, "log_probs": 0, "top_ids": -1, "top_log_probs": -math.inf}

# Ids below 5, which the rows favour, so that words match and penalties matter.
FEATURES = [
    *({"temperature": t} for t in (0, 1e-6, 0.6, 3)),
    *({"top_k": k} for k in (1, 3, 40, 600)),
    *({"top_p": p} for p in (0, 0.27, 0.63, 0.93)),
    {"top_p": 0.71, "top_p_mode": "clipped"},
    {"top_p": 0.93, "top_p_decay": 0.6, "top_p_min": 0.21, "top_p_reset_id": 1},
    {"min_p": 0.11},
    {"min_p": 0.31, "min_p_last": True},
    {"top_n_sigma": 1.3},
    {"typical_p": 0.73},
    {"epsilon_cutoff": 0.021},
    {"eta_cutoff": 0.013},
    {"xtc_probability": 0.5, "xtc_threshold": 0.11},
    {"logit_bias": {0: -math.inf, 4: 2.5}},
    *({"repetition_penalty": r} for r in (0.5, 1.7)),
    {"presence_penalty": 1.5, "penalize_prompt": True},
    *({"frequency_penalty": f} for f in (-0.25, 0.75)),
    {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_breakers": [[3]]},
    {"bad_words": [[1, 2], [4], [0, 0, 1]]},
    {"no_repeat_ngram_size": 2},
    {"allowed_ids": [1, 2, 4]},
    {"thinking_budget": 1, "thinking_start": [1], "thinking_end": [2, 3]},
    {"end_ids": [2], "min_tokens": 3},
    {"stop_words": [[0, 1], [3, 3]]},
    {"max_tokens": 6},
    *({"repetition_penalty": 1.4, "frequency_penalty": 1, "penalty_window": n} for n in (2, 5)),
    {"sequence_bias": {(1, 2): 2, (0, 1, 2): -1, (3, 3): -math.inf}},
    {"thinking_budget": 0, "thinking_start": [1], "thinking_message": [4], "thinking_end": [0]},
    {"forced_bos_token_id": 1, "forced_eos_token_id": [2, 3], "begin_suppress_tokens": [0, 4]},
    {"top_h": 0.83},
    {"dynatemp_range": 0.4},
    {"temperature": 0.8, "temperature_last": True},
    *({"fatigue": f} for f in (-0.5, 0.75, 2)),
]
LOG_PROBS = [{}, {"logprobs": 0}] + [
    {"logprobs": 3, "logprobs_mode": mode} for mode in ("raw", "processed", "sampled")
]
REFUSED = [
    lambda d, slots, row: d.setup([*slots, SLOTS], SamplingParams()),
    lambda d, slots, row: d.setup(slots, SamplingParams(), None, [[row.shape[1]]] * len(slots)),
    lambda d, slots, row: d.setup(slots, SamplingParams(), [[0] * MAX_SEQ_LEN] * len(slots)),
    lambda d, slots, row: d.setup(slots, SamplingParams(end_ids=[row.shape[1]])),
    lambda d, slots, row: d.forward(row.expand(2, -1), slots[:1] * 2),
    lambda d, slots, row: d.forward(row[:, 1:], slots[:1]),
    lambda d, slots, row: d.verify(row.expand(1, 2, -1), slots[:1], [[row.shape[1]]]),
    lambda d, slots, row: d.append(slots, [[0]] * (len(slots) - 1) + [[0, row.shape[1]]]),
    lambda d, slots, row: d.rewind(slots, [1] * (len(slots) - 1) + [-1]),
    lambda d, slots, row: d.fork(slots, slots[::-1]),
    lambda d, slots, row: d.update(slots, SamplingParams(end_ids=[row.shape[1]])),
    lambda d, slots, row: d.restore([*slots, SLOTS], d.export(slots) + d.export(slots[:1])),
    lambda d, slots, row: d.release([*slots, SLOTS]),
]

any_slot = st.integers(0, SLOTS - 1)
tokens = st.lists(st.integers(0, 4), max_size=6)
randoms = st.randoms(use_true_random=True)  # drawn as one seed, which keeps the examples varied


def approx_sum(total):
    return pytest.approx(total, rel=1e-5, abs=RTOL * MAX_SEQ_LEN, nan_ok=True)


def make_params(random):
    chosen = [*random.sample(FEATURES, random.randint(0, 5)), random.choice(LOG_PROBS)]
    return Params(**{name: x for part in chosen for name, x in part.items()})


def resumed(request):
    """What `setup` makes of a request's outputs."""
    return TiringRequest(
        request.params, request.prompt, request.output, request.sums[-1], MAX_SEQ_LEN
    )


def assert_identical(got, expected, name):
    """A token that is forced on a row of -inf has the raw log-prob NaN."""
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True, msg=name)


class Engine(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        self.backend, self.requests = backend, {}

    @initialize(vocab=st.sampled_from([5, 31, 257, 1001, 2003, 2048]), random=randoms)
    def build(self, vocab, random):
        sizes = {"max_batch_size": SLOTS, "vocab_size": vocab, "max_seq_len": MAX_SEQ_LEN}
        sizes["layers"] = [PaddedFatigueLayer]
        self.vocab, self.decoder = vocab, self.backend.decoder(**sizes)
        self.twin = Checked(self.backend, **sizes)
        for slot in range(SLOTS):
            self.setup(slot, [1, 0][:slot], random)

    def some_slots(self, random):
        return random.sample([-1, *self.requests], random.randint(1, len(self.requests)))

    def make_logits(self, random, rows, dtype):
        kind, seed = random.choice(KINDS), random.randrange(1000)
        logits = make_rows(kind, rows, self.vocab, seed=seed)
        logits[:, :5] = logits.max() + make_rows("tied", rows, 5, seed=seed)
        for row in logits:
            if random.random() < 0.12:
                columns = random.choice([[0], [3, self.vocab - 1], slice(None)])
                row[columns] = random.choice([math.nan, math.inf, -math.inf])
        return logits.to(dtype)

    def lay_out(self, random, logits):
        """A view on the device with any alignment and stride, amid NaNs."""
        before, after = random.choice([(0, 0), (0, -self.vocab % 8), (1, 2), (4, 1)])
        padded = torch.nn.functional.pad(logits, (before, after), value=math.nan)
        return self.backend.tensor(padded)[..., before:]

    def make_masks(self, random, rows):
        if random.random() < 0.75:
            return None
        return pack_bitmask(make_rows("flat", rows, self.vocab, seed=random.randrange(1000)) > -0.1)

    def start(self, decoder, slot, request):
        decoder.setup([slot], request.params, [request.prompt], [request.output], request.sums[-1:])

    def renew_twin(self):
        twin = self.twin.decoder
        self.twin.requests = self.requests  # so the twin's steps advance the oracle
        twin.setup(range(SLOTS), SamplingParams())  # which use no layer, like a free slot
        for slot, request in self.requests.items():
            again = resumed(request)
            if (again.output, again.reason) == (request.output, request.reason):
                self.start(twin, slot, request)
                continue
            # It has failed, or has been updated to parameters that would not have led here.
            state = RequestState(
                version=1,
                vocab_size=self.vocab,
                params=request.params,
                seed=request.params.seed,
                prompt=request.prompt,
                output=request.output,
                cum_log_prob=request.sums[-1],
                earlier_sums=(),
                finish_reason=request.reason,
                error="nan_logits" if request.reason == oracle.ERROR else None,
            )
            twin.restore([slot], [state])

    def check_ends(self, result, slots):
        for row, request in enumerate(map(self.requests.get, slots)):
            assert result.finish_reasons[row] == (request.reason if request else oracle.NONE)
            assert result.cum_log_probs[row].item() == approx_sum(
                request.sums[-1] if request else 0
            )

    @rule(slot=any_slot, prompt=tokens, random=randoms)
    def setup(self, slot, prompt, random):
        params = make_params(random)
        torch.manual_seed(random.getrandbits(32))
        self.decoder.setup([slot], params, [prompt])
        params = params.model_copy(update={"seed": self.decoder.seed(slot)})
        self.requests[slot] = TiringRequest(params, prompt, max_seq_len=MAX_SEQ_LEN)

    @rule(target_slot=any_slot, random=randoms)
    def resume(self, target_slot, random):
        slot = random.choice(list(self.requests))
        new = resumed(self.requests.pop(slot))
        self.decoder.release([slot])
        self.start(self.decoder, target_slot, new)
        self.requests[target_slot] = new

    @rule(random=randoms)
    def fork(self, random):
        source = random.choice(list(self.requests))
        targets = random.sample(sorted({*range(SLOTS)} - {source}), random.randint(1, SLOTS - 1))
        seeds = random.choice([None, [random.getrandbits(64) for _ in targets]])
        self.decoder.fork([source] * len(targets), targets, seeds=seeds)
        for row, slot in enumerate(targets):
            self.requests[slot] = self.requests[source].fork(seeds and seeds[row])

    @rule(random=randoms)
    def update(self, random):
        slots = random.sample(list(self.requests), random.randint(1, len(self.requests)))
        seeds = [random.choice([None, None, random.getrandbits(64)]) for _ in slots]
        params = [make_params(random).model_copy(update={"seed": seed}) for seed in seeds]
        self.decoder.update(slots, params)
        for slot, own, state in zip(slots, params, self.decoder.export(slots), strict=True):
            request = self.requests[slot]
            seed = request.params.seed if own.seed is None else own.seed
            request.update(own.model_copy(update={"seed": seed}))
            assert state.cum_log_prob == approx_sum(request.sums[-1])
            request.sums[-1] = state.cum_log_prob  # whether it has rounded to 0 matters to a rewind

    @rule(random=randoms)
    def move(self, random):
        """Through JSON, and through the twin."""
        slots = list(self.requests)
        targets = random.sample(range(SLOTS), len(slots))
        texts = [state.model_dump_json() for state in self.decoder.export(slots)]
        self.decoder.release(slots)
        states = [RequestState[Params].model_validate_json(text) for text in texts]
        self.twin.decoder.restore(slots, states)
        self.decoder.restore(targets, self.twin.decoder.export(slots))
        self.requests = dict(zip(targets, self.requests.values(), strict=True))

    @rule(added=tokens, random=randoms)
    def append(self, added, random):
        slot = random.choice(list(self.requests))
        as_tensor = self.backend.tensor([[*added, -1, 0]])
        self.decoder.append([slot], random.choice([[added], as_tensor]))
        self.requests[slot].append(added)

    @rule(random=randoms)
    def rewind(self, random):
        slot = random.choice(list(self.requests))
        generated = len(self.requests[slot].output)
        n = generated + 1 if random.random() < 0.1 else random.randint(0, generated)
        self.decoder.rewind([slot], n)
        self.requests[slot].rewind(n)

    @rule(call=st.sampled_from(REFUSED))
    def refuse(self, call):
        row = self.backend.tensor(torch.zeros(1, self.vocab))
        with pytest.raises(ValueError):
            call(self.decoder, list(self.requests), row)

    @rule(dtype=st.sampled_from(list(DTYPES.values())), steps=st.integers(1, 3), random=randoms)
    def forward(self, dtype, steps, random):
        slots = self.some_slots(random)
        self.renew_twin()
        for _ in range(steps):
            logits = self.make_logits(random, len(slots), dtype)
            masks = self.make_masks(random, len(slots))
            expected = self.twin.step(logits, slots, masks)
            result = self.decoder.forward(
                self.lay_out(random, logits),
                random.choice([slots, self.backend.tensor(slots)]),
                None if masks is None else self.backend.tensor(masks),
            )
            for name in (*PER_TOKEN, "num_tokens"):
                assert_identical(getattr(result, name), getattr(expected, name), name)
            self.check_ends(result, slots)

    def make_positions(self, random, rows):
        # Each dtype is one more build of the kernel.
        dtypes = list(DTYPES.values()) if self.backend.kind == "cpu" else [torch.float32]
        logits = self.make_logits(random, rows * (DRAFTS + 1), random.choice(dtypes))
        return logits.view(rows, DRAFTS + 1, -1)

    @rule(random=randoms)
    def verify(self, random):
        """The twin steps on for as long as the drafts, which are made up meanwhile, are right."""
        slots = self.some_slots(random)
        self.renew_twin()
        logits, going = self.make_positions(random, len(slots)), torch.tensor(slots)
        drafts, steps = torch.zeros(len(slots), DRAFTS + 1, dtype=torch.int64), []
        for depth in range(DRAFTS + 1):
            steps.append(self.twin.step(logits[:, depth], going.tolist()))
            for row, token in enumerate(steps[-1].token_ids.tolist()):
                drafts[row, depth] = random.choice([token] * 4 + [-1, (token + 1) % self.vocab])
            going[drafts[:, depth] != steps[-1].token_ids] = -1
        drafts = self.backend.tensor(drafts[:, :DRAFTS])
        result = self.decoder.verify(self.lay_out(random, logits), slots, drafts)
        added = torch.stack([step.num_tokens for step in steps], 1) > 0
        for name, filler in PER_TOKEN.items():
            expected = torch.stack([getattr(step, name) for step in steps], 1)
            expected[~added] = filler
            assert_identical(getattr(result, name), expected, name)
        assert result.num_tokens.tolist() == added.sum(1).tolist()
        self.check_ends(result, slots)

    @precondition(lambda self: any(r.reason == oracle.NONE for r in self.requests.values()))
    @rule(random=randoms)
    def verify_by_rejection(self, random):
        """Whatever is accepted or drawn, the oracle could have drawn it, with that log-prob."""
        slot = random.choice([s for s, r in self.requests.items() if r.reason == oracle.NONE])
        request, logits = self.requests[slot], self.make_positions(random, 1)
        drafts = [random.choices(range(5), k=DRAFTS)]
        probs = self.backend.tensor(torch.full((1, DRAFTS, self.vocab), 1 / self.vocab))
        result = self.decoder.verify(self.lay_out(random, logits), [slot], drafts, probs)
        for depth, row in enumerate(logits[0].float().numpy()):
            token, log_prob = result.token_ids[0, depth].item(), result.log_probs[0, depth].item()
            if request.fails(row):
                request.reason = oracle.ERROR
                break
            assert token >= 0
            assert request.distribution(row, slack=SLACK)[token] > 0
            if request.params.logprobs is not None:
                expected = request.log_probs(row)[token]  # NaN for a token forced on a row of -inf
                assert log_prob == pytest.approx(expected, rel=1e-5, abs=1e-2, nan_ok=True)
            request.append([token], log_prob)
            if request.reason != oracle.NONE or [token] != drafts[0][depth : depth + 1]:
                break
        self.check_ends(result, [slot])

    @invariant()
    def outputs_are_the_oracles(self):
        outputs = self.decoder.outputs(list(self.requests))
        for (slot, request), output in zip(self.requests.items(), outputs, strict=True):
            assert self.decoder.output_ids(slot) == output == request.output
            assert (self.decoder.error(slot) is None) == (request.reason != oracle.ERROR)


def test_any_sequence_of_calls_follows_the_oracle(backend):
    run_state_machine_as_test(
        lambda: Engine(backend),
        settings=settings(
            max_examples=backend.pick(emulated=15, cpu=25, gpu=25),
            stateful_step_count=35,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],  # the calls up to a failure are printed, and few
            suppress_health_check=list(HealthCheck),
        ),
    )
