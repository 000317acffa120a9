"""Starts the pair on free ports, asks it one question and stops it. Other arguments go to `splitserve serve`."""

import argparse
import subprocess
import sys

from benchmarks.servers import running
from common.processes import python_module
from splitserve.bench import BenchError

QUESTION = "In a few sentences, why is the sky blue?"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True)
    arguments, flags = parser.parse_known_args()
    print("Starting a context server and a generation server. The first start downloads and compiles.", flush=True)
    with running("serve", arguments.model, *flags) as pair:
        print(f"Ready after {pair.start_seconds:.1f} s.\n\n> {QUESTION}", flush=True)
        settings = "--target", pair.address, "--max-tokens", "200", "--stats"
        return subprocess.call(python_module("splitserve", "chat", QUESTION, *settings))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
