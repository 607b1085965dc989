"""The manual: its Python runs, and its links lead somewhere."""

import os
import re

import pytest
import torch

from tests.support.examples import ROOT, code_blocks, read

MODEL = "distilbert/distilgpt2"
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def runs():
    """Each page that has Python, on the default device: a GPU case too, which skips without one."""
    for page in PAGES:
        if code := "\n".join(code_blocks(page, "python")):
            marks = [pytest.mark.model] * (MODEL in code)
            yield pytest.param(code, marks=marks, id=page)
            if "decoder.device" in code:
                yield pytest.param(code, marks=[*marks, pytest.mark.gpu], id=f"{page}-gpu")


@pytest.fixture
def one_rank(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("code", list(runs()))
def test_the_python_of_a_page_runs(code, request, monkeypatch):
    if "process_group=" in code:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        request.getfixturevalue("one_rank")
    code = code.replace(MODEL, os.environ.get("DECODING_TEST_MODEL", MODEL))
    with torch.random.fork_rng([]):
        exec(code, {"__name__": "page"})


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), f"{page} links to {target}"
        if heading:
            titles = re.findall(r"^#+ (.*)$", read(path), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert heading in anchors, f"{page} links to {target}#{heading}"


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in read("README.md")] == []
