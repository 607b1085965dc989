"""Tensor parallelism. This server also has no overlap, and reports "original" log-probs."""

import pytest

from tests.engines.sglang import cases
from tests.engines.sglang.cases import ECHO, FRANCE, PENALTIES, assert_same, request
from tests.engines.sglang.server import running


@pytest.fixture(scope="module")
def server(tmp_path_factory, stock):
    with running(
        tmp_path_factory.mktemp("ranks"),
        "--tp-size 2 --disable-overlap-schedule",
        SGLANG_CPU_OMP_THREADS_BIND="0|1",
        SGLANG_RETURN_ORIGINAL_LOGPROB="1",
    ) as server:
        yield server


def steps_by_rank(server, answer):
    server.generate([request(FRANCE, max_new_tokens=1)])  # rank 1 has then written all before it
    return [server.steps(answer, rank) for rank in (0, 1)]


def test_greedy_answers_are_those_of_one_stock_rank(server, stock):
    for name, answer in cases.answers(server, cases.SERVED, cases.GIVEN_IDS).items():
        assert_same(answer, stock[name])
    assert server.sampler_of(answer) == "ours"
    assert server.log().count("decoding-layers: took over") == 1


def test_both_ranks_draw_the_same_tokens_for_unseeded_requests(server):
    body = request(FRANCE, top=None, temperature=2, ignore_eos=True, **PENALTIES)
    answers = server.generate([body] * 4, prefix="retract")
    assert len({tuple(answer["output_ids"]) for answer in answers}) == 4
    for answer in answers:
        first, second = steps_by_rank(server, answer)
        assert [step["drawn"] for step in first] == [step["drawn"] for step in second] != []


def test_where_sglang_makes_the_ranks_agree_their_histories_agree_too(server):
    (answer,) = server.generate([request(ECHO, regex="[a-z ]+", **PENALTIES)], prefix="skew")
    first, second = steps_by_rank(server, answer)
    assert first[0]["drawn"] != second[0]["drawn"]
    assert first[-1]["histories"] == second[-1]["histories"] == [answer["output_ids"][:-1]]


@pytest.mark.parametrize(
    ("name", "sampler"),
    [("greedy", "ours"), ("a regex that leaves few tokens", "ours"), ("frequency", "stock")],
)
def test_original_log_probs_ignore_the_temperature(server, stock, name, sampler):
    body = cases.SERVED[name]
    hot = body["sampling_params"] | {"temperature": 0.6, "top_p": 1e-6}
    (answer,) = server.generate([body | {"sampling_params": hot}])
    assert_same(answer, stock[name])
    assert server.sampler_of(answer) == sampler
    if sampler == "stock":
        assert server.log().count("the stock sampler serves requests with SGLANG_RETURN") == 1
