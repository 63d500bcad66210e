"""torch's dtypes under AITER's names. `fp8` is the current GPU's own fp8 type."""

import torch

fp32, fp16, bf16 = torch.float32, torch.float16, torch.bfloat16
i8, u8, i32, i64 = torch.int8, torch.uint8, torch.int32, torch.int64
fp8_e5m2 = torch.float8_e5m2
# As in AITER, bytes stand in for it on a torch that lacks it.
fp8_e8m0: torch.dtype = getattr(torch, "float8_e8m0fnu", torch.uint8)


def fp8_dtype(device: torch.device | str | int | None = None) -> torch.dtype:
    """The fp8 type that a device's matrix units take: e4m3fnuz on gfx942, and e4m3fn everywhere else."""
    # Only AMD's GPUs are asked, so that elsewhere this starts no driver.
    if not torch.version.hip or not torch.cuda.is_available():
        return torch.float8_e4m3fn
    device = torch.device("cuda" if device is None else device)
    is_cdna3 = device.type == "cuda" and torch.cuda.get_device_properties(device).gcnArchName.startswith(
        "gfx94"
    )
    return torch.float8_e4m3fnuz if is_cdna3 else torch.float8_e4m3fn


def __getattr__(name: str) -> torch.dtype:
    if name != "fp8":
        raise AttributeError(f"module 'jitops.dtypes' has no attribute {name!r}")
    return fp8_dtype()
