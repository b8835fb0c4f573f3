"""Writes one C function. Each value is computed once, in the outermost loop that has all that it depends on.

Every value is a vector. Only the counter of a vector loop differs between lanes, so a value outside one, such as a
row's mean, holds the same number in all of them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count

from ilc.passes.ir import sizes
from ilc.passes.ir.sizes import Atom, Dim
from ilc.targets.codegen.ir import scalars
from ilc.targets.codegen.ir.program import INTEGER_TILE, TILE, Store
from ilc.targets.codegen.ir.scalars import BOOL, C_TYPES, I32, NARROW_FLOATS, Buffer, Expr, Fault, extent
from ilc.targets.codegen.optimize.loops import reshape_loops

# {t} is the name of the element type. Any other op is the function `<op>_<t>` of c/vector.h or c/math.h.
_OPERATORS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negate": "-{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "equal": "TEST({0} == {1})",
    "less": "TEST({0} < {1})",
    "less_equal": "TEST({0} <= {1})",
    "absolute": "__builtin_elementwise_abs({0})",
    "sqrt": "__builtin_elementwise_sqrt({0})",
}
BLOCK_ROWS = 16  # as in c/shuffles.h
_SIZE_FUNCTIONS = {"div": "floor_div", "mod": "floor_mod", "min": "min", "max": "max", "broadcast": "broadcast_size"}


def string_literal(text: str) -> str:
    """Any text as a C literal. All but plain ASCII is escaped, so that no name can end it, or a comment around it."""
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?*' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(plain)}"'


def _literal(expr: Expr) -> str:
    value, name = scalars.number(expr), C_TYPES[expr.dtype]
    if expr.dtype in NARROW_FLOATS:
        text = hex(int.from_bytes(expr.detail, "little"))
    elif expr.dtype.kind != "f":
        text = str(-int(value)) if expr.dtype == BOOL else str(value) if abs(value) < 2**31 else f"{value % 2**64:#x}u"
    elif math.isfinite(value):
        text = f"{value:.9g}" if name == "f32" and value else repr(value)
    else:
        text = '__builtin_nan("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf()"
    return f"splat_{name}({text})"


@dataclass
class _Scope:
    counters: list[Atom] = field(default_factory=list)  # bound here
    vector: Atom | None = None  # the counter that differs between lanes, here or further out
    lines: list[str] = field(default_factory=list)
    names: dict[object, str] = field(default_factory=dict)

    @property
    def lanes(self) -> str:
        return "lanes" if self.vector else "1"


@dataclass
class Context:
    """What the functions of one kernel share. `operands` grows as they meet buffers; `faults` is the program's."""

    dimensions: dict[Atom, int]  # the program's; unknowns join them
    lanes: int
    faults: dict[Fault, int]
    operands: dict[Buffer, int] = field(default_factory=dict)
    # The sizes that they divide by, or end a vector loop at: as constants, those cost next to nothing.
    costly: set[Atom] = field(default_factory=set)
    assumed: dict[Atom, int] = field(default_factory=dict)

    def dimension(self, atom: Atom) -> str:
        if atom in self.assumed:
            return str(self.assumed[atom])
        return f"job->dims[{self.dimensions.setdefault(atom, len(self.dimensions))}]"

    def fault(self, fault: Fault) -> str:
        return f"&FAULTS[{self.faults.setdefault(fault, len(self.faults))}]"


