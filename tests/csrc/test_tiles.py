"""The public tile and row headers, used as docs/tiles.md and the guide's GEMM use them."""

import re
import struct
import subprocess
from collections import Counter

import pytest
import torch

import jitops
from jitops import devices
from jitops.base import archs
from jitops.build import commands, flags, toolchains

from support import DATA, REPOSITORY, amd_code, on
from support.numerics import assert_rounded, dtype_id, normal, poisoned

INCLUDE = REPOSITORY / "csrc" / "include"
DTYPES = [torch.bfloat16, torch.float16]
VARIANTS = {"DTYPE": ["bfloat16", "float16"]}
# The low 12 bits of an instruction, as cuobjdump shows them. Not every CUDA toolkit has that tool.
HMMA, HGMMA_ON_SHARED = 0x23C, 0x9F0


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Declares a module for one of the sources that the docs print."""
    folder = tmp_path_factory.mktemp("examples")
    pages = "".join((REPOSITORY / "docs" / page).read_text() for page in ("writing-ops.md", "tiles.md"))
    for content, name in re.findall(r"```cpp\n(// (\S+)\n.*?)```", pages, re.DOTALL):
        (folder / name).write_text(content)
    return lambda name, **options: jitops.Module(name, [folder / f"{name}.cu"], **options)


@pytest.fixture(params=["cpu", "cpu_wave64", pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")])
def device(request):
    """A module that a test declares after this runs its host tensors on either of the cpu archs."""
    usual = request.config.getoption("--host-arch")
    if request.param == "cpu_wave64" and usual != "cpu":
        pytest.skip("--host-arch has chosen the arch")
    if request.param == "cpu_wave64":
        devices.send_host_tensors_to("cpu_wave64")
        request.addfinalizer(lambda: devices.send_host_tensors_to(usual))
    return request.param.removesuffix("_wave64")


def amid_nans(values, margin=8):
    """A view of the same values, and the larger matrix whose other elements are NaN."""
    rows, columns = values.shape
    whole = poisoned(rows + 2, columns + 2 * margin, dtype=values.dtype, device=values.device)
    return whole[1 : rows + 1, margin : columns + margin].copy_(values), whole


def assert_product(out, a, b):
    assert_rounded(out, a.double() @ b.double(), a.double().abs() @ b.double().abs())


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_the_guides_gemm(example, device, dtype):
    gemm = example("gemm", variants=VARIANTS).variant(DTYPE=dtype).gemm
    for m, n, k in [(1, 1, 8), (64, 64, 64), (65, 127, 72), (130, 77, 200), (3, 5, 0), (0, 5, 8), (5, 0, 8)]:
        for margin in (8, 3):  # the second leaves the rows unaligned
            a, b = (amid_nans(normal(rows, k, dtype=dtype, device=device), margin)[0] for rows in (m, n))
            out, whole = amid_nans(poisoned(m, n, dtype=dtype, device=device), margin)
            gemm(out, a, b)
            assert_product(out, a, b.T)
            assert (~whole.isnan()).sum() == m * n


def test_the_guides_gemm_refuses_what_it_does_not_state(example):
    gemm = example("gemm", variants=VARIANTS).variant(DTYPE="bfloat16").gemm
    x = torch.zeros(16, 16, dtype=torch.bfloat16)
    for arguments, message in [
        ((x, x[:, :12], x[:, :12]), "multiple of 8"),
        ((x, x, x[:, :8]), "share a K"),
        ((x, x, x.T), "b must have adjacent columns"),
        ((x, x[0], x), "a cannot have shape"),
        ((x[:8], x, x), "out must be M x N"),
    ]:
        with pytest.raises(ValueError, match=message):
            gemm(*arguments)


def test_a_tile_of_dot_products_weighs_other_rows(device):
    dtype, m, n, width = torch.bfloat16, 83, 150, 56
    # Such dot products are exact in 16 bits, so rounding them to weights loses nothing.
    a, b = (amid_nans(torch.randint(-1, 2, (rows, width)).to(device, dtype))[0] for rows in (m, n))
    scales = (2.0 ** torch.randint(-2, 3, (n,))).to(device)
    c = amid_nans(normal(n, width, dtype=dtype, device=device), 3)[0]
    (first_dots, around_dots), (rounded, around_rounded) = (
        amid_nans(poisoned(m, width, dtype=dtype, device=device), margin) for margin in (3, 8)
    )
    exact = poisoned(m, width, dtype=torch.float32, device=device)
    row_sums = poisoned(m, dtype=torch.float32, device=device)
    kernels = jitops.Module("tiles", [DATA / "tiles.cu"], variants=VARIANTS)
    kernels.variant(DTYPE=dtype).chain(first_dots, rounded, exact, row_sums, a, b, c, scales)

    dots = a.double() @ b.double().T * scales
    assert torch.equal(first_dots.double(), dots[:, :width])
    assert torch.equal(row_sums.double(), dots.sum(1))
    assert_product(rounded, dots, c)
    assert_product(exact, dots, c)
    assert (~around_dots.isnan()).sum() == (~around_rounded.isnan()).sum() == m * width


def test_teams_exchange_their_tiles(device):
    dtype = torch.bfloat16
    exchange = (
        jitops.Module("exchange", [DATA / "exchange.cu"], variants=VARIANTS).variant(DTYPE=dtype).exchange
    )
    for m, n, width, margin in [(192, 64, 128, 8), (150, 53, 72, 3), (1, 1, 8, 8)]:
        # Every sum is exact, in any order and through 16 bits.
        a, b = (
            amid_nans(torch.randint(-1, 2, (rows, width)).to(device, dtype), margin)[0] for rows in (m, n)
        )
        weighted, transposed, scratch = (
            poisoned(*shape, dtype=torch.float32, device=device) for shape in (a.shape, b.shape, (65, 128))
        )
        exchange(weighted, transposed, scratch, a, b)
        dots = a.double() @ b.double().T
        assert torch.equal(weighted.double(), dots @ b.double())
        assert torch.equal(transposed.double(), dots.T @ a.double())
        assert scratch[:64].isfinite().all() and scratch[64].isnan().all()


def embedded_code(library, machine):
    """The library's bytes from the start of its one ELF file for that machine."""
    image = library.read_bytes()
    [start] = [
        found.start()
        for found in re.finditer(b"\x7fELF", image)
        if struct.unpack_from("<H", image, found.start() + 18) == (machine,)
    ]
    return image[start:]


