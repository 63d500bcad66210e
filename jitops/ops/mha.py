"""Attention, where AITER keeps it."""

from jitops.ops.attention import *  # noqa: F403