class Function:
    def __init__(self, context: Context, written: Buffer | None = None) -> None:
        self.context, self._written = context, written
        self._scopes, self._numbers = [_Scope()], count()

    def text(self, signature: str) -> str:
        return "\n".join([f"static {signature} {{", *_indented(self._scopes[0].lines), "}", ""])

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def bind(self, counter: Atom, text: str) -> str:
        """Give a counter its value in the present scope."""
        self._scopes[-1].counters.append(counter)
        return self._define(counter, "const i64", "k", text)

    @contextmanager
    def loop(
        self, counter: Atom, begin: str = "0", end: str | None = None, vector: bool = False, few: bool = False
    ) -> Iterator[str]:
        if vector and not end:
            self.context.costly |= sizes.leaves(extent(counter))
        name, end = f"k{next(self._numbers)}", end or self.size(extent(counter))
        scope = _Scope([counter], counter if vector else self._scopes[-1].vector, names={counter: name})
        self._scopes.append(scope)
        yield name
        self._scopes.pop()
        opening = (
            f"FOR_{'FEW_' * few}VECTORS({name}, {begin}, {end}, {{"
            if vector
            else f"{'UNROLLED ' * few}for (i64 {name} = {begin}; {name} < {end}; {name}++) {{"
        )
        self._scopes[-1].lines += [opening, *_indented(scope.lines), "})" if vector else "}"]

    @contextmanager
    def transposing_loop(self, counter: Atom, first: Dim, loads: Sequence[Expr]) -> Iterator[None]:
        """Up to BLOCK_ROWS turns, in a vector loop. The loads run along the counter, and are transposed first."""
        begin, end = self.size(first), self.size(sizes.minimum(first + BLOCK_ROWS, extent(counter)))
        blocks = {load: f"b{next(self._numbers)}" for load in loads}
        for load, block in blocks.items():
            self.line(f"const f32 *{block}_lines[LANES];")
            with self._each_lane(sizes.substitute(load.indices[0], {counter: first})) as (lane, position):
                self.line(f"{block}_lines[{lane}] = &{self.pointer(load.detail)}[{position}];")
            self.line(f"f32v {block}[BLOCK_ROWS];")
            self.line(f"load_transposed({block}, {end} - ({begin}), {block}_lines, lanes);")
        with self.loop(counter, begin, end) as name:
            for load, block in blocks.items():
                self._define(load, "const f32v", "v", f"{block}[{name} - ({begin})]")
            yield

    def _define(self, key: object, c_type: str, prefix: str, text: str) -> str:
        name = self._scopes[-1].names[key] = f"{prefix}{next(self._numbers)}"
        self.line(f"{c_type} {name} = {text};")
        return name

    def _hoisted(self, key: object, leaves: frozenset[Atom], write: Callable[[], str]) -> str:
        """The name of `key`, which `write` defines, if need be, in the outermost scope that can hold it."""
        depth = max((d for d, scope in enumerate(self._scopes) if not leaves.isdisjoint(scope.counters)), default=0)
        names, inner = self._scopes[depth].names, self._scopes[depth + 1 :]
        if key not in names:
            del self._scopes[depth + 1 :]
            names[key] = write()
            self._scopes += inner
        return names[key]

    def pointer(self, buffer: Buffer) -> str:
        if buffer in (TILE, INTEGER_TILE):
            return f"(({C_TYPES[buffer.dtype]} *)tile.values)"
        position = self.context.operands.setdefault(buffer, len(self.context.operands))
        c_type = f"{'const ' * (buffer is not self._written)}{C_TYPES[buffer.dtype]} *const"
        return self._hoisted(
            buffer, frozenset(), lambda: self._define(buffer, c_type, "p", f"job->operands[{position}]")
        )

    def size(self, value: Dim) -> str:
        """In a vector loop, the value in the first lane."""
        return sizes.render(value, lambda atom: self._hoisted(atom, atom.leaves, lambda: self._atom(atom)))

    def _atom(self, atom: Atom) -> str:
        if atom.op == "field":
            return str(atom.label)
        if atom.op in ("symbol", "unknown"):
            return self._define(atom, "const i64", "d", self.context.dimension(atom))
        if atom.op == "lookup":
            return self._define(atom, "const i64", "n", f"{self.pointer(atom.label)}[{self.size(atom.operands[1])}]")
        first, second = atom.operands
        if atom.op in ("div", "mod"):
            self.context.costly |= sizes.leaves(second)
        text = f"{_SIZE_FUNCTIONS[atom.op]}({self.size(first)}, {self.size(second)})"
        if atom.op in ("div", "mod") and isinstance(second, int) and sizes.bounds(first)[0] >= 0:
            text = f"(u64)({self.size(first)}) {'/' if atom.op == 'div' else '%'} {second}"
        return self._define(atom, "const i64", "n", text)

    def value(self, expr: Expr) -> str:
        return (
            _literal(expr) if expr.op == "constant" else self._hoisted(expr, expr.leaves, lambda: self._compute(expr))
        )

    def _compute(self, expr: Expr) -> str:
        t = C_TYPES[expr.dtype]
        match expr.op:
            case "load":
                text = self._load(expr.detail, expr.indices[0])
            case "size":
                text = self._size_in_lanes(expr.indices[0])
            case "reduce":
                text = self._reduce(expr)
            case "running":
                start = _literal(scalars.identity(expr.detail, expr.dtype))
                total = self._hoisted(
                    (expr, 0), expr.leaves - {expr.counters[-1]}, lambda: self._define(None, f"{t}v", "t", start)
                )
                text = f"{total} = {expr.detail}_{t}({total}, {self.value(expr.operands[0])})"
            case "bits":
                text = f"AS({t}v, {self.value(expr.operands[0])})"
            case "check":
                return self._check(expr)
            case "cast":
                text = self._cast(expr.operands[0], expr.dtype)
            case "add" if product := next((e for e in reversed(expr.operands) if e.op == "multiply"), None):
                # In one expression, so that the C compiler may fuse them.
                other = expr.operands[product is expr.operands[0]]
                text = "{} + {} * {}".format(*map(self.value, (other, *product.operands)))
            case op:
                operands = [self.value(operand) for operand in expr.operands]
                text = _OPERATORS[op].format(*operands) if op in _OPERATORS else f"{op}_{t}({', '.join(operands)})"
        return self._define(expr, f"const {t}v", "v", text)

    def _cast(self, source: Expr, dtype: scalars.DType) -> str:
        text = f"-{self.value(source)}" if source.dtype == BOOL else self.value(source)
        if source.dtype.kind == "f" and dtype.itemsize < I32.itemsize:  # wraps, as other runtimes do
            text = f"CONVERT({text}, i32v)"
        return f"CONVERT({text}, {C_TYPES[dtype]}v)"

    def _step(self, index: Dim) -> Dim | None:
        """How an index changes from lane to lane, if it does so evenly."""
        vector = self._scopes[-1].vector
        return sizes.stride(index, vector) if vector else 0

    @contextmanager
    def _each_lane(self, index: Dim) -> Iterator[tuple[str, str]]:
        """A loop over the lanes in use, as (the lane, the index there)."""
        vector = self._scopes[-1].vector
        assert vector is not None
        first, counter = self.size(vector), sizes.index("lane", extent(vector))
        with self.loop(counter, first, f"{first} + lanes", few=True) as name:
            yield f"{name} - {first}", self.size(sizes.substitute(index, {vector: counter}))

    def _lane_by_lane(self, t: str, index: Dim, element: str) -> str:
        name = f"a{next(self._numbers)}"
        self.line(f"{t} {name}[LANES] = {{0}};")
        with self._each_lane(index) as (lane, position):
            self.line(f"{name}[{lane}] = {element.format(position)};")
        return f"load_{t}({name}, LANES)"

    def _load(self, buffer: Buffer, offset: Dim) -> str:
        t, pointer, step = C_TYPES[buffer.dtype], self.pointer(buffer), self._step(offset)
        if step == 0:
            return f"load_one_{t}(&{pointer}[{self.size(offset)}])"
        if step == 1:
            return f"load_{t}(&{pointer}[{self.size(offset)}], lanes)"
        if step is not None:
            return f"gather_{t}(&{pointer}[{self.size(offset)}], {self.size(step)}, lanes)"
        return self._lane_by_lane(t, offset, f"{pointer}[{{}}]")

    def _size_in_lanes(self, value: Dim) -> str:
        if (step := self._step(value)) is None:
            return self._lane_by_lane("i64", value, "{}")
        return f"ramp({self.size(value)}, {self.size(step)})" if step else f"splat_i64({self.size(value)})"

    def _check(self, expr: Expr) -> str:
        (value, holds), fault = map(self.value, expr.operands), self.context.fault(expr.detail)
        limit, lanes = self.size(expr.indices[0]), self._scopes[-1].lanes
        self.line(f"check(job, {fault}, {holds}, CONVERT({value}, i64v), {limit}, {lanes});")
        return value

    def _reduce(self, expr: Expr) -> str:
        """Inside a vector loop each lane has a total of its own; outside, the lanes share the work on one."""
        t, op, shares = C_TYPES[expr.dtype], expr.detail, self._scopes[-1].vector is None
        counters, renamed = reshape_loops(expr.counters, scalars.indices_in(expr.operands[0]), self.context.lanes)
        body, start = scalars.substitute(expr.operands[0], renamed), _literal(scalars.identity(op, expr.dtype))
        total = self._define(None, f"{t}v", "t", start)
        with ExitStack() as loops:
            for counter in counters:
                loops.enter_context(self.loop(counter, vector=shares and counter is counters[-1]))
            term = f"select_{t}(first_lanes(lanes), {self.value(body)}, {start})" if shares else self.value(body)
            self.line(f"{total} = {op}_{t}({term}, {total});")  # this way round, the test for NaN does not wait
        return f"ACROSS_LANES({op}_{t}, {total})" if shares else total

    def store(self, store: Store) -> None:
        t, value, pointer = C_TYPES[store.buffer.dtype], self.value(store.value), self.pointer(store.buffer)
        if self._step(store.offset) == 1 or not self._scopes[-1].vector:
            self.line(f"store_{t}(&{pointer}[{self.size(store.offset)}], {value}, {self._scopes[-1].lanes});")
            return
        with self._each_lane(store.offset) as (lane, position):
            self.line(f"store_{t}(&{pointer}[{position}], splat_{t}({value}[{lane}]), 1);")

    def interleave(self, store: Store, channel: Atom) -> None:
        """Stores for all values of `channel`, which lie side by side, and between those of the lanes."""
        t, count, first = C_TYPES[store.buffer.dtype], extent(channel), sizes.substitute(store.offset, {channel: 0})
        assert isinstance(count, int)
        parts = ", ".join(self.value(scalars.substitute(store.value, {channel: n})) for n in range(count))
        place = f"&{self.pointer(store.buffer)}[{self.size(first)}]"
        self.line(f"interleave_{t}({place}, ({t}v[]){{{parts}}}, {count}, {self._step(first)}, lanes);")


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]
