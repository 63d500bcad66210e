"""The kernels in an AMD library, as LLVM's own tools read them."""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from jitops.build import toolchains


class Kernel(NamedTuple):
    name: str
    target: str
    scratch_bytes: int
    instructions: Counter

    def count(self, pattern):
        return sum(count for name, count in self.instructions.items() if re.fullmatch(pattern, name))


def _llvm(tool, *arguments):
    directory = Path(toolchains.find("hip").compiler[0]).parent
    return subprocess.check_output([directory / f"llvm-{tool}", *arguments], text=True)


def _code_objects(library):
    image = Path(library).read_bytes()
    listing = _llvm("readelf", "--section-headers", "--dyn-syms", "--wide", library)
    address, offset = (int(word, 16) for word in re.search(r"\.rodata +\w+ +(\w+) (\w+)", listing).groups())
    for value, size in re.findall(r": (\w+) +(\w+) OBJECT .* jitops_object_", listing):
        start = int(value, 16) - address + offset
        yield image[start : start + int(size, 0)]


def _kernels_in(path):
    header = _llvm("readelf", "--file-header", "--notes", path)
    target = re.search(r"Flags: .*?(gfx\w+)", header)[1]
    scratch = dict(
        re.findall(r"^    \.name: +(\S+)\n +\.private_segment_fixed_size: (\d+)", header, re.MULTILINE)
    )
    _, *parts = re.split(r"^<(\S+)>:$", _llvm("objdump", "-d", "--no-leading-addr", path), flags=re.MULTILINE)
    code = dict(zip(parts[::2], parts[1::2], strict=True))
    assert scratch or not code, f"no kernel's metadata in:\n{header}"
    for name, size in scratch.items():
        mnemonics = re.findall(r"^\t(\w+?)(?:_e32|_e64|_sdwa|_dpp)?\b", code[name], re.MULTILINE)
        yield Kernel(name, target, int(size), Counter(mnemonics))


def kernels_of(library):
    found = []
    with tempfile.NamedTemporaryFile() as file:
        for image in _code_objects(library):
            Path(file.name).write_bytes(image)
            found += _kernels_in(file.name)
    return found
