"""This module checks a cache's settings, whether they come from code or from a file."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NoReturn, TypeVar

import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from tokensieve import _validate
from tokensieve._ops import Backend
from tokensieve.reference.step_cache_rules import Table

Numbers = Sequence[float] | Tensor | NDArray[Any]
Ratios = Numbers | Sequence[Sequence[float]]
Forecast = Literal["linear"] | None

T = TypeVar("T")


class Setting(Generic[T]):
    """This attribute of a cache is checked whenever it is assigned, and read at every step."""

    def __init__(self, check: Callable[[str, Any], T]) -> None:
        self._check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, cache: object, owner: type) -> T:
        if self._name not in getattr(cache, "__dict__", ()):
            raise AttributeError(self._name)
        value: T = vars(cache)[self._name]
        return value

    def __set__(self, cache: object, value: object) -> None:
        vars(cache)[self._name] = self._check(self._name, value)


class Fixed(Setting[None]):
    """This stands for an argument that cannot be changed once the cache has been made."""

    def __init__(self) -> None:
        super().__init__(self._refuse)

    @staticmethod
    def _refuse(name: str, value: object) -> NoReturn:
        raise AttributeError(f"{name} cannot be changed: make a new cache with {name}={value!r}")


def table(ratios: object) -> Table:
    """Return `[steps, B]` ratios as a table, and `[steps]` ratios as a table of one column."""
    rows = [row if isinstance(row, list) else [row] for row in _listed("ratios", ratios)]
    for step, row in enumerate(rows):
        if not row or len(row) != len(rows[0]):
            raise ValueError(
                f"ratios must have one entry for each branch at every step, "
                f"got {len(rows[0])} at step 0 and {len(row)} at step {step}"
            )
        for ratio in row:
            if not 0 < _validate.real(f"each of ratios at step {step}", ratio) < math.inf:
                raise ValueError(f"ratios must be positive and finite, got {ratio} at step {step}")
    return tuple(tuple(map(float, row)) for row in rows)


def polynomial(coefficients: object) -> tuple[float, ...]:
    listed = _listed("coefficients", coefficients)
    result = tuple(_validate.real("each of coefficients", value) for value in listed)
    if not all(map(math.isfinite, result)):
        raise ValueError(f"coefficients must be finite, got {list(result)}")
    return result


def threshold(name: str, value: object) -> float:
    return _validate.number(name, value, 0, math.inf)


def share(name: str, value: object) -> float:
    return _validate.fraction(name, value, closed=True)


def count(name: str, value: object) -> int:
    return _validate.integer(name, value, 0)


def optional_count(name: str, value: object, low: int = 0) -> int | None:
    return None if value is None else _validate.integer(name, value, low)


def forecast(name: str, value: Forecast) -> Forecast:
    if value not in (None, "linear"):
        raise ValueError(f"{name} must be None or 'linear', got {value!r}")
    return value


def backend(name: str, value: Backend) -> Backend:
    _validate.backend_name(value)
    return value


def group(name: str, value: "dist.ProcessGroup | None") -> "dist.ProcessGroup | None":
    if value is not None and not isinstance(value, dist.ProcessGroup):
        raise TypeError(f"{name} must be a ProcessGroup or None, got {type(value).__name__}")
    return value


def _listed(name: str, value: object) -> list[Any]:
    plain = _plain(value)
    if not isinstance(plain, list):
        raise TypeError(f"{name} must be a list, tuple, array or tensor of numbers, got {value!r}")
    if not plain:
        raise ValueError(f"{name} must not be empty")
    return plain


def _plain(value: Any) -> Any:
    """Return tensors, arrays and tuples as nested lists of Python numbers."""
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return value.tolist() if hasattr(value, "tolist") else value
