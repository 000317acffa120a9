"""Everything that needs a GPU, offline and from the source tree: `make gpu-check ARGS="kernels pair benchmark"`."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOTAL_SECONDS = 470
TEST_SECONDS = 230  # if the benchmark follows
_PYTEST = "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"

# Each entry gets a process, and they start in this order. The benchmark then has the GPU to itself.
TESTS = {
    "start": ["tests/test_exactness.py::test_a_batch_equals_its_requests_alone"],
    "kernels": ["tests/test_kernels.py", "tests/test_cuda_tiles.py", "tests/test_choosing_kernels.py"],
    "pair": ["tests/test_exactness.py", "tests/test_models.py", "tests/test_hand_off.py", "tests/test_results.py"],
    "cache": ["tests/test_kv_cache.py", "tests/test_policies.py"],
    "decoding": [
        "tests/test_steering.py",
        "tests/test_beams.py",
        "tests/test_outputs.py",
        "tests/test_combinations.py",
    ],
    "speculation": ["tests/test_speculation.py", "tests/test_drafters.py"],
    "inputs": ["tests/test_adapters.py", "tests/test_embeddings.py", "tests/test_encoders.py"],
}


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    seconds: float
    output: str


def prepare_imports(packages: Path) -> None:
    """For child processes: the source tree, and what `make gpu-wheels` has fetched for a machine that is offline."""
    if wheels := sorted(map(str, ROOT.glob("wheels/*.whl"))):
        install = "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", str(packages)
        subprocess.run([sys.executable, *install, *wheels], check=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(packages), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", "import common.serving.host, pytest"]
    import_check = subprocess.run(command, capture_output=True, text=True)
    if import_check.returncode:
        sys.exit(f"gpu-check: {import_check.stderr.splitlines()[-1]}\nSee `make gpu-wheels` in docs/gpu.md.")


def kill_session(session_id: int) -> None:
    """The tests' servers have process groups of their own, and must not keep the GPU busy."""
    for process_id in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(process_id) == session_id:
                os.kill(process_id, signal.SIGKILL)


def run_module(name: str, arguments: tuple[str, ...], deadline: float) -> Outcome:
    environment = os.environ | {"SPLITSERVE_TEST_DEVICE": "cuda", "HF_HUB_OFFLINE": "1"}
    if (start_time := time.monotonic()) >= deadline:
        return Outcome(name, "TIMED OUT", 0, "")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-m", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "FAILED" if process.wait(deadline - start_time) else "passed"
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
            process.send_signal(signal.SIGINT)  # so that it stops its servers, and says how far it came
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            kill_session(process.pid)
        log.seek(0)
        outcome = Outcome(name, status, time.monotonic() - start_time, log.read())
    print(f"\n=== {name}\n{outcome.output}", flush=True)
    return outcome


def main() -> None:
    parts = [*TESTS, "benchmark"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(parts)}. Default: all.")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    deadline = time.monotonic() + TOTAL_SECONDS
    if subprocess.call([sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]):
        sys.exit(f"gpu-check: the torch of {sys.executable} finds no GPU")
    packages = tempfile.TemporaryDirectory()  # removed on exit
    prepare_imports(Path(packages.name))

    test_deadline = min(deadline, time.monotonic() + TEST_SECONDS) if "benchmark" in chosen else deadline
    targets = [target for part in TESTS if part in chosen for target in TESTS[part]]
    with ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) * 3 // 4)) as threads:
        outcomes = list(threads.map(lambda target: run_module(target, (*_PYTEST, target), test_deadline), targets))
    if "benchmark" in chosen:
        time_limit = f"--seconds={deadline - time.monotonic() - 10:.0f}"
        outcomes.append(run_module("benchmark", ("benchmarks.gpu", time_limit), deadline))

    print("| Part | Case | Result |\n|---|---|---|")
    for outcome in outcomes:
        print(f"| {outcome.name} | {outcome.seconds:.0f} s | {outcome.status} |")
    print(*(line for outcome in outcomes for line in outcome.output.splitlines() if line.startswith("| ")), sep="\n")
    sys.exit(any(outcome.status != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
