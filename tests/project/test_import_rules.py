"""Imports and includes go one way. docs/architecture.md has the picture."""

import ast
import re
import tomllib

import pytest

import decoding
from decoding import layers, ops
from tests.support.examples import ROOT

# A module may import those of its own part, and of the parts on later lines.
PARTS = [
    ["__main__"],
    ["check"],
    ["bench"],
    ["hf", "engines", "flashinfer"],
    [""],  # the package's own names
    ["decoder", "ops", "stop_strings"],
    ["tensor_parallel"],
    ["layers"],
    ["layers.beam_search", "layers.speculative"],
    ["layers.lineup"],
    ["layers.FEATURE"],
    ["layers.base"],
    ["layers.core"],
    ["kernels.backends"],
    ["kernels.cuda", "kernels.portable"],
    ["kernels.jit"],
    ["kernels"],
    ["request_state"],
    ["params"],
    ["formats"],
    ["capacity", "result", "philox"],
]
LEVELS = {part: level for level, parts in enumerate(PARTS) for part in parts}
PUBLIC = {*decoding.__all__, *layers.__all__, *ops.__all__, "LayerFactory", "Capacity"}
DEVICE_LEVELS = {
    "platform": 0,
    "core": 1,
    "scan": 2,
    "select": 3,
    "layers": 4,
    "shard": 5,
    "ops": 5,
}
DEVICE = ROOT / "kernels" / "device"


def modules():
    """Each source file by its name below `decoding`."""
    for folder, prefix in (("decoding", ()), ("layers", ("layers",)), ("kernels", ("kernels",))):
        for path in (ROOT / folder).rglob("*.py"):
            words = (*prefix, *path.relative_to(ROOT / folder).with_suffix("").parts)
            yield ".".join(words).removesuffix("__init__").rstrip("."), path


MODULES = dict(modules())


def part_of(module):
    if not module:
        return ""
    part = max((p for p in LEVELS if f"{module}.".startswith(f"{p}.")), key=len)
    return "layers.FEATURE" if part == "layers" != module else part


def imports(node):
    """(module, name) for all that runs. Imports for annotations alone make no dependency."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom | ast.Import):
        for alias in node.names:
            whole = (
                f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            )
            if whole.split(".")[0] == "decoding":
                name = whole.partition(".")[2]
                yield (name, "") if name in MODULES else name.rpartition(".")[::2]
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def is_allowed(module, imported, name):
    own, other = part_of(module), part_of(imported)
    if own == other:
        return True
    if own in ("hf", "engines", "flashinfer"):
        return (name or imported) in PUBLIC
    if own == "ops" and other.startswith("layers"):
        return False
    if own.startswith("layers") and other in ("kernels.cuda", "kernels.jit", "kernels.portable"):
        is_rule = imported == "kernels.portable.rules" and own not in ("layers.core", "layers.base")
        return is_rule or (module, other) == ("layers.core.user_cuda", "kernels.jit")
    if (own, other) == ("kernels.portable", "kernels.jit"):
        return False
    return LEVELS[own] < LEVELS[other]


def test_python_imports_go_one_way():
    faults = [
        f"{module} imports {imported} {name}"
        for module, path in MODULES.items()
        for imported, name in imports(ast.parse(path.read_text(encoding="utf-8")))
        if not is_allowed(module, imported, name)
    ]
    assert faults == []


@pytest.mark.parametrize(
    ("module", "imported"),
    [
        ("kernels.cuda.verify", "kernels.portable.verify"),
        ("layers.core.slots", "layers.penalty"),
        ("layers.penalty", "kernels.cuda.backend"),
        ("tensor_parallel.shards", "decoder"),
        ("ops.library", "layers.min_p"),
        ("hf.sampling", "layers.core.slots"),
    ],
)
def test_the_rules_refuse_an_import_that_goes_the_wrong_way(module, imported):
    assert not is_allowed(module, imported, "")


def device_files():
    for path in sorted(DEVICE.rglob("*.cu*")):
        yield (
            path.relative_to(DEVICE).as_posix(),
            re.sub("//.*", "", path.read_text(encoding="utf-8")),
        )


def test_device_includes_go_one_way():
    def level(name):
        return DEVICE_LEVELS.get(name.split("/")[0], len(DEVICE_LEVELS))

    for name, code in device_files():
        for included in re.findall('#include "(?!generated/)(.+)"', code):
            assert (DEVICE / included).exists()
            assert level(included) <= level(name), f"{name} includes {included}"


def test_only_the_platform_has_assembly_and_warp_intrinsics():
    found = {
        name for name, code in device_files() if re.search(r"\basm\b|__\w+_sync\b|__syncwarp", code)
    }
    assert found == {"platform/intrinsics.cuh", "platform/hip.cuh", "platform/warp.cuh"}


def test_only_a_layer_or_a_kernel_that_owns_it_reads_its_state():
    for name, code in device_files():
        if name.split("/")[0] not in ("layers", "ops", "beam_search.cu"):
            assert set(re.findall(r"(?:\bstate|tables\(\))\.(\w+)", code)) <= {"core"}, name


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {
        f"decoding.{name}".rstrip(".") for name, path in MODULES.items() if path.stem == "__init__"
    }
    assert set(listed) == packages | {"decoding.kernels"}
