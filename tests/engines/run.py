"""Runs the tests that need a real engine, on a CPU: `python -m tests.engines.run [NAME ...]`.

Engines cannot share an environment, so each gets its own, which later runs reuse. Further
arguments go to pytest. The file NAME/engine.toml says how to install and run that engine:

    wheel       The engine's pinned requirement. It is installed without its dependencies.
    skip        How the names start of those dependencies that only a GPU needs.
    packages    What to install besides the others.
    bare        Optional: what else to install without dependencies.
    prepare     Optional: arguments of the environment's Python, run once it has been built.
    wrapper     Optional: a command that pytest's command line is appended to.
    [env]       Variables for the tests. In their values, {here} stands for the folder NAME.
"""

import argparse
import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
ENGINES = sorted(path.parent.name for path in HERE.glob("*/engine.toml"))


def dependencies(venv, settings):
    """What the installed engine needs on a CPU."""
    name = settings["wheel"].partition("==")[0]
    (site,) = venv.glob("lib/python*/site-packages")
    (engine,) = metadata.distributions(name=name, path=[str(site)])
    skipped = tuple(settings["skip"])
    return [r for r in engine.requires if "extra ==" not in r and not r.startswith(skipped)]


def build(venv, settings):
    """Install the engine and this project, unless that was done with the same settings."""
    recipe = {key: value for key, value in settings.items() if key not in ("env", "wrapper")}
    stamp, wanted = venv / "built-from.txt", f"{ROOT}\n{recipe}\n"
    wanted += (ROOT / "pyproject.toml").read_text()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    python = venv / "bin" / "python"
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run(
        [*install, "--no-deps", settings["wheel"], *settings.get("bare", [])], check=True
    )
    packages = [*dependencies(venv, settings), *settings["packages"], "pytest"]
    subprocess.run([*install, *packages], check=True)
    subprocess.run([*install, "--editable", ROOT], check=True)
    if "prepare" in settings:
        subprocess.run([python, *settings["prepare"]], cwd=ROOT, check=True)
    stamp.write_text(wanted)


def run_tests(name, venv, settings, arguments):
    folder = HERE / name
    env = {key: value.replace("{here}", str(folder)) for key, value in settings["env"].items()}
    env["DECODING_TEST_ENGINE"] = name
    env["PATH"] = f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"
    # The fixtures of tests/conftest.py need packages that this environment does not have.
    pytest = [venv / "bin" / "python", "-m", "pytest", f"--confcutdir={HERE}", folder, *arguments]
    command = [*settings.get("wrapper", []), *pytest]
    return subprocess.run(command, cwd=ROOT, env=os.environ | env).returncode


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--venvs", type=Path, default=ROOT / ".venv" / "engines", metavar="FOLDER")
    args, rest = parser.parse_known_args()
    names = []
    while rest and rest[0] in ENGINES:
        names.append(rest.pop(0))
    failed = []
    for name in names or ENGINES:
        settings = tomllib.loads((HERE / name / "engine.toml").read_text())
        venv = args.venvs.resolve() / name
        build(venv, settings)
        if run_tests(name, venv, settings, rest):
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
