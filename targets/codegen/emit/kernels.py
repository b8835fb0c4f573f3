"""Writes a kernel as C: the loops around its store, or the call to its routine."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from ilc.passes.ir import sizes
from ilc.passes.ir.sizes import Atom, Dim
from ilc.targets.codegen.emit.callbacks import ENTRY, NAME, TASKS
from ilc.targets.codegen.emit.function import BLOCK_ROWS, Context, Function
from ilc.targets.codegen.ir import scalars, views
from ilc.targets.codegen.ir.program import Kernel, Store
from ilc.targets.codegen.ir.scalars import BOOL, F32, Expr, extent
from ilc.targets.codegen.optimize.loops import reshape_loops

# A longer innermost loop is cut into pieces, so that threads can share it.
_PIECE = 4096
_FEW_CHANNELS = (2, 3, 4)
_TOO_FEW_TO_TRANSPOSE = 7
# Roughly the vector instructions in a function of c/math.h; everything else counts as one.
_MATH_COST = 20
_MATH = ("atan", "cos", "erf", "exp", "expm1", "log", "log1p", "pow", "quotient", "sigmoid", "sin", "tanh")


def kernel_text(kernel: Kernel, typical: dict[Atom, int], context: Context) -> str:
    """A kernel that gains from knowing some sizes is written twice, and checks whether they are the typical ones."""
    general = general_text(kernel, context)
    if not (assumed := {atom: size for atom, size in typical.items() if atom in context.costly}):
        return general
    special, entry = general_text(kernel, replace(context, assumed=assumed)), Function(context)
    test = " && ".join(f"{entry.size(atom)} == {size}" for atom, size in assumed.items())
    entry.line(f"({test} ? {NAME}_typical : {NAME}_general)(job);")
    return general.replace(NAME, f"{NAME}_general") + special.replace(NAME, f"{NAME}_typical") + entry.text(ENTRY)


def general_text(kernel: Kernel, context: Context) -> str:
    if kernel.routine:
        return kernel.routine.c_text(kernel.store, context)
    return (_in_order if kernel.in_order else _loops)(kernel.store, context)


@dataclass(frozen=True)
class _Schedule:
    shared: list[Atom]  # together they number the tasks
    nested: list[Atom]  # loops inside a task
    vector: Atom | None  # the innermost loop, if it runs over vectors
    piece: Atom | None = None  # the last shared counter, if the vector loop is cut up
    interleaved: Atom | None = None  # a few channels, written out inside the vector loop
    transposed: tuple[Atom, Atom] | None = None  # a counter that runs inside the vector loop, and that of its blocks


def _schedule(store: Store) -> _Schedule:
    counters = list(store.counters)
    reductions = [expr for expr in scalars.walk(store.value) if expr.op == "reduce"]
    if not counters or any(_runs_along(reduction, counters[-1]) for reduction in reductions):
        return _Schedule(counters, [], None)
    vector = counters.pop()
    # A reduction at the head of a row must stay outside the loops that it does not depend on.
    if heads := [reduction for reduction in reductions if vector not in reduction.leaves]:
        split = min(max((i + 1 for i, c in enumerate(counters) if c in head.leaves), default=0) for head in heads)
        return _Schedule(counters[:split], counters[split:], vector)
    channel, transposed = None, None
    if counters and not reductions and _interleaves_planes(store, counters[-1], vector):
        vector, channel = counters.pop(), vector
    elif not reductions and (row := next((c for c in reversed(counters) if _loads_along(store, c, vector)), None)):
        transposed = row, sizes.index("block", sizes.ceil_divide(extent(row), BLOCK_ROWS))
        counters[counters.index(row)] = transposed[1]
    if sizes.at_most(extent(vector), 2 * _PIECE):
        return _Schedule(counters, [], vector, None, channel, transposed)
    piece = sizes.index("piece", sizes.ceil_divide(extent(vector), _PIECE))
    return _Schedule([*counters, piece], [], vector, piece, channel, transposed)


def _loads_along(store: Store, row: Atom, vector: Atom) -> list[Expr]:
    """The floats that lie in order along `row` and not across the lanes, if there are enough to transpose them."""
    if any(sizes.at_most(extent(counter), _TOO_FEW_TO_TRANSPOSE) for counter in (row, vector)):
        return []
    floats = (x for x in scalars.loads(store.value) if x.dtype == F32 and sizes.stride(x.indices[0], row) == 1)
    return [x for x in floats if sizes.stride(x.indices[0], vector) not in (0, 1)]


def _interleaves_planes(store: Store, pixel: Atom, channel: Atom) -> bool:
    """As when an image enters its first convolution. A vector of its few channels would be nearly empty."""
    if store.buffer.dtype == BOOL or sizes.stride(store.offset, channel) != 1:
        return False
    planes = [expr.indices[0] for expr in scalars.loads(store.value) if pixel in expr.leaves]
    is_tight = extent(channel) in _FEW_CHANNELS and sizes.stride(store.offset, pixel) in _FEW_CHANNELS
    return is_tight and bool(planes) and all(sizes.stride(offset, pixel) == 1 for offset in planes)


def _reshaped(store: Store, context: Context) -> Store:
    indices = [store.offset, *scalars.indices_in(store.value)]
    return store.substitute(*reshape_loops(store.counters, indices, context.lanes))


def _loops(store: Store, context: Context) -> str:
    if any(expr.op == "running" for expr in scalars.walk(store.value)):
        schedule = _Schedule(list(store.counters[:-1]), [store.counters[-1]], None)
    else:
        store = _reshaped(store, context)
        schedule = _schedule(store)
    shared, vector, piece = schedule.shared, schedule.vector, schedule.piece

    tasks = Function(context, store.buffer)
    tasks.line("const job *job = context;")
    task = sizes.index("task", sizes.product(map(extent, shared)))
    with ExitStack() as loops:
        loops.enter_context(tasks.loop(task, "begin", "end"))
        for counter, place in zip(shared, views.unflatten(task, [extent(c) for c in shared]), strict=True):
            tasks.bind(counter, tasks.size(place))
        for counter in schedule.nested:
            loops.enter_context(tasks.loop(counter))
        if vector and piece:
            begin, end = piece * _PIECE, sizes.minimum(piece * _PIECE + _PIECE, extent(vector))
            loops.enter_context(tasks.loop(vector, tasks.size(begin), tasks.size(end), vector=True))
        elif vector:
            loops.enter_context(tasks.loop(vector, vector=True))
        if vector and schedule.transposed:
            row, block = schedule.transposed
            loops.enter_context(tasks.transposing_loop(row, block * BLOCK_ROWS, _loads_along(store, row, vector)))
        if schedule.interleaved:
            tasks.interleave(store, schedule.interleaved)
        else:
            tasks.store(store)

    entry = Function(context)
    work = _work_in(store) // context.lanes  # it decides whether threads are worth waking
    if not sizes.at_most(1, elements := sizes.product(store.shape)):
        entry.line(f"if ({entry.size(elements)} == 0) return;")
    entry.line(f"parallel_for(job, {NAME}_tasks, job, {entry.size(extent(task))}, {entry.size(work)});")
    return tasks.text(TASKS) + entry.text(ENTRY)


def _in_order(store: Store, context: Context) -> str:
    function, store = Function(context, store.buffer), _reshaped(store, context)
    with ExitStack() as loops:
        for counter in store.counters:
            is_run = counter is store.counters[-1] and sizes.stride(store.offset, counter) == 1
            loops.enter_context(function.loop(counter, vector=is_run))
        function.store(store)
    return function.text(ENTRY)


def _runs_along(reduction: Expr, counter: Atom) -> bool:
    """Whether the reduction reads memory in order along its own counters, and not along `counter`."""
    own = reduction.counters[-1]
    offsets = [expr.indices[0] for expr in scalars.loads(reduction) if own in expr.leaves and counter in expr.leaves]
    return bool(offsets) and all(sizes.stride(x, own) == 1 and sizes.stride(x, counter) != 1 for x in offsets)


def cost_of(expr: Expr) -> int:
    return _MATH_COST if expr.op in _MATH else 1


def _work_in(store: Store) -> Dim:
    """About how many the loops run, on single elements."""
    value, counters = store.value, store.counters
    operations = sum(map(cost_of, scalars.walk(value)))
    reduced = (
        sizes.product(map(extent, [*(c for c in counters if c in expr.leaves), *expr.counters]))
        for expr in scalars.walk(value)
        if expr.op == "reduce"
    )
    return (sizes.product(map(extent, counters)) + sum(reduced)) * (operations + 1)
