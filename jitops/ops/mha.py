"""Attention, where AITER keeps it."""

from jitops.families.attention.api import *  # noqa: F403
