"""A speculating server keeps its stock sampler.

SGLang's verification needs compiled kernels, so these requests end with their first token.
"""

from tests.engines.sglang.cases import FRANCE, PARIS, request
from tests.engines.sglang.server import running

NGRAM = "--speculative-algorithm NGRAM --speculative-num-draft-tokens 3 --disable-overlap-schedule"


def test_the_log_says_so_once_and_extras_are_turned_down(tmp_path):
    plain = request(FRANCE, top=None, max_new_tokens=1)
    with_extras = request(FRANCE, top=None, max_new_tokens=1, custom_params={"typical_p": 0.5})
    with running(tmp_path, NGRAM) as server:
        response = server.post("/generate", with_extras)
        (answer,) = server.generate([plain])
    assert response.status_code == 400
    assert "typical_p cannot be combined with speculative decoding" in response.text
    assert (answer["output_ids"], server.sampler_of(answer)) == ([PARIS], "stock")
    assert server.log().count("decoding-layers:") == 1
    assert "with speculative decoding, the stock sampler serves all requests" in server.log()
