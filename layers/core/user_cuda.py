"""Turns the CUDA file of a user's layer into a part of the fused step."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from decoding.kernels.jit import program
from decoding.kernels.jit.compiler import CompileError

if TYPE_CHECKING:
    from decoding.layers.base import BaseSamplingLayer

HIDDEN_FIELDS = {f"Prepared{word}": torch.int64 for word in range(4)}
"""Room for the result of `prepare`. Users' own names start in lower case."""

_NOT_CODE = re.compile(r"""//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""")


def _code(text: str) -> str:
    """`text` without comments and literals, and with its lines where they were."""
    return _NOT_CODE.sub(lambda match: "\n" * match[0].count("\n"), text)


def _locate(cls: type["BaseSamplingLayer"]) -> Path:
    """A relative `cuda_file` starts at the module of the class that sets it, if that has a file."""
    owner = next(base for base in cls.__mro__ if "cuda_file" in vars(base))
    module = getattr(sys.modules.get(owner.__module__), "__file__", None)
    if "\n" in str(cls.cuda_file):
        raise ValueError(f"{cls.__name__}.cuda_file must be the path of a file, not CUDA source")
    return (Path(module).parent if module else Path.cwd()) / (cls.cuda_file or "")


def _check_outline(path: Path, text: str) -> None:
    """Catch the mistakes that the compiler would blame on the code after the user's."""
    code, lines = _code(text), text.split("\n")

    def complain(number: int, problem: str) -> CompileError:
        return CompileError(f"{path}({number + 1}): error: {problem}\n  {lines[number]}")

    opened: list[int] = []
    for number, line in enumerate(code.split("\n")):
        for brace in re.findall("[{}]", line):
            if brace == "{":
                opened.append(number)
            elif opened:
                opened.pop()
            else:
                raise complain(number, "this } closes nothing")
    if opened:
        raise complain(opened[-1], "this { is never closed")
    if not re.search(r"\bedit\s*\(", code):
        raise CompileError(
            f"{path} must define `__device__ float edit(float logit, int token, "
            "const Request& request)`"
        )


def device_code(layer: "BaseSamplingLayer", section: str) -> str:
    """The source of the struct `{section}::Fused`, which calls the functions of its `cuda_file`."""
    name, path = type(layer).__name__, _locate(type(layer))
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{name}.cuda_file cannot be read: {error}") from None
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    text = re.sub("\r\n?", "\n", data.decode(encoding, errors="replace"))
    _check_outline(path, text)
    has_tables = int(bool(layer.tables()))
    macros = f"#define USER_NAME {section}\n#define USER_HAS_TABLES {has_tables}\n"
    own = {"generated/user.cuh": program.named(path.as_posix().replace('"', '\\"'), text)}
    return macros + program.inline("layers/user_layer.cuh", own, set())
