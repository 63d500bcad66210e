"""An op called with DTensors: it runs on each rank's part, as its sharding rule allows.

The op sees plain tensors, and its own backward runs on them, so one rule serves both directions. This file is
imported when the first DTensor reaches an op.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

if TYPE_CHECKING:
    from jitops.pytorch.stubs import StubSignature

# One way to divide a call among ranks: the dimension that is cut in each tensor that it names. Under "return"
# is the result's dimension, or "sum" if the ranks' results add up, or a tuple of those for several results.
Split = Mapping[str, Any]
Rule = Callable[..., Iterable[Split]]
_RESULTS = "return"


def rule_of(signature: "StubSignature") -> Rule | None:
    """A shipped op's rule is the function of its name in its family's sharding.py."""
    if not signature.sharding_rule and signature.module.startswith("jitops.families."):
        home = ".".join([*signature.module.split(".")[:3], "sharding"])
        if find_spec(home):
            signature.sharding_rule = getattr(import_module(home), signature.name, None)
    return signature.sharding_rule


def run(signature: "StubSignature", op: Callable[..., Any], rule: Rule, arguments: Sequence[Any]) -> Any:
    named = dict(zip(signature.names, arguments, strict=True))
    written = [signature.names[i] for i in signature.mutated if arguments[i] is not None]
    # The first tensors lead, and those that are written most of all, since moving them costs twice.
    tensors = {**dict.fromkeys(written), **dict(signature.named_tensors(arguments))}
    mesh = _mesh_of(signature.name, tensors)
    offered = [_checked(signature, split, tensors) for split in rule(**named)]
    splits = _choose(offered, tensors, mesh)
    parts = {name: _distributed(tensor, mesh, _placements(splits, name)) for name, tensor in tensors.items()}
    for name in written:
        if not all(isinstance(each, Shard | Replicate) for each in getattr(named[name], "placements", ())):
            raise ValueError(f"{signature.name}: cannot write {name}, whose ranks hold partial values")
    local = {
        name: part.to_local(grad_placements=_placements(splits, name, whole=Partial()))
        for name, part in parts.items()
    }
    results = signature.call(op, [local.get(name, value) for name, value in named.items()])
    for name in written:
        _write_back(named[name], parts[name])
    if not signature.result_count:
        return results
    joined = [
        _joined(result, index, splits, tensors, mesh)
        for index, result in enumerate([results] if signature.result_count == 1 else results)
    ]
    return joined[0] if signature.result_count == 1 else tuple(joined)


def _mesh_of(op_name: str, tensors: Mapping[str, Any]) -> DeviceMesh:
    (first, mesh), *others = ((name, x.device_mesh) for name, x in tensors.items() if isinstance(x, DTensor))
    for name, other in others:
        if other != mesh:
            raise ValueError(f"{op_name}: {name} is on {other}, but {first} is on {mesh}")
    return mesh


def _checked(signature: "StubSignature", split: Split, tensors: Mapping[str, Any]) -> Split:
    """With no negative dimension of an argument, no argument that is None, and a tuple for the results."""
    whose = f"{signature.name}: its sharding rule"
    results = split.get(_RESULTS, ())
    results = results if isinstance(results, tuple) else (results,)
    if len(results) != signature.result_count or not all(type(x) is int or x == "sum" for x in results):
        raise ValueError(
            f"{whose} must give a dimension or 'sum' for each of {signature.result_count} results "
            f"under 'return', not {results}"
        )
    checked: dict[str, Any] = {_RESULTS: results}
    for name, dim in split.items():
        if name in tensors:
            if type(dim) is not int or not -tensors[name].ndim <= dim < tensors[name].ndim:
                raise ValueError(f"{whose} cuts dimension {dim} of {name}, which has {tensors[name].ndim}")
            checked[name] = dim % tensors[name].ndim
        elif name != _RESULTS and name not in (signature.names[i] for i in signature.single_tensors):
            raise ValueError(f"{whose} names {name!r}, which is not a tensor parameter")
    return checked


def _sizes(split: Split, tensors: Mapping[str, Any]) -> list[int]:
    return [tensors[name].shape[dim] for name, dim in split.items() if name != _RESULTS]


def _choose(offered: list[Split], tensors: Mapping[str, Any], mesh: DeviceMesh) -> list[Split | None]:
    """For each dimension of the mesh, any split that leaves the leading tensors where they are."""
    chosen: list[Split | None] = []
    for axis in range(mesh.ndim):
        matching = (
            split
            for name, tensor in tensors.items()
            if isinstance(tensor, DTensor) and type(placement := tensor.placements[axis]) is Shard
            for split in offered
            if split.get(name) == placement.dim % tensor.ndim
        )
        earlier = [(split, mesh.size(i)) for i, split in enumerate(chosen) if split]
        fitting = (split for split in matching if _fits(split, tensors, mesh.size(axis), earlier))
        chosen.append(next(fitting, None))
    return chosen


def _fits(split: Split, tensors: Mapping[str, Any], ranks: int, earlier: list[tuple[Split, int]]) -> bool:
    """Whether each rank gets matching parts of the tensors, none of them empty."""
    cut = {item for item in split.items() if item[0] != _RESULTS}
    sharing = [count for other, count in earlier if cut & other.items()]
    sizes = _sizes(split, tensors)
    if all(size % (ranks * math.prod(sharing)) == 0 for size in sizes):
        return True
    size = sizes[0]
    return not sharing and all(other == size for other in sizes) and -(-size // ranks) * (ranks - 1) < size


def _placements(splits: list[Split | None], name: str, whole: Placement | None = None) -> list[Placement]:
    """`whole` is for where a split leaves this tensor uncut. Its gradient is then a sum over the ranks."""
    return [
        Shard(split[name]) if split and name in split else whole if split and whole else Replicate()
        for split in splits
    ]


def _distributed(tensor: Any, mesh: DeviceMesh, placements: list[Placement]) -> DTensor:
    """A plain tensor, such as a table of cosines, counts as the same on every rank."""
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    moved: DTensor = (
        tensor if list(tensor.placements) == placements else tensor.redistribute(mesh, placements)
    )
    return moved


def _write_back(target: Tensor, written: DTensor) -> None:
    if target is written:
        return
    if isinstance(target, DTensor):
        target.to_local().copy_(written.redistribute(placements=target.placements).to_local())
    else:
        target.copy_(written.full_tensor())


def _joined(
    local: Tensor, index: int, splits: list[Split | None], tensors: Mapping[str, Any], mesh: DeviceMesh
) -> DTensor:
    placements: list[Placement] = []
    shape, is_even = list(local.shape), True
    for axis, split in enumerate(splits):
        if not split or (dim := split[_RESULTS][index]) == "sum":
            placements.append(Partial() if split else Replicate())
            continue
        placements.append(Shard(dim % local.ndim))
        if (size := _sizes(split, tensors)[0]) % mesh.size(axis):
            shape[dim], is_even = size, False
        else:
            shape[dim] *= mesh.size(axis)
    if is_even:
        return DTensor.from_local(local, mesh, placements, run_check=False)
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(
        local.contiguous(), mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
    )
