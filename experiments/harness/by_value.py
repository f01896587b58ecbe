"""Sends what a user defined in a notebook cell or a script to a process that cannot import it."""

import ast
import io
import linecache
import os
import pickle
import site
import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
from triton.runtime.jit import JITCallable, JITFunction

from ...configs.algorithm import Algorithm
from ...configs.codec import Codec
from ...kernels.launch.catalog import ALGORITHMS, CODECS

_ALWAYS_IMPORTABLE = {"thinreduce", "torch", "triton", *sys.stdlib_module_names}
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class ByValue:
    """Unpickles as a copy of `value`, along with the functions, classes and global variables that it uses."""

    def __init__(self, value: Any) -> None:
        with ExitStack() as cleanup:
            _Pickler(file := io.BytesIO(), cleanup).dump(value)
        self._data = file.getvalue()

    def __reduce__(self) -> Any:
        return _load, (self._data, sys.path)


def _load(data: bytes, path: list[str]) -> Any:
    sys.path += [folder for folder in path if folder not in sys.path]  # For an import inside a function.
    return pickle.loads(data)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, cleanup: ExitStack) -> None:
        super().__init__(file)
        self._cleanup = cleanup

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Codec | Algorithm) and _built_in(type(value), value.name) is value:
            return _built_in, (type(value), value.name)  # The planner knows these by identity.
        if isinstance(value, JITCallable):
            return _reduce_jit(value)
        if isinstance(value, FunctionType | type | ModuleType):
            self._copy_unless_installed(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        return super().reducer_override(value)

    def _copy_unless_installed(self, name: str | None) -> None:
        module = sys.modules.get(name or "")
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value() and not _is_installed(module):
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)


def _built_in(kind: type, name: str) -> Codec | Algorithm | None:
    return CODECS.get(name) if kind is Codec else ALGORITHMS.get(name)


def _is_installed(module: ModuleType) -> bool:
    """Any other module may be missing from a new process's path, or have been edited since it was imported."""
    package = module.__name__.partition(".")[0]
    folders = [*site.getsitepackages(), site.getusersitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return package in _ALWAYS_IMPORTABLE or PathFinder.find_spec(package, list(filter(None, folders))) is not None


def _reduce_jit(jit: Any) -> Any:
    module, name = sys.modules.get(jit.__module__), jit.__qualname__
    if module and _is_installed(module) and jit is getattr(module, name, False):
        return getattr, (module, name)
    # Triton also evaluates annotations and defaults, whose names are not in the function's bytecode.
    code = jit.fn.__code__
    names = {node.id for node in ast.walk(jit.parse()) if isinstance(node, ast.Name)}
    names -= {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    used = {name: value for name, value in jit.fn.__globals__.items() if name in names}
    options = {name: getattr(jit, name) for name in _JIT_OPTIONS if isinstance(jit, JITFunction)}
    # It is initialized in a second step, because it may refer to itself.
    return object.__new__, (type(jit),), (jit.fn, used, jit.raw_src, jit.src, options), None, None, _initialize_jit


def _initialize_jit(jit: Any, state: tuple[Any, ...]) -> None:
    function, used, source_lines, source, options = state
    function.__globals__.update(used)
    # Triton reads the source through linecache, and a cell has no file.
    file, first = function.__code__.co_filename, function.__code__.co_firstlineno - 1
    lines = linecache.getlines(file) + ["\n"] * (first + len(source_lines))
    lines[first : first + len(source_lines)] = source_lines
    linecache.cache[file] = (0, None, lines, file)
    type(jit).__init__(jit, function, **options)
    jit._unsafe_update_src(source)
