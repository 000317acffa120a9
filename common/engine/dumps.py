"""Writes each step's inputs and outputs to a file, for debugging. It waits for the device, so it is slow."""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save

from common.engine.plan import Plan
from common.engine.runner import Runner
from common.errors import StartupError
from common.options import Options

log = logging.getLogger(__name__)


class Dumps:
    def __init__(self, runner: Runner, folder: str, options: Options) -> None:
        self._runner, self._folder, self._options = runner, Path(folder), options
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot make --debug-folder {folder}: {error.strerror}") from error
        self._files: deque[Path] = deque()

    @contextlib.contextmanager
    def around(self, plan: Plan) -> Iterator[None]:
        # Before the step, which may move beams and with them their ids.
        token_ids = torch.cat([self._runner.state.ids[row.slot, row.start : row.stop] for row in plan.rows])
        yield
        decoder, outputs = self._runner.decoder, plan.outputs
        of_logits = [token for token, _ in outputs.tokens()]
        tensors = {
            "token_ids": token_ids,
            "positions": torch.tensor([at for row in plan.rows for at in row.positions or range(row.start, row.stop)]),
            "slots": torch.tensor([row.slot for row in plan.rows for _ in range(row.start, row.stop)]),
            "output_tokens": torch.tensor(of_logits, dtype=torch.int64),
            "hidden_states": decoder.final_hidden[: len(of_logits)],
            "logits": decoder.logits[: len(of_logits)],
        }
        wanted = {name: tensors[name].cpu().contiguous() for name in self._options.debug_tensor or tensors}
        file = self._folder / f"{os.getpid()}-{outputs.step:08}.safetensors"
        try:
            file.touch(0o600)  # it holds users' prompts
            self._files.append(file)
            file.write_bytes(save(wanted))
            if len(self._files) > self._options.debug_steps:
                self._files.popleft().unlink(missing_ok=True)
        except OSError as error:
            log.error("cannot write to --debug-folder: %s", error)
