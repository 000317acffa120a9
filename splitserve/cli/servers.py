"""The commands `context` and `generation`."""

import importlib
import os

from common.options import Options
from common.parallel.launcher import launched_rank
from common.serving.pairing import Pairing


def run(role: str, options: Options) -> None:
    if rank := launched_rank(role, options.tensor_parallel):
        from common.engine.follower import follow

        follow(rank, options.tensor_parallel)
    else:
        run_one(role, options, Pairing())


def run_one(role: str, options: Options, pairing: Pairing) -> None:
    # Read when the libraries are imported. A front end needs no thread pool of theirs, nor their advice.
    quiet = {
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "TRANSFORMERS_VERBOSITY": "error",
        "GRPC_VERBOSITY": "ERROR",
    }
    if options.log_format == "json":
        quiet["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.update(quiet | dict(os.environ))
    from common.serving.host import run_server

    run_server(importlib.import_module(f"{role}_server.role").ROLE, options, pairing)
