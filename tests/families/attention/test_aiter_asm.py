"""Building, listing, cleaning and finding the libraries of --aiter-asm. No kernel runs here."""

import hashlib
import json
import random
import shutil
import sys

import pytest

from jitops import BuildError, devices
from jitops.base import paths
from jitops.build import inputs, toolchains
from jitops.families.attention.aiter import catalogue, folder, layouts
from jitops.loader import loading

from support import DATA, Project, aiter_folder, make_read_only, obey_permissions

pytestmark = [pytest.mark.toolchain("hip"), pytest.mark.slow]

ARCH = "gfx950"
FIRST = aiter_folder.objects_of(ARCH)[0]
NO_COMPILER = {"PATH": "/nonexistent", "ROCM_PATH": "/nonexistent"}
# Prints the library that a forward call would load.
FIND = """
import sys, warnings
from jitops import devices, loading
from jitops.aiter_asm import catalogue
warnings.simplefilter(sys.argv[2])
declaration = catalogue.bundles("gfx950")[0].module._declaration
device = devices.Device("gfx950", runtime_major=int(sys.argv[1]))
print((loading.load_if_cached(declaration.recipe(declaration.variants[0], "gfx950"), device) or [0, ""])[1])
"""


def build(project, hsa, **options):
    return project.cli("build", "--arch", ARCH, "--aiter-asm", hsa, **options)


def found_by_a_call(project, runtime_offset=0, warnings="error", **options):
    major = toolchains.find("hip").identity["runtime_major"] + runtime_offset
    result = project.run(command=[sys.executable, "-c", FIND, str(major), warnings], **options)
    assert warnings != "error" or not result.stderr
    return result.stdout.strip()


def give_own_jitops(project):
    """Its processes import this copy. Returns the copy's csrc."""
    shutil.copytree(paths.PACKAGE, project.root / "jitops")
    return shutil.copytree(paths.CSRC, project.root / "jitops/csrc", dirs_exist_ok=True)


def forward_records(project, **options):
    return project.listing(catalogue.FORWARD, **options)


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return aiter_folder.make(tmp_path_factory.mktemp("aiter") / "hsa", ARCH)


@pytest.fixture
def hsa(original, tmp_path):
    return shutil.copytree(original, tmp_path / "hsa")


@pytest.fixture(scope="module")
def first_build(original, tmp_path_factory):
    """A cache that was built by another copy of jitops. That and the folder have since been deleted."""
    root = tmp_path_factory.mktemp("first")
    project = Project(root / "project", root / "cache")
    give_own_jitops(project)
    result = build(project, shutil.copytree(original, project.root / "hsa"))
    assert "3 built, 0 up to date, 0 failed" in result.stdout
    assert "differ from those of AITER" in result.stderr
    shutil.rmtree(project.root)
    return root / "cache"


@pytest.fixture
def built(project, first_build):
    shutil.copytree(first_build, project.cache)
    return project


def test_objects_are_embedded_recorded_and_listed(built, hsa):
    records = built.listing()
    assert [record["module"] for record in records] == [catalogue.FORWARD, *[catalogue.BACKWARD] * 2]
    for record in records:
        with open(record["path"], "rb") as stream:
            library = stream.read()
        assert record["current"]
        for name, digest in record["objects"].items():
            assert sha256(hsa / ARCH / name) == digest
            assert (hsa / ARCH / name).read_bytes() in library
    assert [len(record["objects"]) for record in records] == [8, 4, 4]
    assert built.cli("list").stdout.count("objects=") == 3
    assert "0 built, 3 up to date" in build(built, hsa).stdout
    assert "up to date" in built.cli("why", catalogue.FORWARD, "--arch", ARCH).stdout


def test_gfx942_takes_both_chips_objects(tmp_path):
    hsa = aiter_folder.make(tmp_path, "gfx942")
    names = folder.read(str(hsa), "gfx942")
    assert [sum(f"/{chip}/" in name for name in names) for chip in ("MI300", "MI308")] == [8, 8]
    shutil.rmtree(hsa / "gfx942/fmha_v3_fwd/MI308")
    with pytest.raises(BuildError, match=r"fmha_fwd_hd128_bf16_rtneE for gfx942 .* cannot read .*MI308"):
        folder.read(str(hsa), "gfx942")


