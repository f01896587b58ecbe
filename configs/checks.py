"""Field checks shared by the config classes."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


def require_choice(field: str, value: Any, choices: Iterable[str]) -> None:
    choices = list(choices)
    if not isinstance(value, str):
        raise TypeError(f"{field} must be one of {', '.join(choices)}, not {value!r}")
    if value not in choices:
        hint = f" Did you mean {nearest!r}?" if (nearest := nearest_name(value, choices)) else ""
        raise ValueError(f"{field} must be one of {', '.join(choices)}, not {value!r}.{hint}")


def as_bool(field: str, value: Any) -> bool:
    """Takes true, false, 0 and 1."""
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    kind = ValueError if isinstance(value, int) else TypeError
    raise kind(f"{field} must be true, false, 0 or 1, not {value!r:.60}")


def require_mapping(field: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(f"{field} must hold keys and values, not {value!r:.60}")


def nearest_name(name: Any, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(str(name)[:200].lower(), list(valid), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def require_known_keys(keys: Iterable[Any], valid: Iterable[str], kind: str = "key") -> None:
    valid = list(valid)
    for key in keys:
        if key not in valid:
            nearest = nearest_name(key, valid)
            hint = f"Did you mean {nearest!r}?" if nearest else f"The valid ones are {', '.join(valid)}."
            raise ValueError(f"unknown {kind} {key!r:.80}. {hint}")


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
