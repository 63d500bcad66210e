"""jitops new"""

import argparse
import json
import keyword
import re
import shlex
import sys
from pathlib import Path
from string import Template

import jitops
from jitops import devices
from jitops.base import archs, paths
from jitops.build import commands, flags, toolchains
from jitops.build.inputs import DEVICE_PRELUDE

_TEMPLATES = Path(__file__).parent / "template"
_FILES = {
    "op.cu.in": "{0}/{0}.cu",
    "kernels.py.in": "{0}/kernels.py",
    "op.py.in": "{0}/_op.py",
    "init.py.in": "{0}/__init__.py",
    "test_op.py.in": "test_{0}.py",
    "pyproject.toml.in": "pyproject.toml",
    "setup.py.in": "setup.py",
}


def run(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.name).absolute()
    name = folder.name
    if not re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII) or keyword.iskeyword(name):
        raise ValueError(f"{name!r} cannot name a Python function: use letters, digits and '_'")
    if name in sys.stdlib_module_names or name in ("jitops", "torch", "pytest", "kernels"):
        raise ValueError(f"{name!r} would hide a name that the op or its test imports: choose another")
    values = {"name": name, "project": name.rstrip("_"), "version": jitops.__version__}
    files = {
        pattern.format(name): Template((_TEMPLATES / source).read_text()).substitute(values)
        for source, pattern in _FILES.items()
    }
    source = folder / name / f"{name}.cu"
    files["compile_commands.json"] = json.dumps([_editor_command(source)], indent=1) + "\n"
    if taken := [file for file in files if (folder / file).exists()]:
        raise ValueError(f"{folder / taken[0]} exists, and would be overwritten")
    source.parent.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        (folder / file).write_text(text)
    print(f"Wrote {', '.join(files)} in {folder}")
    print(f"Try it:  pytest {shlex.quote(arguments.name)}")
    print(f"Ship it: in that folder, jitops export {name}/kernels.py --arch ARCH -o {name}/lib")
    print("         and then pip wheel --no-deps -w dist .")
    return 0


def _editor_command(source: Path) -> dict[str, object]:
    """For this machine's GPU, or for the cpu arch, under which an editor needs no GPU toolkit."""
    device = devices.named()
    toolchain = toolchains.find_or_none(archs.backend_of(device.arch))
    arch = device.arch if toolchain else "cpu"
    command = [
        *(toolchain.compiler if toolchain else ["c++"]),
        *flags.for_source(arch, device_language=True),
        *(commands.system_flags(toolchain, device_language=True) if toolchain else []),
        *([] if archs.backend_of(arch) == "cuda" else [f"-isystem{paths.INCLUDE}/jitops/cuda/headers"]),
        *(f"-I{paths.INCLUDE}", "-include", f"{paths.INCLUDE}/{DEVICE_PRELUDE}", "-c", source.name),
    ]
    return {"directory": str(source.parent), "file": source.name, "arguments": command}
