"""Walks a kernel's IR and emits one C function that runs one program."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..accesses import BARRIERS, Access, access_of
from ..errors import UnsupportedOpError, format_stack
from ..intrinsics import CLOCK_ASM, PIN_ASM
from ..ir import Block, Module, Op, Value
from .borrowing import BorrowingWriter
from .dot import emit_dot
from .formulas import FORMULAS
from .fusion import is_short_reduction, values_to_store
from .idioms import simplify_idioms
from .memory import emit_access, strides_of
from .reductions import emit_reduce, emit_scan, short_reduce
from .scalars import c_type, from_bits, is_supported, signed, widened
from .vectors import add_vector_form, has_vector_form
from .writer import Tile

# Launches never overlap here, so a kernel has no earlier one to wait for. Before Triton 3.9, those ops are assembly.
_HINTS = ("llvm.intr.assume", "tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents")
_HINT_ASSEMBLY = (PIN_ASM, "griddepcontrol.wait; // dummy $0", "griddepcontrol.launch_dependents; // dummy $0")


class Emitter:
    """The race checker overrides the public methods to watch a kernel run."""

    def __init__(self, module: Module) -> None:
        simplify_idioms(module)
        self.out = BorrowingWriter()
        self.tiles: dict[Value, Tile] = {}
        self.assertions: list[str] = []
        self._module = module
        self._stored = set().union(*map(values_to_store, module.functions.values()))
        self._destinations: dict[Value, Tile] = {}
        self._handlers: dict[str, Callable[[Op, list[Tile]], Sequence[Tile] | None]] = {
            "scf.if": self._if,
            "scf.for": self._for,
            "scf.while": self._while,
            "tt.call": lambda op, tiles: self._inline(module.functions[op.string("callee")], tiles, op.results),
            "tt.reduce": lambda op, tiles: emit_reduce(self.out, op, tiles, lambda args: self._combine(op, args)),
            "tt.scan": lambda op, tiles: emit_scan(self.out, op, tiles, lambda args: self._combine(op, args)),
            "tt.dot": lambda op, tiles: emit_dot(self.out, op, tiles),
            "tt.elementwise_inline_asm": self._assembly,
            "tt.assert": self._assert,
            "tt.print": self._print,
            "tt.map_elementwise": self._map,
            **dict.fromkeys(_HINTS, lambda op, tiles: None),
            **dict.fromkeys(BARRIERS, lambda op, tiles: self.barrier(op)),
        }

    def emit(self) -> str:
        entry = self._module.entry
        arguments = []
        for position, value in enumerate(entry.regions[0][0].arguments):
            self._require_types(entry, [value])
            arguments.append(self.out.scalar(value.type, from_bits(f"arguments[{position}]", value.type.element)))
        self._inline(entry, arguments, [])
        lines = [*self.out.variables, *filter(None, self.out.lines), "  return 0;"]
        return "\n".join(["i32 kernel(program *self, const u64 *arguments) {", *lines, "}\n"])

    def access(self, op: Op, access: Access, array: Tile | None) -> Tile | None:
        return emit_access(self.out, access, self.tiles, array)

    def barrier(self, op: Op) -> None:
        """A program is one thread here, so there is nothing to wait for."""
        self.out.before_change()

    def clock(self) -> str:
        return "clock_ns()"

    def spin(self, op: Op, polls: str) -> None:
        self.out.line(f"self->yield(self, {polls});")

    def loop(self, op: Op, count: str, touches_memory: bool) -> None:
        """A while loop that polls nothing goes round again."""

    def settle(self, value: Value, formula: Tile) -> Tile:
        """Keeps a value as a formula, unless it has one element or is worth an array."""
        if not value.type.shape:
            return self.out.scalar(value.type, formula.at(()))
        if value.type.size == 1:
            only = self.out.scalar(replace(value.type, shape=()), formula.at(("0",) * len(value.type.shape)))
            return Tile(value.type, lambda index: only.at(()), strides=(0,) * len(value.type.shape))
        if value not in self._stored or formula.storage:
            return formula
        storage = self._storage(value)
        self.out.assign(storage, formula)
        return storage

    def _body(self, block: Block, arguments: Sequence[Tile]) -> list[Tile]:
        """Emits a block up to its terminator, and returns the terminator's operands."""
        for value, tile in zip(block.arguments, arguments, strict=True):
            # Formulas outlive an assignment to a loop's variable, so they get a snapshot of a scalar.
            self.tiles[value] = tile if tile.type.shape else self.out.scalar(tile.type, tile.at(()))
        for op in block.ops[:-1]:
            self._op(op)
        return [self.tiles[value] for value in block.ops[-1].operands]

    def _op(self, op: Op) -> None:
        self._require_types(op, op.results)
        operands = [self.tiles[value] for value in op.operands]
        if access := access_of(op):
            read = self.access(op, access, self._storage(op.result) if op.results else None)
            results: Sequence[Tile] = [read] if read else []
        elif op.name in FORMULAS or is_short_reduction(op):
            results = list(map(self.settle, op.results, self._formulas(op, operands)))
        elif op.name in self._handlers:
            # Control flow and reductions see to their own operands.
            operands = operands if op.regions else list(map(self.out.for_scalar_loops, operands))
            results = self._handlers[op.name](op, operands) or []
        else:
            raise UnsupportedOpError(op)
        self.tiles.update(zip(op.results, results, strict=True))

    def _formulas(self, op: Op, operands: list[Tile]) -> list[Tile]:
        if not has_vector_form(op, operands):
            operands = list(map(self.out.for_scalar_loops, operands))
        if op.name in FORMULAS:
            results = FORMULAS[op.name](self.out, op, operands)
        else:
            results = [short_reduce(self.out, op, operands[0], lambda args: self._combine(op, args))]
        add_vector_form(self.out, op, operands, results)
        results[0].strides = strides_of(op, operands)
        return results

    def _require_types(self, op: Op, values: Sequence[Value]) -> None:
        for value in values:
            if not is_supported(element := value.type.pointee or value.type.element):
                raise UnsupportedOpError(op, f"on {element}")

    def _storage(self, value: Value) -> Tile:
        return self._destinations.pop(value, None) or self.out.declare(value.type)

    def _combine(self, op: Op, arguments: Sequence[str]) -> list[str]:
        block = op.regions[0][0]
        tiles = [self.out.scalar(value.type, code) for value, code in zip(block.arguments, arguments, strict=True)]
        return [tile.at(()) for tile in self._body(block, tiles)]

    def _if(self, op: Op, operands: list[Tile]) -> list[Tile]:
        results = [self._storage(value) for value in op.results]
        for header, region in zip((f"if ({operands[0].at(())})", "else"), op.regions, strict=True):
            for block in region:
                # A value that is made in the branch can be made in the result's own array.
                for value, result in zip(block.ops[-1].operands, results, strict=True):
                    if value.producer in block.ops:
                        self._destinations[value] = result
                with self.out.block(header):
                    self.out.assign_together(results, self._body(block, []))
        return results

    def _for(self, op: Op, operands: list[Tile]) -> list[Tile]:
        element = operands[0].type.element
        start, stop, step = (signed(tile.at(()), element) for tile in operands[:3])
        carried = [self.out.copy(tile) for tile in operands[3:]]
        counter = self.out.name("n")
        with self.out.block(f"for (i64 {counter} = {start}; {counter} < {stop}; {counter} += {step})"):
            arguments = [self.out.scalar(operands[0].type, counter), *carried]
            self.out.assign_together(carried, self._body(op.regions[0][0], arguments))
        return carried

    def _while(self, op: Op, operands: list[Tile]) -> list[Tile]:
        accesses = [access for inner in self._module.walk(op) if (access := access_of(inner))]
        carried = [self.out.copy(tile) for tile in operands]
        results = [self.out.declare(value.type) for value in op.results]
        polls = self.out.name("polls")
        with self.out.block(f"for (u64 {polls} = 0;; {polls}++)"):
            condition, *passed = self._body(op.regions[0][0], carried)
            self.out.assign_together(results, passed)
            self.out.line(f"if (!{condition.at(())}) break;")
            # Here the loop has judged what it read and goes on, so a wait that succeeds at once never yields.
            if any(access.is_atomic and access.reads for access in accesses):
                does_work = any(access.writes and not access.is_atomic for access in accesses)
                with self.out.block(f"if ({polls})"):
                    self.spin(op, "0" if does_work else f"{polls} - 1")
            else:
                self.loop(op, polls, bool(accesses))
            self.out.assign_together(carried, self._body(op.regions[1][0], results))
        return results

    def _inline(self, function: Op, arguments: Sequence[Tile], returned: Sequence[Value]) -> list[Tile]:
        """Emits a function in place."""
        results = [self.out.declare(value.type) for value in returned]
        with self.out.block():
            self._blocks(function.regions[0], arguments, results)
        return results

    def _blocks(self, blocks: Sequence[Block], arguments: Sequence[Tile], results: Sequence[Tile]) -> None:
        """An early return gives a function several blocks, which become labels."""
        out = self.out
        if len(blocks) > 1:
            out.allow_jumps()
        labels = {block.label: out.name("block") for block in blocks}
        inputs = {block.label: [out.declare(value.type) for value in block.arguments] for block in blocks[1:]}
        end = out.name("end")

        def jump(label: str, values: Sequence[Tile]) -> None:
            out.assign_together(inputs[label], values)
            out.line(f"goto {labels[label]};")

        for block in blocks:
            out.label(labels[block.label])
            values, last = self._body(block, inputs.get(block.label, arguments)), block.ops[-1]
            if last.name in ("tt.return", "tt.map_elementwise.return"):
                out.assign_together(results, values)
                out.line(f"goto {end};")
            elif last.name == "cf.br":
                jump(last.targets[0], values)
            elif last.name == "cf.cond_br":
                taken = 1 + len(inputs[last.targets[0]])
                with out.block(f"if ({values[0].at(())})"):
                    jump(last.targets[0], values[1:taken])
                jump(last.targets[1], values[taken:])
            else:
                raise UnsupportedOpError(last)
        out.label(end)

    def _map(self, op: Op, operands: list[Tile]) -> list[Tile]:
        if op.integer("pack") != 1:
            raise UnsupportedOpError(op, "with a pack above 1")
        operands, results = list(map(self.out.copy, operands)), [self.out.declare(value.type) for value in op.results]
        with self.out.loops(op.result.type.shape) as index:
            scalars = [self.out.scalar(replace(tile.type, shape=()), tile.at(index)) for tile in operands]
            returned = [Value(replace(tile.type, shape=())) for tile in results]
            for result, scalar in zip(results, self._inline(op, scalars, returned), strict=True):
                self.out.line(f"{result.at(index)} = {scalar.at(())};")
        return results

    def _assembly(self, op: Op, operands: list[Tile]) -> list[Tile]:
        if op.string("asm_string") in _HINT_ASSEMBLY:
            return [self.out.scalar(op.result.type, "0")]
        if op.string("asm_string") != CLOCK_ASM or op.result.type.shape:
            advice = "it knows only the assembly of the intrinsics, but thinreduce.emulate runs inline PTX"
            raise UnsupportedOpError(op, f"{op.string('asm_string')!r}; {advice}")
        return [self.out.scalar(op.result.type, self.clock())]

    def _assert(self, op: Op, operands: list[Tile]) -> None:
        self.assertions.append(f"{op.string('message')}\n{format_stack(op.stack)}")
        with self.out.loops(operands[0].type.shape) as index:
            self.out.line(f"if (!{self.out.element(operands[0], index)}) return {len(self.assertions)};")

    def _print(self, op: Op, operands: list[Tile]) -> None:
        prefix = "".join(f"\\{byte:03o}" for byte in op.string("prefix").encode("latin-1"))
        start = f'printf("pid (%d, %d, %d)%s", self->id[0], self->id[1], self->id[2], "{prefix}");'
        self.out.line(start)
        for tile, is_signed in zip(operands, op.integers("isSigned") if operands else [], strict=True):
            element = tile.type.element
            with self.out.loops(tile.type.shape) as index:
                code = self.out.element(tile, index)
                if tile.type.is_float:
                    self.out.line(f'printf("%g ", (double){widened(code, element)});')
                elif is_signed and c_type(element) != "ptr":
                    self.out.line(f'printf("%lld ", (long long){signed(code, element)});')
                else:
                    self.out.line(f'printf("%llu ", (unsigned long long){code});')
        self.out.line('puts(""); fflush(stdout);')
