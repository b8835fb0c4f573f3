"""Attention over a KV cache in pages, for the operators that passes/generation/paging.py writes."""

from dataclasses import dataclass

from ilc.passes.ir.sizes import Dim
from ilc.targets.codegen.emit.callbacks import ENTRY
from ilc.targets.codegen.emit.function import Context, Function
from ilc.targets.codegen.ir.formats import FP32
from ilc.targets.codegen.ir.program import Scratch, Store
from ilc.targets.codegen.ir.scalars import Buffer


@dataclass(frozen=True)
class PagedAttention:
    """The tensors and the numbers are the arguments of `paged_attention`, in its order."""

    tensors: tuple[Buffer | None, ...]
    numbers: tuple[Dim, ...]
    pages_each: Dim
    depth: Dim
    work: Dim

    header = "paged_attention.h"
    name = "paged attention"
    format = FP32

    def reads(self) -> list[Buffer]:
        return [each for each in self.tensors if each]

    def operations(self, store: Store) -> Dim:
        return self.work

    def scratch(self) -> Scratch:
        return Scratch("paged_scratch", (self.pages_each, self.depth))

    def microkernel_columns(self, store: Store) -> list[Dim | None]:
        return [None]

    def c_text(self, store: Store, context: Context) -> str:
        entry = Function(context, store.buffer)
        pointers = (entry.pointer(each) if each else "0" for each in (store.buffer, *self.tensors))
        arguments = [*pointers, *map(entry.size, self.numbers)]
        entry.line(f"paged_attention(job, {', '.join(arguments)});")
        return entry.text(ENTRY)