def test_a_call_needs_no_folder_setting_or_compiler(built, tmp_path):
    path = forward_records(built)[0]["path"]
    assert found_by_a_call(built) == found_by_a_call(built, env=NO_COMPILER) == path
    assert found_by_a_call(built, runtime_offset=1) == ""
    prebuilt = built.cache.rename(tmp_path / "prebuilt")
    make_read_only(prebuilt)
    elsewhere = {**NO_COMPILER, "JITOPS_PREBUILT": prebuilt}
    assert found_by_a_call(built, env=elsewhere, preexec_fn=obey_permissions).startswith(str(prebuilt))
    assert not built.cache.exists()


def test_attention_takes_it_for_the_calls_that_it_covers(built):
    major = toolchains.find("hip").identity["runtime_major"]
    script = DATA / "aiter_choices.py"
    with_it = json.loads(built.run(command=[sys.executable, script, str(major)], env=NO_COMPILER).stdout)
    both = ["plain", "wide heads", "causal", "top left", "packed", "padded", "one row", "sbhd", "largest"]
    backward = [*(name for name in both if name != "wide heads"), "float16"]
    assert [name for name, kinds in with_it.items() if kinds[0] == "aiter"] == [
        *both,
        "deterministic",
        "few queries",
    ]
    assert [name for name, kinds in with_it.items() if kinds[1] == "aiter"] == backward
    assert {kind for kinds in with_it.values() for kind in kinds} == {"aiter", "portable"}


def test_a_miss_reads_no_source_and_builds_nothing(project, monkeypatch, capfd):
    declaration = catalogue.bundles(ARCH)[0].module._declaration
    recipe = declaration.recipe(declaration.variants[0], ARCH)
    monkeypatch.delattr(inputs, "read")
    assert loading.load_if_cached(recipe, devices.Device(ARCH)) is None
    assert not project.cache.exists() and capfd.readouterr() == ("", "")


def test_other_host_sources_are_built_from_the_copies(built):
    csrc = give_own_jitops(built)
    assert found_by_a_call(built)
    with open(csrc / "ops/attention/aiter/pieces.h", "a") as header:
        header.write("// another version\n")
    assert found_by_a_call(built) == ""
    why = built.cli("why", catalogue.FORWARD, "--arch", ARCH).stdout
    assert "pieces.h changed" in why
    assert "1 built" in built.cli("build", catalogue.FORWARD, "--arch", ARCH).stdout
    assert "Removed 3 entries" in built.cli("clean", "--stale").stdout
    assert found_by_a_call(built)


def test_the_copies_go_with_the_last_library(built):
    for env in ({}, NO_COMPILER):
        assert "Removed 0 entries" in built.cli("clean", "--stale", env=env).stdout
    assert "Removed 1 entry" in built.cli("clean", catalogue.FORWARD).stdout
    assert found_by_a_call(built) == ""
    assert "Removed 2 entries" in built.cli("clean", "--arch", ARCH).stdout
    assert list(built.cache.iterdir()) == []


def test_the_last_build_wins(built, hsa, original, first_build, tmp_path):
    def in_use(**options):
        path = found_by_a_call(built, **options)
        return next(r["objects"][FIRST.path] for r in forward_records(built, **options) if r["path"] == path)

    aiter_folder.assemble(hsa / ARCH / FIRST.path, ARCH, FIRST, revision=1)
    old, new = (sha256(root / ARCH / FIRST.path) for root in (original, hsa))
    assert "is not built" in build(built, hsa, env=NO_COMPILER, succeeds=False).stderr
    assert in_use() == old
    assert "1 built, 2 up to date" in build(built, hsa).stdout
    assert in_use() == in_use(env={"JITOPS_PREBUILT": first_build}) == new != old
    assert {r["objects"][FIRST.path]: r["current"] for r in forward_records(built)} == {old: False, new: True}
    newer = {"JITOPS_PREBUILT": shutil.copytree(built.cache, tmp_path / "newer")}
    assert "Removed 1 entry" in built.cli("clean", "--stale").stdout
    assert in_use() == new

    # Going back wins too, though this cache has that build already.
    shutil.rmtree(built.cache)
    shutil.copytree(first_build, built.cache)
    assert in_use(env=newer) == new
    assert "0 built, 3 up to date" in build(built, original, env=newer).stdout
    assert in_use(env=newer) == old


