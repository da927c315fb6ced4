"""bfloat16 in NumPy's arrays, which know it only as ml_dtypes' type or as MXNet's record."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

RECORD = np.dtype([("bfloat16", np.uint16)])

_tensor_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# In DLPack's tensor, the code of the dtype follows a pointer, a device and the number of axes.
_CODE_AT = ctypes.sizeof(ctypes.c_void_p) + 12
_BFLOAT = 4


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and (dtype.type.__name__ == "bfloat16" or dtype == RECORD)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """From the core's name for it."""
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes  # noqa: F401  (it teaches NumPy the name)
    except ImportError:
        return RECORD
    return np.dtype("bfloat16")


def export_bfloat16(dense: Any) -> Any:
    """NumPy exports neither type, nor read-only memory. So it exports integers, relabeled."""
    memory = {"version": 3, "shape": dense.shape, "typestr": "u2"}
    memory["data"] = dense.ctypes.data, False
    capsule = np.asarray(SimpleNamespace(__array_interface__=memory, owner=dense)).__dlpack__()
    ctypes.c_uint8.from_address(_tensor_in(capsule, b"dltensor") + _CODE_AT).value = _BFLOAT
    return capsule
