"""The kinds of argument that a stub may declare: how each is spelled in Python, in a schema and in abi.h."""

import collections.abc
import math
import numbers
import types
import typing
from typing import Annotated, Any, NamedTuple

import torch

from jitops.loader.signatures import or_none

HostTensor = Annotated[torch.Tensor, "jitops: on the host"]
"""A tensor in the host's memory, pinned if the others are on a GPU."""

CHOICES = (
    "Tensor, jitops.HostTensor, int, float, bool, str, torch.dtype, list[int] or list[float], "
    "any of those | None, or list[Tensor]"
)


class _Spelling(NamedTuple):
    schema: str
    letter: str
    accepted: tuple[type, ...]


_SPELLINGS: dict[object, _Spelling] = {
    torch.Tensor: _Spelling("Tensor", "t", ()),
    HostTensor: _Spelling("Tensor", "h", ()),
    int: _Spelling("SymInt", "i", (numbers.Integral, torch.SymInt)),
    float: _Spelling("float", "f", (numbers.Real, torch.SymInt, torch.SymFloat)),
    bool: _Spelling("bool", "b", (numbers.Integral, torch.SymBool)),
    str: _Spelling("str", "s", (str,)),
    torch.dtype: _Spelling("ScalarType", "d", (torch.dtype,)),
}
_LIST_LETTERS: dict[object, str] = {int: "I", float: "F", torch.Tensor: "l"}


class Kind(NamedTuple):
    item: Any  # the annotation, less the list and the None around it
    is_list: bool = False
    is_optional: bool = False

    @property
    def has_tensors(self) -> bool:
        return self.item in (torch.Tensor, HostTensor)

    @property
    def has_numbers(self) -> bool:
        return self.item in (int, float, bool)

    def in_schema(self, alias: str = "") -> str:
        return _SPELLINGS[self.item].schema + alias + "[]" * self.is_list + "?" * self.is_optional

    def letter(self, is_mutated: bool = False) -> str:
        letter = _LIST_LETTERS[self.item] if self.is_list else _SPELLINGS[self.item].letter
        letter = letter.upper() if is_mutated else letter
        return or_none(letter) if self.is_optional else letter

    def checked(self, name: str, value: Any) -> Any:
        """The value as the dispatcher takes it. Its own errors are of the wrong class, or are assertions."""
        if (value is None and self.is_optional) or isinstance(value, torch.fx.Proxy):
            return value
        if self.is_list:
            if not isinstance(value, list | tuple):
                raise self._refusal(name, value)
            return [Kind(self.item).checked(f"{name}[{i}]", item) for i, item in enumerate(value)]
        if self.has_tensors:
            if not torch.overrides.is_tensor_like(value):
                raise self._refusal(name, value)
            return value
        plain = value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value
        if not isinstance(plain, _SPELLINGS[self.item].accepted):
            raise self._refusal(name, value)
        return plain

    def _refusal(self, name: str, value: object) -> TypeError:
        item = "a torch.Tensor" if self.has_tensors else self.item.__name__
        expected = ("a list" if self.is_list else item) + " or None" * (
            self.is_optional and not self.has_tensors
        )
        return TypeError(f"{name} must be {expected}, not {type(value)}")

    def default_in_schema(self, value: Any) -> str | None:
        """None if a schema cannot hold it."""
        if value is None or self.has_tensors:
            return "None" if value is None and self.is_optional else None
        if self.is_list:
            if not isinstance(value, list | tuple):
                return None
            items = [Kind(self.item).default_in_schema(item) for item in value]
            return None if None in items else f"[{', '.join(filter(None, items))}]"
        if self.item is float and type(value) in (int, float):
            return repr(float(value)) if math.isfinite(value) and not 0 < abs(value) < 1e-300 else None
        if type(value) is not self.item:
            return None
        if self.item is str:
            is_plain = value.isascii() and value.isprintable() and not {'"', "\\"} & set(value)
            return f'"{value}"' if is_plain else None
        return str(value).removeprefix("torch.") if self.item is not int or abs(value) < 2**63 else None


def of(hint: Any) -> Kind | None:
    """None if a stub may not use this annotation."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated and hint != HostTensor:
        return of(inner[0])
    if origin in (typing.Union, types.UnionType) and len(inner) == 2 and type(None) in inner:
        given = of(inner[inner[0] is type(None)])
        # The dispatcher does not look inside an optional list for tensors.
        return (
            given._replace(is_optional=True) if given and not (given.is_list and given.has_tensors) else None
        )
    if (origin in (list, collections.abc.Sequence) and len(inner) == 1) or (
        origin is tuple and inner[1:] == (...,)
    ):
        return Kind(inner[0], is_list=True) if inner[0] in _LIST_LETTERS else None
    return Kind(hint) if hint in _SPELLINGS else None
