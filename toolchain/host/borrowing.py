"""Lets a large contiguous load point at memory instead of copying it, until something could change that memory.

A write that overlaps it, an atomic or a barrier first makes the copy after all. Which of those come after the tile's
last use is only known once its block of C is written, so their guards are then taken out again.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..ir import Type
from .scalars import byte_width, c_type
from .vectors import VectorWriter
from .writer import Tile, stored_tile


@dataclass
class _Loan:
    pointer: str
    spare: str  # The array that takes the copy.
    size: int
    guards: dict[int, int] = field(default_factory=dict)  # By line, the first line that can run after it.


@dataclass
class _Scope:
    start: int
    has_jumps: bool = False
    loans: list[_Loan] = field(default_factory=list)


class BorrowingWriter(VectorWriter):
    def __init__(self) -> None:
        super().__init__()
        self._scopes = [_Scope(0)]

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self._scopes.append(_Scope(len(self.lines)))
        with super().block(header):
            yield
            for loan in self._scopes.pop().loans:
                self._drop_needless_guards(loan)

    def allow_jumps(self) -> None:
        """Lines of this block may be skipped, or run in another order than they are written."""
        self._scopes[-1].has_jumps = True

    @property
    def can_borrow(self) -> bool:
        return not self._scopes[-1].has_jumps

    def borrow(self, type_: Type, spare: Tile) -> Tile:
        """A tile whose storage is a pointer. That starts at `spare`, and the caller may point it at memory."""
        assert spare.storage
        loan = _Loan(self.name("borrowed"), spare.storage, type_.size * byte_width(type_.element))
        self.line(f"const {c_type(type_.element)} *{loan.pointer} = {loan.spare};")
        self._scopes[-1].loans.append(loan)
        return stored_tile(type_, loan.pointer)

    @property
    def has_loans(self) -> bool:
        return any(scope.loans for scope in self._scopes)

    def before_change(self, span: tuple[str, int] | None = None) -> None:
        """Call it before memory may change: that of a span's start and size, or else any."""
        for depth, scope in enumerate(self._scopes, start=1):
            for loan in scope.loans:
                # An inner block may be a loop, whose earlier lines run again.
                inner = self._scopes[depth : depth + 1]
                loan.guards[len(self.lines)] = inner[0].start if inner else len(self.lines)
                test = f"overlap({loan.pointer}, {loan.size}, {span[0]}, {span[1]})" if span else "1"
                self.line(f"if ({test}) {loan.pointer} = own({loan.spare}, {loan.pointer}, {loan.size});")

    def _drop_needless_guards(self, loan: _Loan) -> None:
        name = re.compile(rf"\b{loan.pointer}\b")
        lines = (at for at in reversed(range(len(self.lines))) if at not in loan.guards)
        last_use = next(at for at in lines if name.search(self.lines[at]))
        for at, start in loan.guards.items():
            if start > last_use:
                self.lines[at] = ""
