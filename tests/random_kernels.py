"""Seeded random kernels with control flow, and an oracle that runs their source as plain Python on PyTorch tensors.

Each kernel has one right answer on a GPU too. Programs keep to their own memory, a store has distinct addresses and a
barrier on either side, floats stay finite and normal, and they are summed only where any order is exact.
"""

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from helpers import assert_same_bits, import_source

import thinreduce as tr

PROGRAMS = 16  # Each has its own data, and so takes its own path through the kernel.
# Tiles have {M} x {N} = {SIZE} elements: {f} and {g} of fp32, {i} and {j} of int32, and `pointers`, `mask` and `byte`.
# {v} and {w} are int32 vectors of {L} elements, and {s} and {t} int32 scalars. A variable's initial picks its forms.
VARIABLES = ["f0", "f1", "i0", "i1", "v0", "v1", "s0", "s1", "pointers", "mask", "byte"]
SHAPES = [(16, 16), (4, 4), (2, 32), (8, 2), (1, 4), (4, 64), (8, 8), (32, 4)]
LENGTHS = [1, 2, 2, 4, 4, 4, 8, 32]  # The backend reduces up to four elements in another way than more.
FORMS = {
    "f": [
        "{f} + {g}",
        "{f} - {g} * 0.75",
        "{f} * {g}",
        "tl.div_rn({f}, tl.abs({g}) + 1.0)",
        "tl.where({i} > {j}, {f}, {g})",
        "{f} - tl.max({g}, 1)[:, None]",
        "{f} * tl.min({g}, 0)[None, :]",
        "{f} - tl.max(tl.max({g}, 1), 0)",
        "{f} + tl.sum(({i} & 255).to(tl.float32), 1)[:, None]",
        "tl.reshape(tl.trans({f}), ({M}, {N}))",
        "tl.reshape(tl.trans(tl.reshape({f}, (2, {SIZE} // 2))), ({M}, {N}))",
        "tl.floor({f})",
        "tl.sqrt_rn(tl.abs({f}))",
        "{f}.to(tl.bfloat16).to(tl.float32) - {g}.to(tl.float16).to(tl.float32)",
        "{f} + ({i} % 1000).to(tl.float32)",
        "{f} + ({s} % 100).to(tl.float32)",
        "{f} + tl.load(f_ptr + offsets)",
        "tl.load(f_ptr + ({i} & {SIZE} - 1), mask={j} > 0, other=2.5)",
    ],
    "i": [
        "{i} + {j}",
        "{i} * {j} + {s}",
        "{i} ^ ({j} >> 3)",
        "({i} << ({j} & 15)) | 1",
        "{i} // (({j} & 63) + 1)",
        "tl.maximum({i}, {j})",
        "{i} - tl.sum({j}, 0)[None, :]",
        "{i} ^ tl.xor_sum({j}, 1)[:, None]",
        "{i} + tl.cumsum({j}, 1)",
        "{i} + tl.flip({j}, 1)",
        "{i} + tl.max({v}, 0)",
        "({f} < {g}).to(tl.int32) + {i}",
        "({f} * 100.0).to(tl.int32) + {i}",
        "{i}.to(tl.int8).to(tl.int32) + {j}",
        "({i}.to(tl.int64) * {j} >> 20).to(tl.int32)",
        "tl.reshape(tl.trans({i}), ({M}, {N})) + offsets",
        "tl.reshape(tl.join(*tl.split(tl.reshape({i} - {j}, ({SIZE} // 2, 2)))), ({N}, {M})).T",
        "{i} + tl.load(pointers)",
        "tl.where(mask, {i}, {j} + byte)",
        "{i} + tl.max(byte, 1)[:, None] * tl.sum(mask.to(tl.int32), 0)[None, :]",
        "tl.load(i_ptr + offsets, mask=offsets < ({s} & 2 * {SIZE} - 1), other=7)",
    ],
    "v": [
        "{v} + {w}",
        "{v} * 3 + {s}",
        "{v} - tl.min({w}, 0)",
        "{v} ^ tl.cumsum({w}, 0)",
        "tl.sum({v}[:, None] * {w}[None, :] >> 5, 1)",
        "{v} + tl.load(i_ptr + positions)",
    ],
    "s": [
        "{s} * 5 + {t}",
        "{s} + tl.sum({v}, 0)",
        "{s} ^ tl.max({v}, 0)",
        "{s} - tl.min({v} + {w}, 0)",
        "{s} + tl.argmax({v}, 0)",
        "{s} + tl.sum(tl.max({i}, 1), 0)",
        "{s} + tl.max(tl.min({f}, 0), 0).to(tl.int32)",
        "{s} + tl.load(i_ptr + ({t} & {SIZE} - 1))",
    ],
    "p": ["i_ptr + ({i} & {SIZE} - 1)", "i_ptr + offsets + ({s} & 3)", "tl.reshape(pointers.T, ({M}, {N}))"],
    "m": ["mask ^ ({f} < {g})", "(mask & (byte > 0)) | ({i} < {s})", "tl.reshape(~mask.T, ({M}, {N}))"],
    "b": ["byte + {i}.to(tl.int8)", "tl.where(mask, byte * byte, byte >> 1)", "byte - tl.flip(byte, 1)"],
}
CONDITIONS = [
    "{s} & 4 == 0",
    "{s} > {t}",
    "tl.sum({v}, 0) & 2 == 0",
    "tl.max({v}, 0) & 1 == 0",
    "tl.sum(tl.sum({i} & 3, 1), 0) % 2 == 0",
    "tl.load(i_ptr + ({s} & {SIZE} - 1)) > 0",
]
RANGES = ["range(3)", "range({s} & 3)", "range({s} & 3, {t} & 7, 2)", "range(tl.sum({v}, 0) & 3, 0, -1)"]
STORES = [
    "tl.store(f_ptr + offsets, {f} - {g})",
    "tl.store(f_ptr + offsets, {f}, mask={i} > {j})",
    "tl.store(i_ptr + offsets, {i} + {j})",
    "tl.store(i_ptr + (offsets ^ ({s} & {SIZE} - 1)), {i})",
    "tl.store(i_ptr + offsets, {i} ^ byte, mask=mask)",
    "tl.store(i_ptr + positions, {v})",
    "tl.store(i_ptr + ({s} & {SIZE} - 1), tl.sum({v}, 0))",
]
# How the variables that memory cannot hold as they are begin, and how they are written out.
_FIRST = {"pointers": "i_ptr + offsets", "mask": "i0 > i1", "byte": "(i0 >> 8).to(tl.int8)"}
_LAST = {"pointers": "tl.load(pointers)", "mask": "mask.to(tl.int32)", "byte": "byte.to(tl.int32)"}
_PARAMETERS = ", ".join(["f_ptr", "i_ptr", "offsets", "positions", *VARIABLES])


