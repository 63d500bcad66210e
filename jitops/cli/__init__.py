"""The `jitops` command."""

import argparse
import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from importlib import import_module

import jitops


def _positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _days(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of days, such as 30 or 0.5")
    return float(text)


def _add_building(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--all", action="store_true", help="the shipped modules and those of installed packages"
    )
    command.add_argument(
        "--from", dest="record", metavar="FILE", help="the libraries that JITOPS_RECORD=FILE has listed"
    )
    command.add_argument(
        "--aiter-asm",
        metavar="DIR",
        help="also build attention libraries that embed the assembly in AITER's hsa folder (gfx942, gfx950)",
    )
    command.add_argument(
        "-j",
        "--jobs",
        type=_positive_count,
        metavar="N",
        help="compilers at once (default: MAX_JOBS, or what cores and memory allow)",
    )
    _add_variant_filter(command)


def _add_variant_filter(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="MACRO=VALUE[,VALUE]",
        help="where a module has that macro, only the variants with those values; may be repeated",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jitops", description="Builds, inspects and cleans jitops' op libraries."
    )
    parser.add_argument("--version", action="version", version=f"jitops {jitops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, *, modules: str | None = None, arch: str | None = None
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        if modules:
            added.add_argument(
                "modules",
                nargs=modules,
                metavar="MODULE",
                help="a module's name, or a FILE.py that declares some",
            )
        if arch:
            added.add_argument(
                "--arch",
                action="append",
                default=[],
                help=f"such as sm_90, gfx950 or cpu; several by repeat, comma or semicolon (default: {arch})",
            )
        return added

    _add_building(
        command("build", "prebuild every variant of modules", modules="*", arch="this machine's GPUs")
    )

    export = command(
        "export", "write libraries that run with no compiler", modules="*", arch="this machine's GPUs"
    )
    export.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write them in")
    _add_building(export)
    export.add_argument(
        "--cxx", action="store_true", help="write one C++ library, its header and a CMake package instead"
    )
    export.add_argument("--name", help="the name of the C++ library")

    inspect = command(
        "inspect",
        "show each kernel's registers, spills and shared memory, or its code",
        modules="+",
        arch="this machine's GPUs",
    )
    _add_variant_filter(inspect)
    inspect.add_argument("--kernel", metavar="TEXT", help="only the kernels with this in their names")
    code = inspect.add_mutually_exclusive_group()
    code.add_argument("--ptx", action="store_true", help="print the PTX")
    code.add_argument("--asm", action="store_true", help="print the SASS, or AMD's assembly")

    clean = command(
        "clean", "remove the cache entries that match every filter given", modules="*", arch="all"
    )
    clean.add_argument("--commit", metavar="C", help="entries that only this commit uses")
    clean.add_argument(
        "--stale", action="store_true", help="entries that today's sources and compiler do not use"
    )
    clean.add_argument("--older-than", type=_days, metavar="DAYS", help="entries built longer ago")
    clean.add_argument("--dry-run", action="store_true", help="only say what would be removed")

    listing = command("list", "show the cache entries", modules="*")
    listing.add_argument("--json", action="store_true", help="print them as a JSON array")

    check = command("check", "run the shipped ops against their references")
    check.add_argument("modules", nargs="*", metavar="MODULE", help="shipped modules (default: all)")
    check.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if torch sees one)")

    command("doctor", "show the toolchains, GPUs and caches found, and how to get what is missing")
    command(
        "why", "say what makes a module's next call rebuild", modules="+", arch="this machine's GPUs, or cpu"
    )
    command("new", "write a package with a working op and its test").add_argument("name", metavar="NAME")
    return parser


class _Terminated(BaseException):
    pass


def _terminate(number: int, frame: object) -> None:
    raise _Terminated(number)


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """So that compilers and their files are gone by the time that the command is."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    for number in numbers:
        signal.signal(number, _terminate)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # torch says this on import where NumPy is absent, which no command needs.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    try:
        with _unwinding_on_signals():
            status: int = import_module(f"jitops.cli.{arguments.command}").run(arguments)
        print(end="", flush=True)  # sys.stdout is None if it was closed
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 128 + signal.SIGPIPE
    except (jitops.Error, ValueError, OSError, ImportError) as error:
        print(f"jitops: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except _Terminated as terminated:
        signal.raise_signal(terminated.args[0])
        return 1
