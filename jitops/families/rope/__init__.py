"""Rotary position embeddings."""

PUBLIC = {
    "api": (
        "apply_rotary_pos_emb",
        "rope_2c_bwd",
        "rope_2c_fwd",
        "rope_2c_fwd_inplace",
        "rope_bwd",
        "rope_cached_2c_bwd",
        "rope_cached_2c_fwd",
        "rope_cached_2c_fwd_inplace",
        "rope_cached_bwd",
        "rope_cached_fwd",
        "rope_cached_fwd_inplace",
        "rope_cached_positions_2c_fwd",
        "rope_cached_positions_2c_fwd_inplace",
        "rope_cached_positions_fwd",
        "rope_cached_positions_fwd_inplace",
        "rope_cached_positions_offsets_2c_fwd",
        "rope_cached_positions_offsets_2c_fwd_inplace",
        "rope_cached_positions_offsets_fwd",
        "rope_cached_positions_offsets_fwd_inplace",
        "rope_fwd",
        "rope_fwd_inplace",
        "rope_thd_bwd",
        "rope_thd_fwd",
        "rope_thd_fwd_inplace",
    )
}