def nvidia_opcodes(module, arch):
    cubin = embedded_code(module.build(arch), machine=190)
    (table,), (entry_bytes, entries) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<2H", cubin, 58),
    )
    opcodes, executable = Counter(), 4
    for entry in range(table, table + entry_bytes * entries, entry_bytes):
        section_flags, _, start, size = struct.unpack_from("<4Q", cubin, entry + 8)
        if section_flags & executable:
            opcodes.update(low & 0xFFF for low, _ in struct.iter_unpack("<2Q", cubin[start : start + size]))
    assert opcodes
    return opcodes


UNCOMPRESSED = {"cuda": ["-Xfatbin=-compress=false"]}


@pytest.mark.slow
@pytest.mark.toolchain("cuda")
@pytest.mark.parametrize(("arch", "products"), [("sm_90", 32), ("sm_80", 32), ("sm_75", 0)])
def test_the_guides_gemm_uses_mma_sync(example, arch, products):
    """A warp's step is 16 x 64 x 64, and an instruction's is 16 x 8 x 16."""
    variant = example("gemm", variants=VARIANTS, flags=UNCOMPRESSED).variant(DTYPE="bfloat16")
    assert nvidia_opcodes(variant, arch)[HMMA] == products


@pytest.mark.slow
@pytest.mark.toolchain("hip")
@pytest.mark.parametrize(
    ("arch", "instruction"), [("gfx950", "v_mfma_f32_16x16x32_bf16"), ("gfx942", "v_mfma_f32_16x16x16_bf16")]
)
def test_the_guides_gemm_uses_mfma(example, arch, instruction, tmp_path):
    library = example("gemm", variants=VARIANTS).variant(DTYPE="bfloat16").build(arch)
    (tmp_path / "gemm.co").write_bytes(embedded_code(library, machine=224))
    [kernel] = amd_code._kernels_in(tmp_path / "gemm.co")
    assert kernel.target == arch and kernel.count(instruction) >= 8 and kernel.scratch_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("arch", [on("cuda", "sm_80"), on("hip", "gfx950"), on("hip", "gfx942")])
