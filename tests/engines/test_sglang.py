"""The plugin for SGLang, between stand-ins for the engine's objects. sglang/ has the real ones."""

import dataclasses
import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from decoding import DynamicDecodeLayer
from decoding.engines import sglang as plugin
from decoding.engines.log import Log
from decoding.engines.sglang import engine, tested
from decoding.engines.sglang.pipeline import Pipeline
from decoding.engines.sglang.slots import Slots
from tests.support.rows import pack_bitmask

VOCAB, END_ID, STOCK_TOKEN = 64, 63, 50
LOWEST = torch.finfo(torch.float32).min
FALLING = -torch.arange(VOCAB, dtype=torch.float32)
ENGINE = engine.Engine(
    vocab_size=VOCAB,
    refusal=lambda: None,
    is_watermarked=lambda req: req.watermarked,
    stop_token_ids=lambda req: [END_ID],
    grammar_mask=lambda grammars: grammars[0],
    check_nan=lambda logits: None,
    to_device=lambda values: torch.tensor(values, dtype=torch.int64),
    original_logprobs=False,
    sampling_ranks=1,
    always_syncs=False,
)
GREEDY = {
    "temperature": 1.0,
    "top_k": 1,
    "top_p": 1.0,
    "min_p": 0.0,
    "sampling_seed": None,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": None,
    "min_new_tokens": 0,
    "custom_params": None,
}
SAMPLED = {"temperature": 50.0, "top_k": 1 << 30}


class Req:
    custom_logit_processor = beam_group = to_finish = None
    return_sampling_mask = watermarked = ended = False

    def __init__(self, prompt=(1,), output=(), top=None, ids=None, **params):
        self.origin_input_ids, self.output_ids = list(prompt), list(output)
        self.sampling_params = SimpleNamespace(**GREEDY | params)
        self.return_logprob = top is not None
        self.logprob = SimpleNamespace(top_logprobs_num=top or 0, token_ids_logprob=ids)

    def finished(self):
        return self.ended


class Stock:
    """Overwrites the logits, as SGLang's pipeline does, and reports marks for log-probs."""

    calls = 0

    def sample(self, output, forward_batch):
        self.calls += 1
        rows = len(output.next_token_logits.zero_())
        output.next_token_logprobs = torch.full((rows,), -7.0)
        for name in "top_logprobs", "token_ids_logprobs":
            for part in "val", "idx":
                setattr(output, f"next_token_{name}_{part}", ["stock"] * rows)
        return torch.full((rows,), STOCK_TOKEN, dtype=torch.int32)


class Scheduler:
    def __init__(self, seed="0", **changes):
        self.engine, self.stock = dataclasses.replace(ENGINE, **changes), Stock()
        self.slots = Slots(self.engine, self.build, 2, seed)
        self.pipeline = Pipeline(self.stock, self.engine, self.slots)

    @staticmethod
    def build(slots):
        limits = {"max_rows": 16, "max_logprobs": 6, "prompt_placeholders": True}
        return DynamicDecodeLayer(slots, VOCAB, max_seq_len=64, device="cpu", **limits)

    def step(self, reqs, logits=FALLING, mask=None):
        """The tokens. They are not appended to the requests: under overlap that comes later."""
        self.pipeline.launched = reqs
        self.output = SimpleNamespace(next_token_logits=logits.repeat(len(reqs), 1))
        info = SimpleNamespace(grammars=mask and [mask], sampling_seeds=None)
        wanted = any(req.return_logprob for req in reqs)
        batch = SimpleNamespace(sampling_info=info, return_logprob=wanted)
        return self.pipeline.sample(self.output, batch).tolist()

    def run(self, req, steps=1, **options):
        self.slots.admit([req])
        return [self.step([req], **options)[0] for _ in range(steps)]


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(engine.log, "once", Log("sglang.decoding").once)


def test_without_the_switch_nothing_of_sglang_is_looked_at(monkeypatch):
    monkeypatch.delenv("DECODING_SAMPLER", raising=False)
    with mock.patch.object(tested, "checksum") as checksum:
        plugin.register()
    assert not checksum.called and "decoding.engines.sglang.hooks" not in sys.modules


def test_an_sglang_without_the_tested_code_gets_a_message_and_no_hooks(monkeypatch, caplog):
    monkeypatch.setenv("DECODING_SAMPLER", "1")
    monkeypatch.setitem(sys.modules, "sglang", None)
    plugin.register()
    assert "The stock sampler serves all requests" in caplog.text
    assert "decoding.engines.sglang.hooks" not in sys.modules


