"""The checks of `make gpu-check` that are too long for a test. Each module is a program."""

import argparse

from tests.support.backends import Backend


def parser_for(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--backend", type=Backend, default="gpu", help="gpu; or cpu or emulated, with small counts"
    )
    return parser


def count(text):
    """A flag's number, which may be written as 1e8."""
    return int(float(text))