@dataclass(frozen=True)
class RandomKernel:
    """`source` defines `kernel(f_ptr, i_ptr)`, which works in place on `elements` floats and integers per program."""

    seed: int
    source: str
    elements: int

    def inputs(self) -> list[torch.Tensor]:
        generator, shape = torch.Generator().manual_seed(self.seed), (PROGRAMS, self.elements)
        integers = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=generator)
        return [torch.randn(shape, generator=generator) * 4, integers]

    def expected(self) -> list[torch.Tensor]:
        tensors = self.inputs()
        for program in range(PROGRAMS):
            scope = {"triton": SimpleNamespace(jit=lambda function: function), "tl": _language(program)}
            exec(self.source, scope)
            scope["kernel"](*(_Pointer(tensor.view(-1), _tensor(0)) for tensor in tensors))
        return tensors

    def check(self, folder: Path, launch: Callable[..., None] = tr.launch) -> None:
        """`launch` is called like `tr.launch`, and must leave its results in the tensors."""
        source = f"import triton\nimport triton.language as tl\n\n{self.source}"
        tensors = self.inputs()
        try:
            launch(import_source(folder, f"random_kernel_{self.seed}", source).kernel, PROGRAMS, *tensors)
            for found, expected in zip(tensors, self.expected(), strict=True):
                assert_same_bits(found, expected)
        except Exception as error:
            error.add_note(f"Seed {self.seed}:\n{source}")
            raise