def test_the_other_tiles_build(arch):
    kernels = jitops.Module("tiles", [DATA / "tiles.cu"], variants=VARIANTS)
    assert b"chain_kernel" in kernels.variant(DTYPE="float16").build(arch).read_bytes()


@pytest.mark.slow
@pytest.mark.toolchain("cuda")
def test_the_hopper_example_uses_wgmma(example):
    assert nvidia_opcodes(example("product", flags=UNCOMPRESSED), "sm_90")[HGMMA_ON_SHARED] == 64 // 16


@pytest.mark.gpu
def test_the_hopper_example(example):
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    kernels = example("product", archs=["sm_90"])
    for m, n, k in [(64, 64, 64), (50, 33, 40)]:
        a, b = (amid_nans(normal(rows, k, dtype=torch.bfloat16, device="cuda"))[0] for rows in (m, n))
        out = poisoned(64, 64, dtype=torch.float32, device="cuda")
        kernels.product(out, a, b)
        assert_product(out[:m, :n], a, b.T)
        assert not out[m:].any() and not out[:, n:].any()


def test_the_rows_example(example, device):
    increment = example("increment").increment
    x = torch.randn(3, 5, 7, 1100, device=device)
    for view in (x, x[..., :3], x.permute(2, 0, 3, 1)[:, :, :40], x[:0]):
        out = poisoned(*view.shape, dtype=torch.float32, device=device)
        increment(out, view)
        assert torch.equal(out, view + 1)
    with pytest.raises(ValueError, match="out overlaps part of input"):
        increment(x.view(-1)[1:], x.view(-1)[:-1])


def compile_alone(source, arch, tmp_path, *, suffix=".cu"):
    toolchain, for_device = toolchains.find(archs.backend_of(arch)), suffix == ".cu"
    (path := tmp_path / f"alone{suffix}").write_text(source)
    command = [
        *toolchain.compiler,
        *flags.for_source(arch, device_language=for_device),
        *commands.system_flags(toolchain, device_language=for_device),
        *(flags.for_device_only(arch) if for_device else ["-c"]),
    ]
    return subprocess.run(
        [*command, f"-I{INCLUDE}", path, "-o", tmp_path / "alone.o"], capture_output=True, text=True
    )


def headers(*patterns):
    return [
        path.relative_to(INCLUDE)
        for pattern in patterns
        for path in sorted(INCLUDE.glob(f"jitops/{pattern}"))
    ]


PORTABLE = headers("tiles.h", "tiles/*.h", "rows/device.h", "rows/layout.h")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "suffix", "names"),
    [
        ("cpu", ".cu", PORTABLE),
        on("hip", "gfx950", ".cu", PORTABLE),
        on("cuda", "sm_90", ".cu", PORTABLE + headers("sm90.h", "sm90/*.h")),
        on("cuda", "sm_90", ".cpp", headers("tiles/sizes.h", "sm90/tensor_map.h", "rows/host.h")),
    ],
)
def test_each_header_compiles_by_itself(arch, suffix, names, tmp_path):
    assert names
    for name in names:
        result = compile_alone(f"#include <{name}>\n", arch, tmp_path, suffix=suffix)
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("arch", ["cpu", on("cuda", "sm_80"), on("hip", "gfx950")])
def test_the_hopper_headers_name_their_arch(arch, tmp_path):
    errors = re.findall("error.*", compile_alone("#include <jitops/sm90.h>\n", arch, tmp_path).stderr)
    assert "only for sm_90" in errors[0]


def test_wrong_tile_sizes_are_explained(tmp_path):
    mistakes = {
        "Block<64, 24>": "a wave's rows must be a multiple of 16",
        "Tile<16, 64>": "use Block::kTeamRows",
        "Tile<1, 24>": "columns must be a multiple of 16",
        "StagedRows<float, 16, 64>": "bfloat16 or float16",
        "StagedRows<jitops::float16, 16, 32>": "must be a multiple of 64",
        "RowsCopy<jitops::float16, 16, 64, 256>": "an eighth of its threads",
    }
    uses = "".join(f"static_assert(sizeof(jitops::tiles::{name}));\n" for name in mistakes)
    errors = compile_alone(f"#include <jitops/tiles.h>\n{uses}", "cpu", tmp_path).stderr
    for message in mistakes.values():
        assert re.search(f"static.assert.* failed.*{message}", errors), errors
