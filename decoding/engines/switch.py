"""The one switch that turns the plugins on."""

import os

SWITCH = "DECODING_SAMPLER"


def is_on() -> bool:
    """Engines load every installed plugin, so being installed must not be enough."""
    return os.environ.get(SWITCH) == "1"
