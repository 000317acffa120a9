"""Triton's decorator, with a type."""

from collections.abc import Callable
from typing import Any, cast

import triton


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    # Windows differ between layers, and must not each get a compiled variant.
    return cast(Function, triton.jit(function, do_not_specialize=["window", "sinks", "prefetch_bytes"]))
