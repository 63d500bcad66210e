"""For each part of CUDA that HIP or the cpu archs lack, a line that names the portable form."""

import re
from typing import NamedTuple

# How gcc and clang report an error, with the line of source that they quote.
_ERROR = re.compile(r"^\S.*?:\d+(?::\d+)?: (?:fatal )?[Ee]rror: (.*(?:\n +\d* *\|.*)?)", re.MULTILINE)
_UNDECLARED = (
    "(?:'{0}' (?:was not|has not been|does not name)|(?:undeclared identifier|unknown type name) '{0}')"
)
_NO_HEADER = "^'?{0}(?:: No such file|' file not found)"
# The error for a mask of 64 bits that is cut to 32, which <jitops/cuda/warp.h> turns on.
LOST_LANES = "-Werror,-Wshorten-64-to-32"


class _Rule(NamedTuple):
    pattern: str
    line: str  # {here} is the backend, and {name} is what the pattern's group found
    backends: tuple[str, ...] = ("cpu", "hip")


def _undeclared(names: str) -> str:
    return _UNDECLARED.format(f"((?:{names}))")


def _missing(headers: str) -> str:
    return _NO_HEADER.format(f"((?:{headers}))")


_ONLY_CUDA = "keep it under #if defined(JITOPS_CUDA)"
_WITH_A_MASK = r"__(?:(?:shfl|ballot|any|all|match_any|reduce)\w*_sync|syncwarp|activemask)"
_WITHOUT_A_MASK = r"__(?:shfl(?:_up|_down|_xor)?|ballot|any|all)"
_HAS_A_RULE = f"{_WITH_A_MASK}|{_WITHOUT_A_MASK}|__half2?|__nv_bfloat162?"
_RULES = (
    _Rule(
        r"\n.*(<<<)",
        "The cpu archs have no <<<...>>>: jitops::launch(kernel, {{grid, block, shared_bytes}}, "
        "arguments...), in <jitops/gpu.h>, works on every arch.",
        ("cpu",),
    ),
    _Rule(
        r"^(?:no such instruction|invalid (?:instruction|register name|'asm'|% escape))"
        r"|^.*(?:constraint.* in (?:an )?'?asm|constraint \d+ must specify)",
        f"Inline PTX does not work on {{here}}: use an intrinsic, or {_ONLY_CUDA} with plain C++ in "
        "the #else.",
    ),
    _Rule(
        _missing(r"cooperative_groups[\w/]*\.h"),
        "There are no cooperative groups on {here}: use __syncthreads, __syncwarp and the __shfl_*_sync "
        "functions, and a second launch in place of a grid's sync.",
    ),
    _Rule(
        _missing(r"(?:cub|thrust)/[\w/.]+"),
        "CUB and Thrust do not work on {here}: use jitops::block_reduce and jitops::wave_reduce, in "
        "<jitops/gpu.h>, or torch for a whole tensor.",
    ),
    _Rule(
        _missing(r"mma\.h|(?:cutlass|cute)/[\w/.]+") + "|" + _undeclared("nvcuda|wmma"),
        "There is no wmma or CUTLASS on {here}: <jitops/tiles.h> has matrix products for every arch.",
    ),
    _Rule(
        _missing(r"cuda_pipeline\w*\.h|cuda/(?:pipeline|barrier)"),
        "There is no <{name}> on {here}: use plain copies and __syncthreads, or those in <jitops/tiles.h>.",
    ),
    _Rule(
        _missing(r"cuda/(?:std/[\w/]+|atomic)"),
        "There is no <{name}> on {here}: use C++'s own headers, and atomicAdd and its kin.",
    ),
    _Rule(
        _missing(r"cuda_fp8\.h"),
        "There is no <cuda_fp8.h> on {here}: use jitops::float8_e4m3fn with jitops::to_float and "
        "jitops::from_float, in <jitops/gpu.h>.",
    ),
    _Rule(
        _missing(r"(?:cublas|cudnn|curand|cufft|cusparse|cusolver)\w*\.h"),
        f"There is no <{{name}}> on {{here}}: call torch from Python, or {_ONLY_CUDA}.",
    ),
    _Rule(
        _missing(r"(?:torch|ATen|c10)/[\w/.]+"),
        "An op needs no header of torch: take jitops::Tensor and jitops::MutTensor, in <jitops/gpu.h>, and "
        "export it with JITOPS_EXPORT.",
    ),
    _Rule(
        _undeclared(r"cuda(?:Malloc|Free|HostAlloc)\w*"),
        "There is no {name} on {here}: pass a tensor, or use jitops::workspace(bytes) or jitops::new_tensor.",
    ),
    _Rule(
        _undeclared(r"cudaMem(?:cpy|set)\w*"),
        "There is no {name} on {here}: pass a tensor or a kernel's argument that holds the data, and fetch a "
        "result with jitops::read_back.",
    ),
    _Rule(
        _undeclared(r"cudaStream_t|cuda(?:Device|Stream)Synchronize"),
        "There is no {name} on {here}: jitops::launch uses the call's stream, and jitops::await_stream() "
        "waits for it.",
    ),
    _Rule(
        _undeclared(r"cuda(?:Error_t|Success|GetLastError|PeekAtLastError|GetErrorString|FuncSetAttribute)"),
        "There is no {name} on {here}, and none is needed: jitops::launch allows the shared memory that it "
        "is asked for, and a failed launch raises LaunchError.",
    ),
    _Rule(
        _undeclared(r"cuda(?:DeviceProp|GetDevice\w*|DeviceGetAttribute)"),
        "There is no {name} on {here}: use jitops::device() and jitops::multiprocessors().",
    ),
    _Rule(
        _undeclared(r"cuda(?:Event|Graph|Texture|CreateTexture|Occupancy|Launch|SetDevice)\w*|tex[123]D\w*"),
        f"There is no {{name}} on {{here}}: do that from Python, or {_ONLY_CUDA}.",
    ),
    _Rule(
        _undeclared(_WITHOUT_A_MASK),
        "Write {name}_sync, with a mask such as 0xffffffff as its first argument, for {name}.",
    ),
    _Rule(
        _undeclared(r"(?:__)?half2?"),
        "For {name}, include <cuda_fp16.h>, which works on every arch.",
    ),
    _Rule(
        _undeclared(r"(?:__)?nv_bfloat162?") + r"|incomplete type '(?:const )?(?:struct )?(__nv_bfloat16)'",
        "For {name}, include <cuda_bf16.h>, which works on every arch.",
    ),
    _Rule(
        rf"a_warp_has_either_32_or_64_lanes|{LOST_LANES}",
        "A wave has 64 lanes on this arch, and so have warpSize and __activemask(), but a 32-bit mask is for "
        "32: #include <cuda_runtime.h> first, which gives every warp 32 lanes.",
    ),
    _Rule(
        _undeclared(_WITH_A_MASK),
        "Before ROCm 7, {name} needs #include <cuda_runtime.h>, which works on every arch.",
        ("hip",),
    ),
    _Rule(
        _undeclared(rf"(?!(?:{_HAS_A_RULE})')__[a-z]\w+"),
        f"There is no {{name}} on {{here}}: see whether it needs an include, or {_ONLY_CUDA} with plain C++ "
        "in the #else.",
    ),
    _Rule(
        r"\n.*__shared__ +(alignas)",
        "On the cpu archs alignas cannot follow __shared__: write __align__(bytes), which works everywhere.",
        ("cpu",),
    ),
    _Rule(
        r"^redefinition of '(?:\w+ )?"
        r"((?:u?(?:char|short|int|long)|float|double)[1-4]|dim3|atomic\w+|__\w+)\b",
        "{name} is already defined on {here}: rename yours or remove it.",
    ),
)


def advice(backend: str, log: str) -> list[str]:
    here = "the cpu archs" if backend == "cpu" else "HIP"
    errors, lines = _ERROR.findall(log), []
    for rule in (rule for rule in _RULES if backend in rule.backends):
        if found := next(filter(None, (re.search(rule.pattern, error) for error in errors)), None):
            lines.append(rule.line.format(here=here, name=next(filter(None, found.groups()), "")))
    return lines
