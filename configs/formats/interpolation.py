"""Resolves OmegaConf's `${...}` in the parts of a config file that are needed.

OmegaConf parses and evaluates the expressions. Its own lookup is not used, because that calls whatever resolvers the
program has registered, such as `eval`, and puts no bound on how far references expand.
"""

import re
import warnings
from typing import Any

from .config_files import MAX_DEPTH, MAX_VALUES, Keys, dotted

_MAX_EXPRESSION = 2000  # Characters. OmegaConf's parser is slow.
_MAX_EXPRESSIONS = 2000
_DECODE = ("singleElement", "VALUE_MODE")  # The rule of the grammar, and the lexer's mode, for a bare value.
_NUMBER_OR_FLAG = re.compile(r"-?\d+|true|false", re.IGNORECASE)


class Interpolator:
    """Raises a ValueError that names the key. `referenced` collects the keys that some expression has read."""

    def __init__(self, document: Any) -> None:
        self.referenced: set[Keys] = set()
        self._document = document
        self._values = self._expressions = 0

    def resolve(self, keys: Keys) -> Any:
        """The value at `keys`, with every expression in it evaluated."""
        value = self._document
        for key in keys:
            value = value[key]
        try:
            return self._expand(value, keys, ())
        except RecursionError:
            raise ValueError(f"{dotted(keys)}: nested deeper than the limit of {MAX_DEPTH} levels") from None

    def _expand(self, value: Any, keys: Keys, trail: tuple[Keys, ...]) -> Any:
        """`trail` holds the keys that are waiting for this one."""
        self._count(*keys[-1:], "" if isinstance(value, dict | list) else value)
        if keys in trail:
            raise ValueError(f"{dotted(keys)} refers to itself")
        if len(trail := (*trail, keys)) > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {key: self._expand(each, (*keys, key), trail) for key, each in value.items()}
        if isinstance(value, list):
            return [self._expand(each, (*keys, index), trail) for index, each in enumerate(value)]
        if not (isinstance(value, str) and "${" in value):
            return value
        try:
            self._count(result := self._evaluate(value, trail))
            if isinstance(result, str) and value.startswith("${oc.env:") and _NUMBER_OR_FLAG.fullmatch(result):
                meant = self._evaluate(result, trail, *_DECODE)
                advice = "NeMo would get text, and any text counts as true: wrap the expression in ${oc.decode:...}"
                warnings.warn(f"{dotted(keys)}: {value} is read as {meant}. {advice}", stacklevel=2)
                return meant
            return result
        except (ValueError, KeyError) as error:
            raise ValueError(f"{dotted(keys)}: {error.args[0]}") from None

    def _count(self, *parts: Any) -> None:
        """Long text counts as many values, since it too can double at each step."""
        self._values += 1 + sum(len(str(part)) for part in parts) // 100
        if self._values > MAX_VALUES:
            raise ValueError(f"over the limit of {MAX_VALUES:,} values, references expanded")

    def _evaluate(self, text: str, trail: tuple[Keys, ...], *rule: str) -> Any:
        # Not at the top, because the GPU report runs without it.
        from omegaconf.errors import GrammarParseError
        from omegaconf.grammar_parser import parse
        from omegaconf.grammar_visitor import GrammarVisitor
        from omegaconf.resolvers.oc import env

        def call(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
            self._count(*args)
            match name, args:
                case "oc.env", (str(), *default) if len(default) < 2:
                    return env(*args)
                case "oc.decode", (str(expression),):
                    return self._evaluate(expression, trail, *_DECODE)
                case "oc.decode", (None,):
                    return None
                case "oc.select", (str(key), *default) if len(default) < 2:
                    try:
                        return self._look_up(key, trail)
                    except KeyError:
                        return default[0] if default else None
            raise ValueError(
                f"cannot evaluate {name}:{','.join(args_str):.60}. Reading a file runs no code, so the only "
                "resolvers are oc.env:NAME[,DEFAULT], oc.decode:TEXT and oc.select:KEY[,DEFAULT]"
            )

        self._expressions += text.count("${") or 1
        if len(text) > _MAX_EXPRESSION or self._expressions > _MAX_EXPRESSIONS:
            raise ValueError(f"over the limit of {_MAX_EXPRESSIONS:,} expressions of {_MAX_EXPRESSION:,} characters")
        try:
            # OmegaConf 2.3 passes a key as text, and 2.4 as an object.
            visitor = GrammarVisitor(lambda key, _: self._look_up(str(getattr(key, "raw", key)), trail), call, None)
            return visitor.visit(parse(text, *rule))
        except GrammarParseError as error:
            raise ValueError(f"{text!r:.60} is not valid in OmegaConf's syntax ({error})") from None

    def _look_up(self, reference: str, trail: tuple[Keys, ...]) -> Any:
        """Each leading dot goes up one level from the key that is being evaluated. No dot means the top."""
        dots = len(reference) - len(reference.lstrip("."))
        missing = KeyError(f"it refers to {reference!r:.80}, which is not in this file")
        if dots > len(trail[-1]):
            raise missing
        value = self._document
        keys: Keys = ()
        for part in [*(trail[-1][:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", reference)]:
            if isinstance(value, str):
                value = self._expand(value, keys, trail)
            children = value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {}
            key = int(part) if part not in children and str(part).isdecimal() else part
            if key not in children:
                raise missing
            value, keys = children[key], (*keys, key)
            self.referenced.add(keys)
        return self._expand(value, keys, trail)
