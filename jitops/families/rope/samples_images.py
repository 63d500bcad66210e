import torch
from torch import Tensor

from jitops.families.sampling import Function, Random, Sample

OPS = "images"


def _image(op: Function, random: Random) -> list[Tensor]:
    return [op(random.normal(2, 15, 4, 64), *random.normal(4, 6, 32), 3, 5, 0, False, False, False, 0)]


SAMPLES = [Sample("rope_2d", torch.bfloat16, _image)]
