"""Field checks shared by the config classes."""

import difflib
from collections.abc import Iterable
from typing import Any


def require_choice(field: str, value: Any, choices: Iterable[str]) -> None:
    choices = list(choices)
    if not isinstance(value, str):
        raise TypeError(f"{field} must be one of {', '.join(choices)}, not {value!r}")
    if value not in choices:
        nearest = difflib.get_close_matches(value.lower(), choices, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"{field} must be one of {', '.join(choices)}, not {value!r}.{hint}")


def require_positive_int(field: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{field} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{field} must be positive, not {value}")


def require_group_size(value: Any) -> None:
    require_positive_int("group_size", value)
    if value & (value - 1) or not 16 <= value <= 4096:
        raise ValueError(f"group_size must be a power of two from 16 to 4096, not {value}")


def require_jit(field: str, value: Any) -> None:
    if not hasattr(type(value), "cache_key"):
        raise TypeError(f"{field} must be a @triton.jit function, not {value!r} (TRITON_INTERPRET must be unset)")


def require_callable(field: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{field} must be a function, not {value!r}")