def edited(name, *replacements):
    found = []
    for argument in aiter_folder.arguments_of(FIRST):
        found += replacements if argument[0] == name else [argument]
    return {"arguments": found}


@pytest.mark.parametrize(
    "changes, reason",
    [
        (edited("gqa", ("ratio", 176, 4)), "it takes ratio at byte 176, where jitops passes gqa at byte 176"),
        (edited("gqa", ("gqa", 180, 4)), "it takes gqa at byte 180"),
        (edited("gqa"), "it takes k_Seqs at byte 192, where jitops passes gqa"),
        (edited("Bs", ("Bs", 160, 8)), "its Bs has 8 bytes, not 4"),
        (edited("Q", ("Q", 16, 4)), "its Q has 4 bytes, not 8"),
        (edited("ptr_kseq_padding"), "it lacks ptr_kseq_padding"),
        (edited("ptr_kseq_padding", ("ptr_kseq_padding", 496, 8), ("sink", 504, 8)), "also takes sink"),
        ({"size": 528}, "its arguments take 528 bytes, not 512"),
        ({"threads": 256}, "its blocks have 256 threads, not 512"),
        ({"symbol": "other"}, f"it has no kernel {FIRST.symbol}"),
        ({"arch": "gfx942"}, "it was built for gfx942"),
    ],
)
def test_an_unknown_object_is_refused(hsa, changes, reason):
    path = hsa / ARCH / FIRST.path
    aiter_folder.assemble(path, wanted=FIRST, **{"arch": ARCH, **changes})
    with pytest.raises(BuildError) as caught:
        folder.read(str(hsa), ARCH)
    assert all(part in str(caught.value) for part in (reason, str(path), FIRST.symbol, ARCH))


def test_a_pointer_may_be_listed_in_halves(hsa):
    aiter_folder.assemble(hsa / ARCH / FIRST.path, ARCH, FIRST, **edited("Q", ("Q", 16, 4), ("pad", 20, 4)))
    assert len(folder.read(str(hsa), ARCH)) == 16


def test_garbled_metadata_gives_a_reason_and_no_exception(original):
    image, generator = (original / ARCH / FIRST.path).read_bytes(), random.Random(0)
    start, reasons = image.index(b"AMDGPU\0") - 12, set()
    for _ in range(500):
        damaged = bytearray(image)
        at = generator.choice([generator.randrange(32, 600), start + generator.randrange(4000)])
        damaged[at] = generator.randrange(256)
        reasons.add(layouts.problem(bytes(damaged), FIRST))
    assert {"its metadata is garbled", "its metadata does not describe its arguments"} < reasons


def test_bad_arguments_fail_before_anything_is_built(project, hsa):
    def refusal(status, *arguments):
        result = project.cli("build", *arguments, succeeds=False)
        assert result.returncode == status and not project.cache.exists()
        return result.stderr

    assert "hsa folder" in refusal(2, "--all", "--arch", ARCH, "--aiter-asm", hsa / ARCH)
    assert "gfx942 and gfx950, not cpu" in refusal(2, "--all", "--arch=cpu", "--aiter-asm", hsa)
    assert "pass --aiter-asm DIR" in refusal(2, catalogue.FORWARD, "--arch", ARCH)
    table = hsa / ARCH / "fmha_v3_bwd/fmha_bwd_dqdkdv.csv"
    table.write_text(table.read_text().replace(",256,", ",192,"))
    assert "gives its ts as 192, not 256" in refusal(1, "--all", "--arch", ARCH, "--aiter-asm", hsa)
    table.write_text("")
    assert "does not list it" in refusal(1, "--all", "--arch", ARCH, "--aiter-asm", hsa)
