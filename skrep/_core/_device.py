"""Work on an array where it lies: in NumPy, or in torch on a tensor's device.

Mathematics takes its functions from `namespace`, which follows the array API. Rows and
their d × d products stay on their device. Vectors, such as means and scales, are NumPy
arrays, and are put `beside` a matrix when they meet one. A device of None is the host.
"""

import sys
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from .._config import AUTO, NO_DEVICE, device_name, open_device
from .._optional import require
from ._types import Array, Matrix


def is_tensor(data: Any) -> bool:
    """Tell whether `data` is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor)


def namespace(array: Matrix) -> Any:
    """Return the functions of the array API that take `array`."""
    return _torch_namespace() if is_tensor(array) else np


@cache
def _torch_namespace() -> Any:
    return require("array_api_compat.torch", "torch")


def dtype_of(array: Any) -> np.dtype:
    """Return the NumPy type of the values in an array, a tensor or any rows."""
    if is_tensor(array):
        return np.dtype(str(array.dtype).removeprefix("torch."))
    return array.dtype


def device_of(*arrays: Any) -> Any:
    """Return the device of the first among some arrays or rows that has one."""
    devices = (
        getattr(array, "device", None)
        for array in arrays
        if not isinstance(array, np.ndarray | np.generic)
    )
    return next((device for device in devices if device is not None), None)


def is_accelerator(device: Any) -> bool:
    """Tell whether a device is fastest on few large operations, as a GPU is."""
    return device is not None and device.type != "cpu"


def as_type(array: Matrix, dtype: Any) -> Matrix:
    """Return an array in the precision of a NumPy type, without a needless copy."""
    if is_tensor(array):
        return array.to(_torch_type(dtype))
    return array.astype(dtype, copy=False)


@cache
def _torch_type(dtype: Any) -> Any:
    return getattr(sys.modules["torch"], np.dtype(dtype).name)


def zeros(shape: Any, dtype: Any = np.float64, device: Any = None) -> Matrix:
    """Return zeros of a NumPy type, on a device or in the host."""
    if device is None:
        return np.zeros(shape, dtype)
    return _torch_namespace().zeros(shape, dtype=_torch_type(dtype), device=device)


def to_host(array: Matrix) -> Array:
    """Return an array or a tensor as NumPy."""
    return array.numpy(force=True) if is_tensor(array) else array


def to_device(array: Matrix, device: Any) -> Matrix:
    """Return an array on a device, or in the host."""
    if device is None:
        return to_host(array)
    return array.to(device) if is_tensor(array) else _new_tensor(array, device)


def _new_tensor(array: Array, device: Any) -> Any:
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return sys.modules["torch"].tensor(array, device=device)


def beside(array: Matrix, other: Matrix) -> Matrix:
    """Return an array where `other` lies."""
    return to_device(array, other.device if is_tensor(other) else None)


def together(*arrays: Matrix) -> list[Matrix]:
    """Return some arrays on one device, if any of them is on one."""
    device = device_of(*arrays)
    return [to_device(array, device) for array in arrays]


@dataclass(frozen=True, eq=False)
class TensorRows:
    """Rows that are worked on by torch, on `device`.

    `values` is a tensor there. An array that is too large to be moved whole stays in
    the host, and each block is moved as it is read.
    """

    values: Matrix
    device: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows and of columns."""
        return tuple(self.values.shape)

    @property
    def dtype(self) -> np.dtype:
        """The type in which values are read. Half precision is read as float32."""
        is_float = is_tensor(self.values) or self.values.dtype.kind == "f"
        is_single = is_float and self.values.itemsize <= 4
        return np.dtype(np.float32 if is_single else np.float64)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: Any) -> "TensorRows":
        if isinstance(key, np.ndarray):  # torch would look at each of its elements
            key = beside(key, self.values)
        return replace(self, values=self.values[key])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(to_host(as_type(self.values, self.dtype)), dtype=dtype)

    def tensor(self) -> Matrix:
        """Return the values on the device, in `dtype`."""
        values = self.values
        # Half precision travels as it is. Torch lacks some of NumPy's other types.
        if not is_tensor(values) and values.dtype != np.float16:
            values = as_type(values, self.dtype)
        return as_type(to_device(values, self.device), self.dtype)


def device_for(data: Any) -> Any:
    """Return the device on which to work on a user's array, or None for NumPy.

    Sums are kept in float64. So a device without it, such as Apple's, is not used.
    """
    name = device_name()
    if name == NO_DEVICE or (name == AUTO and not is_tensor(data)):
        return None
    device = data.device if name == AUTO else open_device(name)
    return device if has_float64(device) else None


@cache
def has_float64(device: Any) -> bool:
    """Tell whether a device computes in double precision."""
    try:
        torch = sys.modules["torch"]
        torch.ones(1, dtype=torch.float64, device=device).sqrt().item()
    except (TypeError, RuntimeError):
        return False
    return True


def free_memory(device: Any) -> float:
    """Return the bytes that a CUDA device can give, and infinity for any other."""
    if device is None or device.type != "cuda":
        return np.inf
    cuda = sys.modules["torch"].cuda
    # The driver is slow to ask, and so is torch's own count of what it has cached.
    counts = cuda.memory_stats_as_nested_dict(device)
    cached = counts["reserved_bytes"]["all"]["current"]
    cached -= counts["allocated_bytes"]["all"]["current"]
    return float(cuda.mem_get_info(device)[0] + cached)


def rounds_float32(device: Any) -> bool:
    """Tell whether a user has let a device's float32 products lose digits.

    TF32 and autocast do, which are often on for a model. They leave float64 alone.
    """
    torch = sys.modules["torch"]
    if torch.is_autocast_enabled(device.type):
        return True
    # Since torch 2.9 each backend has a switch of its own, and once one of those has
    # been used, the common switch cannot be read.
    if not hasattr(torch.backends, "fp32_precision"):
        return torch.get_float32_matmul_precision() != "highest"
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("ieee", "none")
