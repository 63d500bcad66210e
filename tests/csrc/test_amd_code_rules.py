"""tests/cli/test_build.py holds the shipped libraries to these rules. Here a bad kernel must break each."""

import pytest

import jitops

from support import DATA
from support.amd_code_rules import faults_of

BAD = """#include <jitops/gpu.h>
extern "C" __global__ void bad(jitops::float8_e4m3fnuz* out, const float* x) {
  volatile float spilt[100];
  spilt[threadIdx.x] = x[threadIdx.x];
  out[threadIdx.x] = jitops::from_float<jitops::float8_e4m3fnuz>(spilt[blockIdx.x]);
}
"""


@pytest.mark.toolchain("hip")
def test_each_rule_can_be_broken(project):
    module = jitops.Module("bad", [DATA / "fill_host.cpp"], code_objects=[project.write("bad.cu", BAD)])
    library = module.build("gfx942")
    target, matrix, scratch, *rest = faults_of(library, "attention", {"DTYPE": "bfloat16"}, "gfx950")
    assert (target, matrix) == ("bad is for gfx942", "bad has no MFMA") and scratch.endswith("of scratch")
    assert rest == ["bad has too few 16-byte loads", "it lacks v_cvt_pk_bf16_f32"]
    assert faults_of(library, "mla", {}, "gfx942") == [
        matrix,
        scratch,
        "bad does not read the cache with wide global loads",
    ]
    assert "it uses v_cvt_pk_fp8_f32" in faults_of(library, "quant", {"CODE": "float8_e4m3fnuz"}, "gfx950")
    assert "it lacks v_cvt_f32_fp8" in faults_of(library, "proj_rope", {"DTYPE": "float32"}, "gfx950")
