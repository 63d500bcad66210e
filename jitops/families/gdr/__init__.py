"""The gated delta rule's decode step."""

PUBLIC = {"api": ("fused_split_gdr_update",)}
