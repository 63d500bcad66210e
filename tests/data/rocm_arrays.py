"""Host memory, which DLPack's exchange API is made to describe as an AMD GPU's, with a stream of its own."""

import ctypes

import torch

EXCHANGE_STREAM = 111
_ROCM, _DEVICE_TYPE_OFFSET = 10, 8
_NAME = b"dlpack_exchange_api"
_View = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
_Stream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))


class _Exchange(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_int),
        ("unused", ctypes.c_void_p * 4),
        ("view", _View),
        ("stream", _Stream),
    )


_api = ctypes.pythonapi
_api.PyCapsule_GetPointer.restype, _api.PyCapsule_New.restype = ctypes.c_void_p, ctypes.py_object
_real = _Exchange.from_address(
    _api.PyCapsule_GetPointer(ctypes.py_object(torch.Tensor.__dlpack_c_exchange_api__), _NAME)
)
_memory = torch.zeros(4)


def _view(array, view):
    status = _real.view(_memory, view)
    ctypes.c_int.from_address(view + _DEVICE_TYPE_OFFSET).value = _ROCM
    return status


def _stream(device_type, ordinal, stream):
    stream[0] = EXCHANGE_STREAM
    return 0


_exchange = _Exchange(major=1, view=_View(_view), stream=_Stream(_stream))


class AnotherLibrarys:
    __dlpack_c_exchange_api__ = _api.PyCapsule_New(ctypes.byref(_exchange), _NAME, None)


class Torchs(AnotherLibrarys, torch.Tensor):
    pass
