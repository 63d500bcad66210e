from jitops.families.rope.vllm import (
    rope_cached_thd_positions_2c_fwd,
    rope_cached_thd_positions_2c_fwd_inplace,
    rope_cached_thd_positions_offsets_2c_fwd,
    rope_cached_thd_positions_offsets_2c_fwd_inplace,
)

__all__ = [
    "rope_cached_thd_positions_2c_fwd",
    "rope_cached_thd_positions_2c_fwd_inplace",
    "rope_cached_thd_positions_offsets_2c_fwd",
    "rope_cached_thd_positions_offsets_2c_fwd_inplace",
]