def random_kernel(seed: int, for_gpu: bool = False) -> RandomKernel:
    """Triton cannot compile for a GPU a function that returns early and is called in a loop, so `for_gpu` has none."""
    generator = _Generator(seed, for_gpu)
    return RandomKernel(seed, generator.source(), generator.elements)


def _indented(header: str, lines: Iterable[str]) -> list[str]:
    return [header, *(f"    {line}" for line in lines)]


class _Generator:
    def __init__(self, seed: int, for_gpu: bool) -> None:
        self._random, self._for_gpu = random.Random(seed), for_gpu
        (m, n), length = self._random.choice(SHAPES), self._random.choice(LENGTHS)
        self._sizes = {"M": m, "N": n, "SIZE": m * n, "L": length}
        self._slot = max(m * n, length) + 4  # The first slot is scratch memory, and then each variable has one.
        self.elements = self._slot * (1 + len(VARIABLES))
        self._functions: list[str] = []
        self._numbers = itertools.count()

    def source(self) -> str:
        body = [f"{kind}_ptr = {kind}_ptr + tl.program_id(0) * {self.elements}" for kind in "fi"]
        body += [self._fill("offsets = tl.arange(0, {M})[:, None] * {N} + tl.arange(0, {N})[None, :]")]
        body += [self._fill("positions = tl.arange(0, {L})")]
        body += [f"{name} = {_FIRST.get(name, f'tl.load({self._home(name)})')}" for name in VARIABLES]

        def leave() -> list[str]:
            stores = [f"tl.store({self._home(name)}, {_LAST.get(name, name)})" for name in VARIABLES]
            return ["tl.debug_barrier()", *stores, "return"]

        self._define("kernel(f_ptr, i_ptr)", [*body, *self._statements(8, 0, leave), *leave()])
        return "\n".join(self._functions)

    def _home(self, name: str) -> str:
        start = f"{'f' if name[0] == 'f' else 'i'}_ptr + {self._slot * (1 + VARIABLES.index(name))}"
        return start + {"v": " + positions", "s": ""}.get(name[0], " + offsets")

    def _define(self, signature: str, body: Iterable[str]) -> None:
        self._functions.append("\n".join(["@triton.jit", *_indented(f"def {signature}:", body), ""]))

    def _fill(self, *templates: str) -> str:
        names = {key: f"{kind}{self._random.randrange(2)}" for key, kind in zip("fgijvwst", "ffiivvss", strict=True)}
        return self._random.choice(templates).format(**names, **self._sizes)

    def _expression(self, name: str) -> str:
        code = self._fill(*FORMS[name[0]])
        # The sum is never subnormal or a negative zero, on which machines differ.
        return f"tl.clamp({code}, -1e4, 1e4) + 0.125" if name[0] == "f" else code

    def _statements(self, count: int, depth: int, leave: Callable[[], list[str]] | None) -> Iterator[str]:
        """`leave` writes a return. Triton allows none in a loop, except in a function that the loop calls."""
        for _ in range(count):
            if self._random.random() < 0.5 - 0.13 * depth:
                compound = self._random.choice([self._if, self._if, self._if, self._for, self._while, self._call])
                yield from compound(depth + 1, leave)
            elif (roll := self._random.random()) < 0.15:
                yield from self._store()
            elif roll < 0.25:
                yield "{0}0, {0}1 = {0}1, {0}0".format(self._random.choice("fivs"))
            else:
                names = self._random.sample(VARIABLES, self._random.randint(1, 2))
                yield f"{', '.join(names)} = {', '.join(map(self._expression, names))}"

    def _store(self) -> list[str]:
        return ["tl.debug_barrier()", self._fill(*STORES), "tl.debug_barrier()"]

    def _block(self, depth: int, leave: Callable[[], list[str]] | None) -> list[str]:
        return list(self._statements(self._random.randint(1, 3), depth, leave))

    def _if(self, depth: int, leave: Callable[[], list[str]] | None) -> Iterator[str]:
        headers = [f"if {self._fill(*CONDITIONS)}:", "else:"][: self._random.randint(1, 2)]
        returning = self._random.choice([*headers, None])
        for header in headers:
            yield from _indented(header, self._block(depth, leave) + (leave() if leave and header == returning else []))

    def _for(self, depth: int, leave: object) -> list[str]:
        counter = f"n{next(self._numbers)}"
        body = [self._fill(f"{{s}} = {{s}} + {counter}"), *self._block(depth, None)]
        return _indented(f"for {counter} in {self._fill(*RANGES)}:", body)

    def _while(self, depth: int, leave: object) -> list[str]:
        counter = f"n{next(self._numbers)}"
        condition, body = f"{counter} > 0", [*self._block(depth, None), f"{counter} = {counter} - 1"]
        if self._random.random() < 0.5:
            # Without the store, the race checker would take a condition on memory for a wait on a plain load.
            condition, body = f"({condition}) & ({self._fill(*CONDITIONS)})", [*body, *self._store()]
        return [self._fill(f"{counter} = {{s}} & 3"), *_indented(f"while {condition}:", body)]

    def _call(self, depth: int, leave: object) -> list[str]:
        call, names = f"function{next(self._numbers)}({_PARAMETERS})", self._random.sample(VARIABLES, 3)

        def give() -> list[str]:
            return ["return " + ", ".join(self._random.choice([name, self._expression(name)]) for name in names)]

        early = None if self._for_gpu else give
        self._define(call, [*self._if(depth, early), *self._block(depth, early), *give()])
        return [f"{', '.join(names)} = {call}"] * self._random.choice([1, 1, 2])