def test_another_plugins_hook_on_what_we_replace_is_noticed():
    assert (
        tested.hooked_by_others(["sglang.srt.layers.sampler.Sampler"]) == "layers.sampler.Sampler"
    )
    assert tested.hooked_by_others(["sglang.srt.layers.sampler.Sampler.forward"])
    assert tested.hooked_by_others(["sglang.srt.managers.scheduler.Scheduler.run_batch"]) is None


def test_penalties_come_in_sglangs_order_and_ignore_the_prompt():
    scheduler, logits = Scheduler(), torch.zeros(VOCAB)
    logits[:2] = 3
    penalties = {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 2.0}
    req = Req([0], [1, 1], top=0, ids=[0, 1, 2], logit_bias={"1": 4}, **penalties)
    assert scheduler.run(req, logits=logits) == [1]
    first, second, third = scheduler.output.next_token_token_ids_logprobs_val[0].tolist()
    assert (first - third, second - third) == pytest.approx((3, (3 - 1 - 2 * 0.5) / 2 + 4))
    assert scheduler.stock.calls == 0


def test_penalize_prompt_makes_all_penalties_count_the_prompt():
    extras = {"penalize_prompt": True}
    assert Scheduler().run(Req([0], presence_penalty=2.0, custom_params=extras)) == [1]
    req = Req([0], repetition_penalty=2.0, custom_params=extras)
    assert Scheduler().run(req, logits=FALLING + 9) == [1]


def test_a_dynamic_temperature_leaves_a_greedy_request_greedy():
    def tokens(**fields):
        req = Req(custom_params={"dynatemp_range": 50}, sampling_seed=1, **fields)
        return set(Scheduler().run(req, 8, logits=FALLING / 1000))

    assert tokens() == {0} != tokens(top_k=1 << 30, temperature=1e-5)


@pytest.mark.parametrize("filters", [{"top_k": 3}, {"top_k": 1 << 30, "min_p": 0.4}])
def test_top_p_is_measured_on_the_whole_row(filters):
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1] + [0] * (VOCAB - 4)).log()
    assert set(Scheduler().run(Req(top_p=0.75, **filters), 50, logits=logits)) == {0, 1, 2}


def test_a_request_goes_on_after_an_end_id_and_after_a_row_of_nans():
    scheduler, req = Scheduler(), Req(min_new_tokens=1)
    assert scheduler.run(req, 2, logits=-FALLING) == [END_ID - 1, END_ID]
    assert scheduler.step([req], torch.full((VOCAB,), math.nan)) == [0]
    assert scheduler.step([req], FALLING.roll(5)) == [5]


def test_admission_leaves_the_decoder_alone_until_the_next_step():
    scheduler, old, new = Scheduler(), Req(presence_penalty=2.0), Req(output=[7])
    scheduler.run(old, 2)
    slot = scheduler.slots.served[old].slot
    scheduler.slots.release(old)
    scheduler.slots.admit([new])
    assert scheduler.slots.decoder.output_ids(slot) == [0, 1]
    old.ended = True
    assert scheduler.step([old, new], FALLING.roll(3))[1] == 3
    scheduler.step([old])
    assert scheduler.slots.decoder.output_ids(slot) == [7, 3]
    assert scheduler.stock.calls == 0


def test_a_seeded_request_survives_chunks_growth_and_retraction():
    def make():
        extras = {"no_repeat_ngram_size": 1}
        return Req([*range(30), 10**9], sampling_seed=4, custom_params=extras, **SAMPLED)

    alone = Scheduler().run(make(), 12)
    assert len(set(alone)) == 12 and min(alone) >= 30

    scheduler, req, others = Scheduler(), make(), [Req() for _ in range(4)]
    scheduler.run(req)  # a chunk's token is dropped
    tokens = scheduler.run(req, 4)
    scheduler.slots.admit(others)
    tokens += [scheduler.step([*others, req])[-1] for _ in range(4)]
    assert scheduler.slots.decoder.capacity.max_batch_size == 8
    req.output_ids = tokens[:-1]  # so is the token that was in flight
    assert tokens[:-1] + scheduler.run(req, 5) == alone


def test_ranks_draw_alike_for_unseeded_requests_whatever_torchs_generator_does():
    def tokens(seed):
        torch.rand(1)
        scheduler = Scheduler(seed)
        return [scheduler.run(Req(**SAMPLED), 8) for _ in range(2)]

    first, second = tokens("7 0")
    assert [first, second] == tokens("7 0") != tokens("7 1") and first != second


