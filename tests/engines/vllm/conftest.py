import pytest

pytest.register_assert_rewrite("tests.engines.vllm.engine")


@pytest.fixture(scope="module", autouse=True)
def fresh_log():
    """Each engine says everything once, although they share a process."""
    from decoding.engines.vllm import log

    log._said.clear()
