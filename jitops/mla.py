"""Multi-head latent attention, where AITER keeps it."""

from jitops.families.attention.paged.latent import *  # noqa: F403
from jitops.families.attention.paged.latent_plans import *  # noqa: F403
