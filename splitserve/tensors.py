"""Between the contract's Tensor and NumPy, which is imported only when it is needed."""

from typing import TYPE_CHECKING, Any, Literal

from splitserve.v1 import DataType, Tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_LAYOUTS = {
    DataType.DATA_TYPE_FLOAT32: "<f4",
    DataType.DATA_TYPE_INT32: "<i4",
    DataType.DATA_TYPE_FLOAT16: "<f2",
    DataType.DATA_TYPE_BOOL: "?",
}


def from_tensor(tensor: Tensor) -> "NDArray[Any]":
    """A read-only array, for example of a result's context_logits."""
    import numpy as np

    if tensor.dtype not in _LAYOUTS:
        raise ValueError("the tensor is unset; a result holds only those that its request asked for")
    return np.frombuffer(tensor.data, _LAYOUTS[tensor.dtype]).reshape(tensor.shape)


def to_tensor(values: "ArrayLike", dtype: Literal["float32", "float16", "int32", "bool"] = "float32") -> Tensor:
    """For example for embedding_bias."""
    import numpy as np

    kind = DataType.Value(f"DATA_TYPE_{dtype.upper()}")
    array = np.asarray(values, _LAYOUTS[kind])
    return Tensor(dtype=kind, shape=array.shape, data=array.tobytes())
