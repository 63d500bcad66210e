"""Calls of attention's exports with no memory behind them, for host code whose kernels cannot run here."""

import ctypes
import inspect
import itertools

import torch

from jitops.families.attention.call import for_ops, new_lse
from jitops.families.attention.forward import attention

_TYPE_CODES = {torch.int32: 0, torch.int64: 0, torch.float16: 2, torch.float32: 2, torch.bfloat16: 4}
_addresses = itertools.count(1 << 40, 1 << 40)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("unused", ctypes.c_uint64 * 3),
    )


class Pretend:
    """A meta tensor, which DLPack is made to describe as a device's."""

    def __init__(self, tensor, device_type, index):
        sizes = ctypes.c_int64 * tensor.ndim
        self._device = device_type, index
        self._described = _ManagedTensor(
            next(_addresses) + tensor.storage_offset() * tensor.itemsize,
            self._device,
            tensor.ndim,
            (_TYPE_CODES[tensor.dtype], 8 * tensor.itemsize, 1, 0),
            sizes(*tensor.shape),
            sizes(*tensor.stride()),
        )

    def __dlpack__(self, **_):
        return _new_capsule(ctypes.addressof(self._described), _CAPSULE_NAME, None)

    def __dlpack_device__(self):
        return self._device


def candidates(table, call, index, splits=0):
    """The kinds and modules that the table offers for a call on the GPU of that index, or -1 for the host."""
    names = inspect.signature(attention).parameters
    *facts, _ = eval(table.key_source(), dict(zip(names, for_ops(call, None, splits), strict=True)))
    return table.choose((*facts, index))


def exports_arguments(export, call, device_type, index):
    q, k, v = (x.new_empty(x.shape) for x in call[:3])
    out, lse = q.new_empty(*q.shape[:-1], v.shape[-1]), new_lse(q)
    leading = {
        "forward": (out, lse),
        "forward_without_lse": (out,),
        "backward": (q, k, v, None, None, out, None, out, lse),
    }
    return [
        Pretend(x, device_type, index) if isinstance(x, torch.Tensor) else x
        for x in (*leading[export], *for_ops(call))
    ]