class _Tensor(torch.Tensor):
    """Triton's integer division rounds toward zero."""

    def __floordiv__(self, other: torch.Tensor | int) -> torch.Tensor:
        return torch.div(self, other, rounding_mode="trunc")

    def __mod__(self, other: torch.Tensor | int) -> torch.Tensor:
        return torch.fmod(self, other)


def _tensor(values: object) -> torch.Tensor:
    return torch.as_tensor(values).as_subclass(_Tensor)


@dataclass(frozen=True)
class _Pointer:
    memory: torch.Tensor
    offsets: torch.Tensor

    def __add__(self, offsets: torch.Tensor | int) -> "_Pointer":
        return _Pointer(self.memory, self.offsets + offsets)

    def reshape(self, shape: tuple[int, ...]) -> "_Pointer":
        return _Pointer(self.memory, self.offsets.reshape(shape))

    @property
    def T(self) -> "_Pointer":
        return _Pointer(self.memory, self.offsets.T)

    def load(self, mask: torch.Tensor | None = None, other: float = 0) -> torch.Tensor:
        values = _tensor(self.memory.take(self.offsets.long()))
        return values if mask is None else values.where(mask, other)

    def store(self, values: torch.Tensor, mask: torch.Tensor | None = None) -> None:
        self.memory.put_(self.offsets.long(), values if mask is None else values.where(mask, self.load()))


def _language(program: int) -> SimpleNamespace:
    """As much of `triton.language` as the forms use."""
    names = ["abs", "clamp", "floor", "maximum", "where", "int8", "int32", "int64", "float16", "bfloat16", "float32"]
    return SimpleNamespace(
        **{name: getattr(torch, name) for name in names},
        program_id=lambda axis: program,
        arange=lambda start, end: _tensor(torch.arange(start, end, dtype=torch.int32)),
        load=_Pointer.load,
        store=_Pointer.store,
        debug_barrier=lambda: None,
        div_rn=torch.div,
        sqrt_rn=lambda x: x.double().sqrt().float(),
        max=torch.amax,
        min=torch.amin,
        argmax=lambda x, axis: x.argmax(axis).int(),
        sum=lambda x, axis: x.sum(axis).to(x.dtype),
        cumsum=lambda x, axis: x.cumsum(axis).to(x.dtype),
        xor_sum=lambda x, axis: functools.reduce(torch.bitwise_xor, x.unbind(axis)),
        flip=lambda x, axis: x.flip(axis),
        reshape=lambda x, shape: x.reshape(shape),
        trans=lambda x: x.T,
        split=lambda x: x.unbind(-1),
        join=lambda x, y: torch.stack([x, y], -1),
    )
