"""Which back end the suite runs on. `make gpu-check` sets SPLITSERVE_TEST_DEVICE=cuda."""

import importlib.util
import os

DEVICE = os.environ.get("SPLITSERVE_TEST_DEVICE", "cpu")
INTERPRETED = DEVICE == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"
DTYPES = ["float32", "float16"] if INTERPRETED else ["float32", "bfloat16", "float16"]
TRANSPORTS = ["grpc", *["nixl"] * bool(importlib.util.find_spec("nixl"))]
