"""Attention, where AITER keeps it."""

from jitops.families.attention.api import *  # noqa: F403
from jitops.families.attention.mha import *  # noqa: F403
