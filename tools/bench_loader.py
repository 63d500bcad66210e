"""Cold build, warm load and call time on this GPU, beside the peers that are installed.

Each first call is timed in a new process in which torch and the GPU are already up, from before the loader's
import until the result is on the GPU. --calls-only times only the calls of the shipped ops and of a
bare export, from your own cache.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from importlib import import_module, util
from pathlib import Path
from typing import Any

import torch
from figures import Figures, parser_for, with_progress

SOURCES = Path(__file__).parent / "scale"
# jitops is left to find its default cache, as it must for most users.
CACHE_VARIABLES = ("XDG_CACHE_HOME", "TVM_FFI_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")


def with_jitops() -> Any:
    return import_module("jitops").Module("scale", [SOURCES / "with_jitops.cu"]).scale


def with_tvm_ffi() -> Any:
    return import_module("tvm_ffi.cpp").load("scale", cuda_files=[str(SOURCES / "with_tvm_ffi.cu")]).scale


def with_torch() -> Any:
    sources = SOURCES
    if torch.version.hip:  # which writes its translations beside the sources
        sources = Path(os.environ["TORCH_EXTENSIONS_DIR"], "sources")
        shutil.copytree(SOURCES, sources, dirs_exist_ok=True)
    return import_module("torch.utils.cpp_extension").load("scale", [str(sources / "with_torch.cu")]).scale


def with_triton() -> Any:
    return import_module("scale.with_triton").scale


# Each loader's name, the package that it needs, and what gives its scale(out, x, factor).
LOADERS: dict[str, tuple[str, Callable[[], Any]]] = {
    "jitops": ("jitops", with_jitops),
    "tvm-ffi": ("tvm_ffi", with_tvm_ffi),
    "Triton": ("triton", with_triton),
    "cpp_extension": ("torch", with_torch),
}


def attention(x: torch.Tensor, _: torch.Tensor) -> Any:
    q = x.view(1, -1, 64, 128)[:, :256]
    return import_module("jitops").flash_attn_func(q, q, q, causal=True)


def attention_backward(x: torch.Tensor, _: torch.Tensor) -> Any:
    q, lse = x.view(1, -1, 64, 128)[:, :256], x.view(torch.float32)[None, :64, :256]
    return import_module("jitops").flash_attn_backward(q, q, q, q, q, lse, causal=True)


def _counts() -> torch.Tensor:
    return torch.tensor([0, 1], dtype=torch.int32, device="cuda")


def paged_attention(x: torch.Tensor, _: torch.Tensor) -> Any:
    q, out, cache, counts = *x[:2].view(2, 1, 64, 128), x[2:].view(-1, 16, 4, 128), _counts()
    return import_module("jitops").unified_attention(
        q, cache, cache, out, counts, 1, counts[1:], 1, 0.1, True, (-1, -1), counts[None], 0, *[None] * 3
    )  # fmt: skip


def latent_attention(x: torch.Tensor, _: torch.Tensor) -> Any:
    rows, out, counts = x[1:10].view(-1, 576), x[0].view(1, 16, 512), _counts()
    return import_module("jitops").mla.mla_decode_fwd(
        rows[None, :16], rows[:, None, None], out, counts, counts, counts, counts[1:], 1
    )


# Shipped ops, as functions of a matrix and a row.
OPS: dict[str, Callable[[torch.Tensor, torch.Tensor], Any]] = {
    "jitops.rms_norm": lambda x, weight: import_module("jitops").rms_norm(x, weight, 1e-6),
    "jitops attention": attention,
    "jitops attention_bwd": attention_backward,
    "jitops paged": paged_attention,
    "jitops mla": latent_attention,
}


def first_call(name: str) -> float:
    x = torch.randn(4096, 8192, device="cuda", dtype=torch.bfloat16)
    weight, small = torch.ones_like(x[0]), torch.ones(1024, device="cuda")
    torch.empty_like(x)
    torch.cuda.synchronize()
    started = time.perf_counter()
    if name in OPS:
        OPS[name](x, weight)
    else:
        LOADERS[name][1]()(small, small, 2.0)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    assert name in OPS or small[0] == 2
    return seconds


def in_new_process(name: str, cache: Path) -> float:
    environment = {**os.environ, **dict.fromkeys(CACHE_VARIABLES, str(cache))}
    command = [sys.executable, __file__, "--child", name]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return float(result.stdout.split()[-1])


def bare_compile(arch: str, *arguments: str | Path) -> float:
    """The seconds that the vendor's compiler takes to make a library."""
    # Not imported above, where a child's timing would miss it.
    from jitops.build import commands, toolchains

    toolchain = toolchains.find("hip" if arch.startswith("gfx") else "cuda")
    if toolchain.backend == "hip":
        runtime = toolchains.hip_runtime_library(toolchain.root)
        system = commands.system_flags(toolchain, device_language=True)
        flags = [f"--offload-arch={arch}", "-fPIC", *system, f"-Wl,{runtime}", "-x", "hip"]
    else:
        flags = [f"-arch={arch}", "-Xcompiler=-fPIC"]
    started = time.perf_counter()
    subprocess.run([*toolchain.compiler, "-O3", "-shared", *flags, *arguments], check=True)
    return time.perf_counter() - started


