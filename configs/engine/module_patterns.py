"""MindSpeed's module patterns. One must match a whole name from `named_modules()`.

`*` is any text, dots included; `?` one character; `{*}` a number; `{2-5}` a number in that range.
"""

import functools
import re
from typing import Any

_TOKEN = re.compile(r"\{[^{}]*\}|\*+|.", re.DOTALL)


def checked_patterns(field: str, patterns: Any) -> list[str]:
    """A new list, from None, one pattern or several."""
    patterns = [] if patterns is None else [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{field} must be a list of module patterns, not {patterns!r:.60}")
    for pattern in patterns:
        try:
            _tokens(pattern)
        except ValueError as error:
            raise ValueError(f"{field}: {error}") from None
    return list(patterns)


def matches(pattern: str, name: str) -> bool:
    # Tracks every place in the name that the pattern so far can reach, so no pattern takes exponential time.
    places = {0}
    for token in _tokens(pattern):
        if not (places := {end for start in places for end in _ends(token, name, start)}):
            return False
    return len(name) in places


def _ends(token: str | range, name: str, start: int) -> list[int] | range:
    if token == "*":
        return range(start, len(name) + 1)
    if isinstance(token, range):
        digits = len(name) - start - len(name[start:].lstrip("0123456789"))
        return [end for end in range(start + 1, start + digits + 1) if int(name[start:end]) in token]
    return [start + 1] if start < len(name) and token in ("?", name[start]) else []


@functools.lru_cache(1024)
def _tokens(pattern: str) -> tuple[str | range, ...]:
    tokens: list[str | range] = []
    for text in _TOKEN.findall(pattern):
        bounds = re.fullmatch(r"\{([0-9]+)-([0-9]+)\}", text)
        if text == "{*}":
            tokens.append(range(2**63))
        elif bounds and int(bounds[1]) <= int(bounds[2]):
            tokens.append(range(int(bounds[1]), int(bounds[2]) + 1))
        elif text[0] in "{}":
            raise ValueError(f"in {pattern!r:.80}, braces must hold * or a rising range such as 0-3")
        else:
            tokens.append(text[0])
    return tuple(tokens)
