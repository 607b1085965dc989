"""Each folder here needs its engine's environment, so only run.py has it collected."""

import os
from pathlib import Path

collect_ignore = [
    settings.parent.name
    for settings in Path(__file__).parent.glob("*/engine.toml")
    if settings.parent.name != os.environ.get("DECODING_TEST_ENGINE")
]
