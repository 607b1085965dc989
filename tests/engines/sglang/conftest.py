import pytest

pytest.register_assert_rewrite("tests.engines.sglang.cases", "tests.engines.sglang.server")

from tests.engines.sglang import cases  # noqa: E402
from tests.engines.sglang.server import FEATURES, running  # noqa: E402


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """What a server answers that has the plugin installed, but not the switch."""
    with running(tmp_path_factory.mktemp("stock"), FEATURES, switch="0") as server:
        groups = cases.SERVED, cases.GIVEN_IDS, cases.LEFT_TO_STOCK, cases.HOT
        found = cases.answers(server, *groups)
        found["beams"] = server.post("/generate", cases.BEAMS).json()
        assert all(step["stock_ran"] and not step["ours"] for step in server.steps())
        assert "decoding-layers:" not in server.log()
    return found
