"""Between the contract's Tensor and NumPy."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import RequestError
from common.inputs.floats import FLOAT_BYTES, widened
from common.serving.checks import check_known_fields, check_range
from splitserve.v1 import DataType, Tensor

Shape = list[int | str]  # a name stands for any size above 0
LARGEST_INPUT = 65504  # what goes into a model must fit float16


def fill_tensor(tensor: Tensor, values: NDArray[Any]) -> None:
    """In place, since a protobuf message is copied when it is assigned. `values` is float32 or int32."""
    tensor.dtype = DataType.Value(f"DATA_TYPE_{values.dtype.name.upper()}")
    tensor.shape.extend(values.shape)
    tensor.data = values.tobytes()


def checked_floats(
    field: str, tensor: Tensor, shape: Shape, allows_bans: bool = False, largest: float = math.inf
) -> NDArray[np.float32]:
    """A ban is -inf."""
    values = widened(*_checked_data(field, tensor, shape, FLOAT_BYTES))
    is_valid = values < math.inf if allows_bans else np.abs(values) <= min(largest, np.finfo(np.float32).max)
    for index in np.flatnonzero(~is_valid)[:1].tolist():
        check_range(f"{field}[{index}]", float(values[index]), -largest, largest)
    return values.reshape(tensor.shape)


def checked_integers(field: str, tensor: Tensor, shape: Shape, allows_bool: bool = False) -> NDArray[Any]:
    data, dtype = _checked_data(field, tensor, shape, {"int32": 4} | ({"bool": 1} if allows_bool else {}))
    return np.frombuffer(data, np.int32 if dtype == "int32" else np.uint8).reshape(tensor.shape)


def _checked_data(field: str, tensor: Tensor, shape: Shape, value_bytes: dict[str, int]) -> tuple[bytes, str]:
    check_known_fields(field, tensor)
    allowed = {f"DATA_TYPE_{dtype.upper()}": dtype for dtype in value_bytes}
    given = DataType.Name(tensor.dtype) if tensor.dtype in DataType.values() else str(tensor.dtype)
    if given not in allowed:
        raise RequestError(f"{field}.dtype is {given}; it must be {' or '.join(allowed)}")
    fits = (
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    )
    if len(tensor.shape) != len(shape) or not all(fits):
        raise RequestError(f"{field}.shape is {tensor.shape[:8]}; it must be [{', '.join(map(str, shape))}]")
    if len(data := tensor.data) != (size := value_bytes[allowed[given]] * math.prod(tensor.shape)):
        raise RequestError(f"{field}.data has {len(data)} bytes; its shape needs {size}")
    return data, allowed[given]
