"""A config for each of a model's row-parallel layers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from .codec import Codec
from .comm import CommConfig

Choice = CommConfig | Codec | str
LayerChoice = Choice | Mapping[Any, Choice] | Callable[..., Choice]


def configs_by_layer(choice: LayerChoice, names: Sequence[str]) -> list[CommConfig]:
    """One config for each name. A codec, or its name, stands for `CommConfig(codec)`.

    Args:
        choice: One config for all layers, a function `f(number)` or `f(number, name)`, or a mapping. Its keys are a
            layer's number, its name, or an fnmatch pattern of names. A number or a name beats a pattern, and an
            earlier pattern beats a later one.
    """
    if isinstance(choice, Mapping):
        chosen = _from_mapping(choice, names)
    elif callable(choice):
        takes_name = _takes_name(choice)
        chosen = [choice(number, name) if takes_name else choice(number) for number, name in enumerate(names)]
    else:
        return [as_config(choice)] * len(names)
    for number, each in enumerate(chosen):
        if each is None:
            hint = ': add the key "*" for the remaining layers' if isinstance(choice, Mapping) else ""
            raise ValueError(f"layer {number} ({names[number]}) has no config{hint}")
    return [as_config(each) for each in chosen]


def as_config(choice: Any) -> CommConfig:
    if not isinstance(choice, Choice):
        raise TypeError(f"a config must be a CommConfig, a Codec or a codec's name, not {choice!r:.60}")
    return choice if isinstance(choice, CommConfig) else CommConfig(choice)


def _from_mapping(choices: Mapping[Any, Choice], names: Sequence[str]) -> list[Any]:
    exact: dict[int, Any] = {}
    by_pattern: dict[int, Any] = {}
    for key, choice in choices.items():
        if isinstance(key, bool) or not isinstance(key, int | str):
            raise TypeError(f"a layer is given by its number, its name or a pattern of names, not by {key!r:.60}")
        if numbers := [number for number, name in enumerate(names) if key in (number, name)]:
            if numbers[0] in exact:
                raise ValueError(f"layer {numbers[0]} ({names[numbers[0]]}) is given by both its number and its name")
            exact |= dict.fromkeys(numbers, choice)
        elif numbers := [number for number, name in enumerate(names) if fnmatchcase(name, str(key))]:
            by_pattern = dict.fromkeys(numbers, choice) | by_pattern
        else:
            known = f"they run from 0 ({names[0]}) to {len(names) - 1} ({names[-1]})" if names else "there are none"
            raise ValueError(f"{key!r:.80} matches no row-parallel layer: {known}")
    return [exact.get(number, by_pattern.get(number)) for number in range(len(names))]


def _takes_name(function: Callable[..., Any]) -> bool:
    """A second parameter with a default, as in `lambda number, bits=bits: ...`, is not for the name."""
    try:
        signature = inspect.signature(function)
        signature.bind(0)
    except ValueError:  # A compiled function need not have a signature.
        return False
    except TypeError:
        return True
    return list(signature.parameters)[1:2] == ["name"]
