"""Run the launches of drive.py under the tools of compute-sanitizer, side by side."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tests.gpu_checks.drive import SCENARIOS

DRIVE = [sys.executable, "-m", "tests.gpu_checks.drive"]
NOT_TORCH = ["--kernel-name-exclude", "kns=at6native"]
# initcheck must see what torch's kernels write.
TOOLS = {"memcheck": NOT_TORCH, "racecheck": NOT_TORCH, "synccheck": NOT_TORCH, "initcheck": []}
# torch's allocator would hide the ends of tensors, and hand out memory that has been written.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}


def run(command, seconds):
    """Whether the command succeeds, what it prints, and how long it takes."""
    start = time.monotonic()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        command, env=os.environ | ENVIRONMENT, start_new_session=True, **options
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + f"stopped after {seconds} s"
    return process.returncode == 0, output, time.monotonic() - start


def run_all(commands, seconds):
    """Yields each command's name and outcome as soon as it ends."""
    with ThreadPoolExecutor(len(commands)) as pool:
        names = {pool.submit(run, command, seconds): name for name, command in commands.items()}
        for running in as_completed(names):
            yield names[running], running.result()


def report(name, passed, output, seconds):
    lines = [line[:160] for line in output.strip().splitlines()]
    verdict = f"{name}: {'ok' if passed else 'FAILED'} in {seconds:.0f} s; {'; '.join(lines[-2:])}"
    print(verdict, *([] if passed else lines[:15]), sep="\n", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each process")
    parser.add_argument("--cached", action="store_true", help="the kernels are compiled already")
    parser.add_argument("--logs", type=Path, help="a folder for each tool's whole output")
    args = parser.parse_args(argv)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "compute-sanitizer")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(toolkit)
    if not sanitizer:
        sys.exit("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")

    if not args.cached:  # compile everything at once, and not once for each tool
        plain = {s.__name__: [*DRIVE, "--only", s.__name__] for s in SCENARIOS}
        for name, outcome in run_all(plain, args.timeout):
            if not outcome[0]:
                report(name, *outcome)
                return False
    # The bindings ask the driver for functions that it may lack, which counts as an API error.
    common = ["--error-exitcode", "1", "--report-api-errors", "no", "--show-backtrace", "device"]
    commands = {
        tool: [sanitizer, "--tool", tool, *common, *TOOLS[tool], *DRIVE] for tool in args.tools
    }
    passed = True
    for tool, outcome in run_all(commands, args.timeout):
        report(tool, *outcome)
        passed &= outcome[0]
        if args.logs:
            args.logs.mkdir(parents=True, exist_ok=True)
            (args.logs / f"{tool}.txt").write_text(outcome[1])
    return passed


if __name__ == "__main__":
    sys.exit(not main())
