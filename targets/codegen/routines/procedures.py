"""Procedures: plain C functions for what is no loop nest, such as sorting. They have no epilogue."""

from dataclasses import dataclass

from ilc.passes.ir.sizes import Dim
from ilc.targets.codegen.emit.callbacks import ENTRY, NAME, TASKS, argument
from ilc.targets.codegen.emit.function import Context, Function
from ilc.targets.codegen.ir.builder import Builder
from ilc.targets.codegen.ir.program import Scratch, Store
from ilc.targets.codegen.ir.scalars import Buffer
from ilc.targets.codegen.ir.views import View


@dataclass(frozen=True)
class Procedure:
    """`function` is called for each task, with the job, the task, the buffer to write and these arguments."""

    function: str
    tasks: Dim
    arguments: tuple[Buffer | Dim, ...]
    work: Dim  # of all the tasks, roughly in instructions
    header: str = "procedures.h"
    room: Scratch | None = None  # if it needs any, each thread's own is its last argument

    format = None

    @property
    def name(self) -> str:
        return self.function.replace("_", " ")

    def reads(self) -> list[Buffer]:
        return [each for each in self.arguments if isinstance(each, Buffer)]

    def operations(self, store: Store) -> Dim:
        return self.work

    def scratch(self) -> Scratch | None:
        return self.room

    def microkernel_columns(self, store: Store) -> list[Dim | None]:
        return []

    def c_text(self, store: Store, context: Context) -> str:
        tasks, entry = Function(context, store.buffer), Function(context)
        tasks.line("const job *job = context;")
        given = [argument(tasks, x) for x in (store.buffer, *self.arguments)] + ["scratch"] * bool(self.room)
        tasks.line(f"for (i64 task = begin; task < end; task++) {self.function}(job, task, {', '.join(given)});")
        entry.line(f"parallel_for(job, {NAME}_tasks, job, {entry.size(self.tasks)}, {entry.size(self.work)});")
        return tasks.text(TASKS) + entry.text(ENTRY)


def call(
    b: Builder,
    function: str,
    result: View,
    tasks: Dim,
    work: Dim,
    *arguments: View | Dim,
    header: str = Procedure.header,
    room: Scratch | None = None,
) -> View:
    """Has a procedure fill `result`. It reads each view row-major."""
    passed = tuple(b.dense(x) if isinstance(x, View) else x for x in arguments)
    b.add_writer(Procedure(function, tasks, passed, work, header, room), result.element.detail)
    return result


def reserve(b: Builder, buffer: Buffer) -> None:
    """Starts a buffer's life with a kernel that writes nothing."""
    b.add_writer(Procedure("keep", 0, (), 0), buffer)