def build_bare_launcher(arch: str, directory: Path) -> None:
    includes = [f"-I{sysconfig.get_paths()['include']}", f"-I{Path(torch.__file__).parent / 'include'}"]
    sources = [SOURCES / "bare.cu", SOURCES / "bare_launcher.cpp"]
    bare_compile(arch, *includes, *sources, "-o", directory / "bare_launcher.so")


def bare_launcher(arch: str, directory: Path) -> Any:
    build_bare_launcher(arch, directory)
    sys.path.append(str(directory))
    return import_module("bare_launcher").scale


def call_times(calls: dict[str, tuple[Any, ...]], bursts: int) -> dict[str, float]:
    """The median over interleaved bursts, each too short to fill the GPU's queue."""
    burst = 300
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(bursts):
        for name, (function, *listed) in calls.items():
            arguments = tuple(listed)
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(burst):
                function(*arguments)
            samples[name].append((time.perf_counter() - started) / burst)
    return {name: statistics.median(times) for name, times in samples.items()}


def shipped_calls() -> dict[str, tuple[Any, ...]]:
    """Each of our ops and then torch's, on a single token."""
    jitops, functional = import_module("jitops"), torch.nn.functional
    x, weight = torch.randn(2, 1, 4096, device="cuda", dtype=torch.bfloat16)
    offsets = torch.tensor([0, 1], device="cuda", dtype=torch.int32)
    inputs = x, weight[0], x.view(1, 1, 32, 128), x.view(1, 32, 128), x.view(1, 32, 1, 128)
    calls: dict[str, tuple[Any, ...]] = {}
    for note in ("", ", recording"):
        x, weight, batch, packed, heads_first = (t.detach().requires_grad_(bool(note)) for t in inputs)
        calls |= {
            f"jitops.rms_norm{note}": (jitops.rms_norm, x, weight, 1e-6),
            f"F.rms_norm{note}": (functional.rms_norm, x, (4096,), weight, 1e-6),
            f"flash_attn_func{note}": (jitops.flash_attn_func, *[batch] * 3),
            f"flash_attn_varlen_func{note}": (
                jitops.flash_attn_varlen_func,
                *[packed] * 3,
                offsets,
                offsets,
                1,
                1,
            ),
            f"torch's SDPA{note}": (functional.scaled_dot_product_attention, *[heads_first] * 3),
        }
    return calls


def print_call_times(launchers: dict[str, Any], bursts: int, figures: Figures) -> None:
    out, small = torch.ones(2, 1024, device="cuda")
    calls = {**{name: (scale, out, small, 2.0) for name, scale in launchers.items()}, **shipped_calls()}
    print(f"\n{'':34}{'one call':>10}")
    for name, seconds in call_times(calls, bursts).items():
        print(f"{name:34}{seconds * 1e6:7.2f} us")
        figures.add({"case": name, "s": {"call": seconds}})


def main(loaders: list[str], repeats: int, scratch: Path, figures: Figures) -> None:
    print(f"{'':20}{'cold':>9}{'warm':>12}")
    arch = import_module("jitops.devices").named().arch
    bare = [bare_compile(arch, SOURCES / "bare.cu", "-o", scratch / "bare.so") for _ in range(repeats)]
    print(f"{'bare clang' if torch.version.hip else 'bare nvcc':20}{statistics.median(bare):7.2f} s")
    figures.add({"case": "bare compiler", "s": {"cold": statistics.median(bare)}})
    for name in with_progress([*OPS, *loaders]):
        builds = repeats if name.startswith("jitops") else 1
        try:
            cold = [in_new_process(name, scratch / (f"{name}-{i}" if i else "shared")) for i in range(builds)]
        except subprocess.CalledProcessError as error:
            if name.startswith("jitops"):
                sys.exit(error.stderr)
            print(f"{name:20}does not run here: {error.stderr.strip().rpartition(os.linesep)[2]}")
            loaders = [other for other in loaders if other != name]
            continue
        warm = [in_new_process(name, scratch / "shared") for _ in range(repeats)]
        print(f"{name:20}{statistics.median(cold):7.2f} s{statistics.median(warm) * 1e3:9.1f} ms", flush=True)
        figures.add({"case": name, "s": {"cold": statistics.median(cold), "warm": statistics.median(warm)}})

    os.environ.update(dict.fromkeys(CACHE_VARIABLES, str(scratch / "shared")))
    has_exchange = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
    launchers = {"bare C launcher": bare_launcher(arch, scratch)} if has_exchange else {}
    print_call_times({**launchers, **{name: LOADERS[name][1]() for name in loaders}}, 100, figures)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument(
        "--skip", nargs="*", default=[], choices=list(LOADERS), help="cpp_extension takes a minute"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--calls-only", action="store_true", help="no cold builds and no peers but torch")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(first_call(options.child))
        sys.exit()
    figures = Figures.of_torch(options.json)
    if options.calls_only:
        print_call_times({"jitops": with_jitops()}, 40, figures)
        sys.exit()
    chosen = [
        name for name, (package, _) in LOADERS.items() if name not in options.skip and util.find_spec(package)
    ]
    os.environ.pop("JITOPS_CACHE_DIR", None)
    with tempfile.TemporaryDirectory() as directory:
        main(chosen, options.repeats, Path(directory), figures)
