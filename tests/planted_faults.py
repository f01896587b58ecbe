"""Copies of the shipped kernels in which a name means something else, so that no test depends on a kernel's text."""

import dataclasses
import types

import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

import thinreduce as tr
from thinreduce.kernels.launch import specializations
from thinreduce.parallel import checking
from thinreduce.toolchain.specialization import call_graph


def plant(monkeypatch, within, **faults):
    """Routes launches through copies of the kernels, and returns the copy of the two-shot.

    In the function or the module `within`, each of `faults` replaces a global, or else a function of `tl`.
    """
    two_shot, copies, used = tr.ALGORITHMS["two_shot"], {}, set()

    def copy_of(kernel):
        for function in call_graph(kernel):
            is_ours = isinstance(function, JITFunction) and function.__module__.startswith("thinreduce")
            if is_ours and id(function) not in copies:
                copies[id(function)] = rebuilt(function)
        return copies[id(kernel)]

    def rebuilt(function):
        source, scope = function.fn, function.fn.__globals__
        scope = {name: copies.get(id(each), each) for name, each in scope.items()}
        if function is within or source.__module__ == getattr(within, "__name__", None):
            own = {name: each for name, each in faults.items() if name in source.__code__.co_names}
            used.update(own)
            scope |= {name: each for name, each in own.items() if name in scope}
            if of_tl := {name: each for name, each in own.items() if name not in scope}:
                scope["tl"] = types.ModuleType("faulty_language")
                vars(scope["tl"]).update({name: getattr(tl, name) for name in dir(tl) if name[0] != "_"} | of_tl)
        copy = types.FunctionType(source.__code__, scope, argdefs=source.__defaults__)
        copy.__annotations__, copy.__module__ = source.__annotations__, source.__module__
        scope[source.__name__] = JITFunction(copy, repr=function._repr)
        return scope[source.__name__]

    for module in (specializations, checking):
        monkeypatch.setattr(module, "entry_kernel", copy_of(module.entry_kernel))
    for name in ("gemm_reduce_kernel", "gather_gemm_kernel"):
        monkeypatch.setattr(specializations, name, copy_of(getattr(specializations, name)))
    algorithm = dataclasses.replace(two_shot, kernel=copy_of(two_shot.kernel), reference=two_shot.reference)
    assert used == faults.keys(), f"{within} does not use {faults.keys() - used}"
    return algorithm


@triton.jit
def no_barrier():
    pass