def test_log_probs_are_one_tensor_if_all_ask_for_as_many_and_otherwise_rows():
    scheduler, reqs = Scheduler(), [Req(top=2), Req(), Req(top=2), Req(top=1, ids=[5, 3])]
    scheduler.slots.admit(reqs)
    scheduler.step(reqs[:3])
    assert scheduler.output.next_token_top_logprobs_idx[::2].tolist() == [[0, 1]] * 2
    scheduler.step(reqs)
    output, expected = scheduler.output, FALLING.log_softmax(0)
    assert [x.tolist() for x in output.next_token_top_logprobs_idx] == [[0, 1], [], [0, 1], [0]]
    assert output.next_token_token_ids_logprobs_idx == [[], [], [], [5, 3]]
    assert torch.allclose(output.next_token_token_ids_logprobs_val[3], expected[[5, 3]])
    assert torch.allclose(output.next_token_logprobs[[0, 2, 3]], expected[0])


def test_places_of_probability_0_get_distinct_ids_and_a_finite_value():
    allowed = torch.zeros(1, VOCAB, dtype=torch.bool)
    allowed[0, [1, 9]] = True
    scheduler = Scheduler()
    assert scheduler.run(Req(top=5), mask=SimpleNamespace(vocab_mask=pack_bitmask(allowed))) == [1]
    assert scheduler.output.next_token_top_logprobs_idx.tolist() == [[1, 9, 0, 2, 3]]
    assert scheduler.output.next_token_top_logprobs_val[0, 2:].tolist() == [LOWEST] * 3


@pytest.mark.parametrize("mask", [torch.zeros(1, VOCAB).bool(), torch.zeros(1, 1).int()])
def test_a_mask_of_another_form_is_applied_by_its_grammar(mask):
    grammar = SimpleNamespace(vocab_mask=mask, apply=lambda x: x[:, :40].fill_(-math.inf))
    assert Scheduler().run(Req(), mask=grammar) == [40]


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("custom_logit_processor", "code", "a custom logit processor"),
        ("return_sampling_mask", True, "return_sampling_mask"),
        ("beam_group", object(), "beam search"),
        ("watermarked", True, "a watermark"),
        ("logprob", SimpleNamespace(top_logprobs_num=7, token_ids_logprob=None), "max_logprobs=7"),
    ],
)
def test_only_its_own_row_goes_to_the_stock_sampler_and_the_log_says_so_once(
    caplog, attribute, value, reason
):
    scheduler, odd, ours = Scheduler(), Req(top=1), Req(top=1, ids=[2])
    setattr(odd, attribute, value)
    for _ in range(2):
        scheduler.slots.admit([odd, ours])
        assert scheduler.step([odd, ours], FALLING.roll(2)) == [STOCK_TOKEN, 2]
    output, best = scheduler.output, float(FALLING.log_softmax(0)[0])
    assert output.next_token_logprobs.tolist() == pytest.approx([-7, best])
    assert output.next_token_top_logprobs_idx == ["stock", 2]
    assert output.next_token_token_ids_logprobs_val == ["stock", pytest.approx(best)]
    assert caplog.text.count(reason) == 1
    scheduler.step([ours])
    assert scheduler.stock.calls == 2


def test_logits_of_another_width_leave_the_model_to_the_stock_sampler():
    scheduler = Scheduler()
    assert scheduler.run(Req(), 2, logits=torch.zeros(VOCAB + 8)) == [STOCK_TOKEN] * 2
    assert "not as wide" in scheduler.slots.refusal(Req(custom_params={"typical_p": 0.5}))


def test_requests_with_extras_that_cannot_be_served_are_turned_down():
    def refusal(watermarked=False, **custom):
        req = Req(custom_params=custom)
        req.watermarked = watermarked
        return Scheduler().slots.refusal(req)

    assert refusal(typical_p=0.5) is refusal(True, colour="red", thinking_budget=3) is None
    assert refusal(typical_p=2).startswith("custom_params: typical_p: Input should be")
    assert "token id 64" in refusal(dry_multiplier=1, dry_breakers="[[64]]")
    assert refusal(True, typical_p=0.5).endswith("typical_p cannot be combined with a watermark")


def test_the_one_step_of_a_request_that_was_turned_down_needs_no_stock_sampler(caplog):
    req = Req(custom_params={"typical_p": 2})
    req.to_finish = "abort"
    assert Scheduler().run(req) == [0] and not caplog.text
