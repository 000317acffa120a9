"""What torchrun has told this process."""

import os

from common.errors import StartupError


def is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def launched_rank(command: str, ranks: int) -> int:
    if not is_launched():
        return 0
    if command == "serve":
        raise StartupError("torchrun starts the ranks of one server; use `context` or `generation`")
    total, here = (int(os.environ[name]) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    if not ranks == total == here:
        raise StartupError(
            f"--tensor-parallel is {ranks}; torchrun must start as many, on one machine, not {here} of {total}"
        )
    return int(os.environ["RANK"])
