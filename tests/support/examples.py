"""Where the examples and the manual are."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
MODEL = os.environ.get("DECODING_TEST_MODEL", "distilbert/distilgpt2")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", read(page), re.DOTALL)
