"""One server with the switch: the overlap scheduler, with chunked and mixed prefill."""

import collections
import itertools
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.engines.sglang import cases
from tests.engines.sglang.cases import ECHO, FRANCE, PENALTIES, STORY, assert_same, request
from tests.engines.sglang.server import FEATURES, rid, running

SAMPLED = [
    {"temperature": 1.3},
    {"temperature": 0.8, "top_k": 5},
    {"temperature": 1.2, "top_p": 0.8},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.5},
    {"temperature": 1.5, "top_p": 0.6, "min_p": 0.05},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.7, "min_p": 0.1, **PENALTIES},
    {"temperature": 1, "logit_bias": {cases.PARIS: 15, 2: 25}, "min_new_tokens": 5, **PENALTIES},
    {"temperature": 1, "top_k": 8, "top_p": 0.9, "regex": "[a-z ]+", **PENALTIES},
]
SEEDED = {"temperature": 1.2, "top_p": 0.95, "ignore_eos": True, "max_new_tokens": 16, **PENALTIES}


@pytest.fixture(scope="module")
def server(tmp_path_factory, stock):
    with running(tmp_path_factory.mktemp("ours"), FEATURES) as server:
        yield server


@pytest.fixture(scope="module")
def served(server):
    return cases.answers(server, cases.SERVED, cases.GIVEN_IDS, cases.HOT)


def tokens_of(answers):
    return [answer["output_ids"] for answer in answers]


@pytest.mark.parametrize("name", cases.SERVED | cases.GIVEN_IDS | cases.HOT)
def test_tokens_and_log_probs_are_those_of_the_stock_sampler(server, served, stock, name):
    assert_same(served[name], stock[name])
    assert not any(step["stock_ran"] for step in server.steps(served[name]))
    if served[name]["output_ids"]:
        assert server.sampler_of(served[name]) == "ours"


def test_those_requests_ran_chunked_and_overlapped_while_the_decoder_grew(server, served):
    assert server.log().count("decoding-layers: took over") == 1
    assert sum(rid(served["chunked prefill"]) in s["prefilling"] for s in server.steps()) >= 3
    (stopped,) = server.generate([cases.SERVED["stop string"]])
    # Only the overlap scheduler samples once more after a request's end.
    server.generate([request(FRANCE, max_new_tokens=1)])
    decodes = [step for step in server.steps(stopped) if rid(stopped) not in step["prefilling"]]
    assert len(decodes) == len(stopped["output_ids"])
    assert len({step["slots"] for step in server.steps() if step["ours"]}) > 1


def test_decoding_rows_beside_a_prefill_keep_their_history(server, stock):
    names = "frequency", "chunked prefill", "repetition", "JSON with penalties"
    quiet = {"return_logprob": False, "top_logprobs_num": 0}  # log-probs forbid such batches
    server.post("/flush_cache", {})
    answers = server.generate([cases.SERVED[name] | quiet for name in names])
    steps = server.steps(answers[0])
    assert any(step["prefilling"] and rid(answers[0]) not in step["prefilling"] for step in steps)
    assert tokens_of(answers) == tokens_of(stock[name] for name in names)


def test_only_the_rows_that_we_cannot_serve_go_to_the_stock_sampler(server, stock):
    names = "penalties, then bias", "a regex that leaves few tokens", "no log-probs"
    ours = {name: cases.SERVED[name] for name in names}
    for _ in range(2):
        answers = cases.answers(server, cases.LEFT_TO_STOCK | ours)
    for name, answer in answers.items():
        assert_same(answer, stock[name])
        assert server.sampler_of(answer) == ("ours" if name in ours else "stock")
    assert any(step["stock_ran"] for step in server.steps(answers[names[0]]))
    for reason in "with a custom logit processor", "with return_sampling_mask", "beyond our limits":
        assert server.log().count(f"the stock sampler serves requests {reason}") == 1


def test_given_ids_are_merged_with_a_stock_row(server, stock):
    many = request(FRANCE, report={"token_ids_logprob": list(range(50))})
    answers = cases.answers(server, {"many": many} | cases.GIVEN_IDS)
    assert server.sampler_of(answers.pop("many")) == "stock"
    for name, answer in answers.items():
        assert_same(answer, stock[name])


def test_a_beam_search_runs_beside_our_rows(server, stock):
    long = cases.SERVED["frequency"]
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(server.generate, [long])
        beams = server.post("/generate", cases.BEAMS).json()
    assert beams["output_ids"] == stock["beams"]["output_ids"]
    assert_same(beside.result()[0], stock["frequency"])


@pytest.mark.parametrize("retracted", [False, True])
def test_each_draw_has_the_distribution_of_sglangs_own_code(server, retracted):
    bodies = [request(ECHO, top=None, **params) for params in SAMPLED]
    if retracted:
        bodies[0]["rid"] = "retract-beside-shadows"
    answers = server.generate(bodies, prefix="shadow")[retracted:]
    assert any(answer["meta_info"]["num_retractions"] for answer in answers) == retracted
    for answer in answers:
        distances = [step["distances"][rid(answer)] for step in server.steps(answer)]
        assert len(distances) >= len(answer["output_ids"]) > 0
        assert max(distances) < 2e-4  # in total variation


