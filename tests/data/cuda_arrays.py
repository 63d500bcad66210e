"""Host memory, which DLPack is made to describe as that of GPU 1 in two_gpus.c."""

import ctypes

import numpy as np

STREAM = 111
_CUDA, _DEVICE_OFFSET, _TENSOR_BYTES = 2, 8, 48
_NAME = b"dlpack_exchange_api"
_api = ctypes.pythonapi
_api.PyCapsule_GetPointer.restype, _api.PyCapsule_New.restype = ctypes.c_void_p, ctypes.py_object
_Out = ctypes.POINTER(ctypes.c_void_p)


def _tensor_in(capsule):
    return _api.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")


class Plain:
    def __dlpack__(self, **_):
        capsule = np.zeros(4, "int32").__dlpack__()
        (ctypes.c_int * 2).from_address(_tensor_in(capsule) + _DEVICE_OFFSET)[:] = _CUDA, 1
        return capsule


_capsule = Plain().__dlpack__()
lent = {}  # by the address of their DLManagedTensorVersioned


@ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
def _delete(managed):
    del lent[managed]


@ctypes.PYFUNCTYPE(ctypes.c_int, _Out, _Out, ctypes.c_void_p, ctypes.c_void_p)
def _allocate(wanted, out, context, set_error):
    memory = np.empty(ctypes.c_int64.from_address(wanted[3]).value + 4, "uint8")[4:]  # not aligned
    managed = (ctypes.c_void_p * 10)(1, 0, ctypes.cast(_delete, ctypes.c_void_p), 0, memory.ctypes.data)
    out[0] = ctypes.addressof(managed)
    lent[out[0]] = managed, memory
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
def _view(array, view):
    ctypes.memmove(view, _tensor_in(_capsule), _TENSOR_BYTES)
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, _Out)
def _stream(device_type, ordinal, stream):
    stream[0] = STREAM
    return 0


_table = (ctypes.c_void_p * 7)(
    1, 0, *(ctypes.cast(f, ctypes.c_void_p) for f in (_allocate, 0, 0, _view, _stream))
)


class Exchanged:
    __dlpack_c_exchange_api__ = _api.PyCapsule_New(_table, _NAME, None)


def pinned():
    array = np.zeros(4, "int32")
    ctypes.CDLL("libcuda.so.1").pin(ctypes.c_void_p(array.ctypes.data))
    return array
