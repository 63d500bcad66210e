"""NVRTC as a program, so that ninja runs, traces and cancels it like any compiler. It imports no jitops.

python -I -S nvrtc_program.py LIBRARY OPTION... SOURCE -o OUTPUT    a cubin, or PTX if OUTPUT ends in .ptx
python -I -S nvrtc_program.py LIBRARY --list-gpu-code
"""

import ctypes
import os
import sys


def _open(path: str) -> ctypes.CDLL:
    # NVRTC asks for its built-ins by name alone, and a wheel's folder is on no search path.
    for file in os.scandir(os.path.dirname(path)):
        if file.name.startswith("libnvrtc-builtins.so."):
            ctypes.CDLL(file.path)
    return ctypes.CDLL(path)


def _archs(nvrtc: ctypes.CDLL) -> list[int]:
    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(numbers)
    return list(numbers)


def _result(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, part: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{part}")(program, content)
    return content.raw


def _misread_file(trace: str) -> bytes | None:
    """One with a lone carriage return. Only to NVRTC is that no end of a line, so a // would hide code."""
    with open(trace, "rb") as stream:
        headers = [note.split(b" ", 4)[4] for note in stream.read().split(b"\0") if note.startswith(b"h ")]
    for path in filter(os.path.isfile, dict.fromkeys(headers)):
        with open(path, "rb") as stream:
            if b"\r" in (text := stream.read()) and text.count(b"\r") != text.count(b"\r\n"):
                return path
    return None


def _compile(nvrtc: ctypes.CDLL, options: list[str], source: str, output: str) -> int:
    # What Python has read as it started is no input. The tracer takes what follows the source for headers.
    if os.path.exists(trace := os.environ.get("JITOPS_TRACE", "")):
        os.truncate(trace, 0)
    os.environ["JITOPS_TRACE_HIDE_MARKS"] = "1"
    os.close(os.open(source, os.O_RDONLY))
    # By an #include, the source is read as nvcc reads it, whatever bytes it holds.
    text, program = os.fsencode(f'#include "{source}"\n'), ctypes.c_void_p()
    words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, b"./jitops_unit.cu", 0, None, None)
    status = status or nvrtc.nvrtcCompileProgram(program, len(options), words)
    if os.path.exists(trace) and (path := _misread_file(trace)):
        os.write(2, b"%s: error: NVRTC cannot read lines that end in CR alone: save it with LF\n" % path)
        return 1
    os.write(2, _result(nvrtc, program, "ProgramLog").rstrip(b"\0"))
    is_ptx = output.endswith(".ptx")
    if status or not (image := _result(nvrtc, program, "PTX" if is_ptx else "CUBIN")):
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        os.write(2, b"nvrtc: error: %s\n" % (nvrtc.nvrtcGetErrorString(status) if status else b"no code"))
        return 1
    with open(output, "wb") as stream:
        stream.write(image.rstrip(b"\0") if is_ptx else image)
    return 0


def main(library: str, *arguments: str) -> int:
    try:
        nvrtc = _open(library)
        if arguments == ("--list-gpu-code",):
            print(*(f"sm_{number}" for number in _archs(nvrtc)), flush=True)
            return 0
        *options, source, _, output = arguments
        return _compile(nvrtc, options, source, output)
    except OSError as error:
        print(f"nvrtc: error: {error}", file=sys.stderr, flush=True)
        return 1


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # tearing the compiler down would only take time
