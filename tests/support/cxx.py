"""What the tests of exported C++ libraries share."""

import re
import subprocess

from jitops import cli

from support import REPOSITORY, TIMEOUT

HERE = REPOSITORY / "tests" / "cxx"


def export(*arguments):
    """In this process, which has imported torch already."""
    assert cli.main(["export", "--cxx", *map(str, arguments)]) == 0


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout[-3000:]}{done.stderr}"
    return done.stdout


def compile_program(source, output, prefix, libraries, *flags):
    links = [f"-l{name}" for name in libraries]
    where = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run("c++", "-std=c++17", *warnings, *flags, source, *where, *links, "-pthread", "-o", output)
    return output


def symbols(library, which):
    """Those that are "defined" or "undefined"."""
    listed = run("nm", "-D", f"--{which}-only", library).splitlines()
    return {line.split()[-1].partition("@")[0] for line in listed}


def needed(library):
    return re.findall(r"\(NEEDED\).*\[([^.]+)", run("readelf", "-d", library))


def assert_exports_only_its_own(prefix, name):
    declared = re.findall(r"JitopsCxxFunction (\w+);", (prefix / f"include/{name}.h").read_text())
    assert symbols(prefix / f"lib/lib{name}.so", "defined") == set(declared)
    assert declared and all(symbol.startswith(f"{name}_") for symbol in declared)
