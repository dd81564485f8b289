"""Builds leanstep for this machine's GPU, and runs the tests, compute-sanitizer and the benchmarks on it.

It works offline, and needs nvcc, CMake, torch, nanobind, scikit-build-core, pytest and pytest-benchmark. Every stage
runs even if an earlier one failed, so that one visit to a GPU tells all. Logs go to build/gpu/logs.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / "build" / "gpu"
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
NO_TESTS_SELECTED = 5
CORES = len(os.sched_getaffinity(0))


class Outcome(NamedTuple):
    name: str
    passed: bool
    output: str


def run(name: str, *command: str | Path, limit: int = 300, **variables: str) -> Outcome:
    environment = {**os.environ, "PYTHONPATH": str(HOME / "site"), "HF_HUB_OFFLINE": "1", **variables}
    log = HOME / "logs" / f"{name}.txt"
    start = time.monotonic()
    with log.open("w") as file:
        try:
            code = subprocess.run(
                command, cwd=ROOT, env=environment, stdout=file, stderr=file, timeout=limit
            ).returncode
        except (subprocess.TimeoutExpired, FileNotFoundError) as error:
            code = 1
            print(error, file=file)
    passed = code == 0 or (code == NO_TESTS_SELECTED and name.startswith("test_"))
    output = log.read_text()
    last_line = output.strip().rpartition("\n")[2][:90]
    print(f"{'ok    ' if passed else 'FAILED'} {name:34} {time.monotonic() - start:5.0f} s  {last_line}", flush=True)
    return Outcome(name, passed, output)


def build(architectures: str) -> Outcome:
    shutil.rmtree(HOME / "site", ignore_errors=True)
    pip = (sys.executable, "-m", "pip", "install", "-v", "--no-index", "--no-deps", "--no-build-isolation")
    settings = (f"build-dir={HOME / 'cmake'}", "cmake.define.LEANSTEP_CUDA=ON")
    arguments = [f"--config-settings={setting}" for setting in settings]
    parallel = {"CUDAARCHS": architectures, "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES)}
    return run("build", *pip, *arguments, "--target", HOME / "site", ".", limit=900, **parallel)


def test_file(path: Path, selection: tuple[str, ...]) -> Outcome:
    return run(path.stem, *PYTEST, path, "-m", "not slow", *selection, OMP_NUM_THREADS="1")


def sanitize(tool: str) -> Outcome:
    """`leanstep doctor` runs every kernel. Without torch's cache, each tensor is an allocation with its own bounds."""
    command = ("compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=leanstep")
    return run(tool, *command, sys.executable, "-m", "leanstep", "doctor", PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="without a GPU: build, and run the CPU's tests instead")
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU. To try this script without one, pass --rehearse.")
    (HOME / "logs").mkdir(parents=True, exist_ok=True)
    cards = range(torch.cuda.device_count())
    print(f"torch {torch.__version__}; GPUs: {', '.join(map(torch.cuda.get_device_name, cards)) or 'none'}")

    capabilities = sorted({torch.cuda.get_device_capability(card) for card in cards}) or [(8, 0)]
    outcomes = [build(";".join(f"{major}{minor}-real" for major, minor in capabilities))]
    if outcomes[0].passed:
        files = sorted((ROOT / "tests" / "python").rglob("test_*.py"), key=lambda path: "fidelity" not in path.name)
        with ThreadPoolExecutor(min(CORES, 8)) as pool:
            sanitizers = [] if rehearse else [pool.submit(sanitize, tool) for tool in ("memcheck", "synccheck")]
            tests = [pool.submit(test_file, path, () if rehearse else ("-k", "not cpu")) for path in files]
            outcomes += [future.result() for future in sanitizers + tests]
        outcomes.append(
            run("bench", *PYTEST, "bench", "--benchmark-quiet", *(["--short"] if rehearse else ["-k", "cuda"]))
        )

    for outcome in outcomes:
        if not outcome.passed or outcome.name == "bench":
            print(f"\n--- {outcome.name}\n" + "\n".join(outcome.output.splitlines()[-40:]))
    failed = [outcome.name for outcome in outcomes if not outcome.passed]
    print(
        f"\nFailed: {', '.join(failed)}" if failed else "\nAll stages passed.", "No GPU was used." if rehearse else ""
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
