"""Logits post-processors, installed for the tests' servers as a user's package would be."""

import os
import shutil
import time
from pathlib import Path

_ENTRY_POINTS = """
[splitserve.logits_processors]
count_up = example_processors:count_up
dawdle = example_processors:dawdle
spin = example_processors:spin
broken = example_processors:broken

[splitserve.batched_logits_processors]
no_odd_after_even = example_processors:no_odd_after_even
"""


def count_up(logits, sequence):
    step = len(sequence.token_ids) - sequence.prompt_length
    edited = logits.clone()
    edited[10 * (sequence.client_id or 0) + 3 * sequence.sequence_index + step + 1] += 1000
    return edited


def dawdle(logits, sequence):
    """Gives each token a result of its own."""
    time.sleep(0.003)


def spin(logits, sequence):
    while True:
        pass


def broken(logits, sequence):
    if len(sequence.token_ids) > sequence.prompt_length + 2:
        raise SystemExit("secret")


def no_odd_after_even(logits, sequences):
    for row, sequence in zip(logits, sequences, strict=True):
        if sequence.token_ids[-1] % 2 == 0:
            row[1::2] = -float("inf")


def install(folder):
    """Returns the environment in which servers find them."""
    shutil.copy(__file__, Path(folder, "example_processors.py"))
    (about := Path(folder, "example_processors-1.dist-info")).mkdir()
    (about / "METADATA").write_text("Name: example_processors\nVersion: 1\n")
    (about / "entry_points.txt").write_text(_ENTRY_POINTS)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