def test_a_seeded_request_gives_the_same_tokens_alone_and_when_retracted(server):
    extras = {"dry_multiplier": 2, "dry_allowed_length": 1, "xtc_probability": 0.3}
    bodies = [
        request(STORY, sampling_seed=seed, custom_params=custom, **SEEDED)
        for seed, custom in itertools.product([1, -2], [None, extras])
    ]
    alone = [server.generate([body])[0] for body in bodies]
    assert len(set(map(tuple, tokens_of(alone)))) == len(bodies)
    for order in (1, -1):  # SGLang never retracts the last request that runs
        together = server.generate(bodies[::order], prefix="retract")[::order]
        assert sum(answer["meta_info"]["num_retractions"] > 0 for answer in together) >= 1
        for got, expected in zip(together, alone, strict=True):
            assert_same(got, expected)


def test_a_seeded_row_is_unchanged_by_a_stock_row_beside_it(server):
    seeded = request(FRANCE, sampling_seed=5, **SEEDED)
    beside = server.generate([request(FRANCE, top=40, temperature=1), seeded])[1]
    assert any(step["stock_ran"] for step in server.steps(beside))
    assert_same(beside, server.generate([seeded])[0])


def test_unseeded_requests_differ_and_follow_the_reported_probabilities(server):
    body = request(FRANCE, top=2, temperature=1, top_k=2, max_new_tokens=1)
    answers = server.generate([body] * 96)
    best, second = (entry[1] for entry in answers[0]["meta_info"]["output_top_logprobs"][0])
    counts = collections.Counter(token for (token,) in tokens_of(answers))
    assert set(counts) == {best, second}
    assert 40 <= counts[best] <= 82  # its share is 0.64; this is 4.5 standard deviations


def test_custom_params_reach_our_further_samplers(server, stock):
    plain, banned, dry, broken, thinking = server.generate(
        [
            request(ECHO, custom_params=custom)
            for custom in (
                None,
                {"no_repeat_ngram_size": 2},
                {"dry_multiplier": 5},
                {"dry_multiplier": 5, "dry_breakers": "[[582], [827]]"},  # " one" and " two"
                {"thinking_budget": 2, "thinking_start": [582], "thinking_end": [11, 12]},
            )
        ]
    )
    assert plain["text"].startswith(" two one two")
    assert not banned["text"].startswith(" two") and not dry["text"].startswith(" two")
    assert broken["output_ids"] == plain["output_ids"]
    assert thinking["output_ids"][:4] == [*plain["output_ids"][:2], 11, 12]


@pytest.mark.parametrize(
    ("custom", "more", "message"),
    [
        ({"dry_base": 0.5}, {}, "dry_base: Input should be greater than or equal to 1"),
        ({"dry_breakers": "[["}, {}, "dry_breakers: must be a list, or JSON for one"),
        ({"top_p_reset_id": 10**6, "top_p_decay": 0.5}, {}, "top_p_reset_id holds the token id"),
        ({"typical_p": 0.5}, {"top": 40}, "max_logprobs"),
        (
            {"typical_p": 0.5},
            {"report": {"return_sampling_mask": True}},
            "typical_p cannot be combined with return_sampling_mask",
        ),
    ],
)
def test_a_bad_value_fails_its_own_request_and_no_other(server, stock, custom, more, message):
    bad = request(FRANCE, custom_params=custom, **more)
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(server.generate, [cases.SERVED["frequency"]])
        response = server.post("/generate", bad)
    assert response.status_code == 400 and message in response.text
    assert_same(beside.result()[0], stock["frequency"])


def test_a_row_of_nans_gives_token_0_as_stock_does_and_goes_on(server, stock):
    spoilt = request(FRANCE, top=None, ignore_eos=True) | {"rid": "nan-row"}
    got, beside = server.generate([spoilt, cases.SERVED["frequency"]])
    assert got["output_ids"][:3] == [*stock["greedy"]["output_ids"][:2], 0]
    assert len(set(got["output_ids"][3:])) > 1
    assert_same(beside, stock["frequency"])


def test_the_openai_client_is_answered_and_streamed_to(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    ask = {"model": "model", "messages": [{"role": "user", "content": "Tell me a story."}]}
    ask |= {"max_tokens": 8, "temperature": 1.5, "seed": 3, "presence_penalty": 0.5}
    ask["extra_body"] = {"custom_params": {"top_n_sigma": 2.0}}
    before = len(server.steps())

    choices = client.chat.completions.create(**ask, n=2, logprobs=True, top_logprobs=2).choices
    assert choices[0].message.content != choices[1].message.content
    assert [len(token.top_logprobs) for token in choices[0].logprobs.content] == [2] * 8
    chunks = client.chat.completions.create(**ask, stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert streamed == choices[0].message.content
    steps = server.steps()[before:]
    assert any(step["ours"] for step in steps) and not any(step["stock_ran"] for step in steps)

    ask["extra_body"] = {"custom_params": {"top_n_sigma": -1}}
    with pytest.raises(openai.BadRequestError, match="top_n_sigma"):
        client.chat.completions.create(**ask)
