"""The working graph: onnx-graphsurgeon's linked nodes and tensors, with identity and the facts that passes infer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, Literal

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from ilc.passes.ir.sizes import MAX_ELEMENTS, Atom, Dim, Shape, depends_on_data, evaluate_at, unknown
from ilc.runtime.errors import CompilerError, Error
from ilc.runtime.signature import Dimension

Array = NDArray[Any]

# The first opset with every operator that passes write (Attention, Swish). Older models are raised to it.
WORKING_OPSET = 24


class Tensor(gs.Variable):  # type: ignore[misc]
    """A value. Its `dtype` and `shape` are None when unknown; both stay None for sequences, maps and optionals."""

    # graphsurgeon compares by name, and cannot hash.
    __eq__, __hash__ = object.__eq__, object.__hash__
    name: str
    dtype: np.dtype[Any] | None
    shape: Shape | None

    def __init__(self, name: str, value: Array | None = None) -> None:
        super().__init__(name, *(() if value is None else (value.dtype, value.shape)))
        self.value = value  # set for constants, and never changed in place: constants are shared
        self.symbolic: Array | None = None  # the elements as `Dim`s, for small tensors computed from shapes
        # The bound on its elements, if generated code reads them as it runs, to use them as sizes.
        self.measured: int | None = None

    def __bool__(self) -> bool:
        """False for the placeholder of an omitted input or output."""
        return bool(self.name)

    @property
    def producer(self) -> Node | None:
        return self.inputs[0] if self.inputs else None

    @property
    def users(self) -> list[Node]:
        """One entry for each use. Being a graph output, or being read inside a subgraph, is a use."""
        return self.outputs  # type: ignore[no-any-return]

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)


@dataclass(frozen=True)
class Requirement:
    """A relation between sizes without which a node fails. Inferred shapes take it for granted."""

    left: Dim
    relation: Literal["==", "<=", "broadcasts to"]
    right: Dim
    node: str
    subject: str

    def holds(self, dimensions: Mapping[str, int]) -> bool:
        left, right = (evaluate_at(side, dimensions) for side in (self.left, self.right))
        return {"==": left == right, "<=": left <= right, "broadcasts to": left in (1, right)}[self.relation]


class Mark(Flag):
    """How a pass knows the compiler's own nodes. A name would not do, since a model can have any."""

    NONE = 0
    PREPOST = auto()  # compiled preprocessing or postprocessing, and what rewrites make of it
    NARROWING = auto()  # a Cast from float32 to 16 bits that the model does not have, so its rounding may be skipped
    ENCODER = auto()  # of an encoder, which runs once for each request
    ROTATION = auto()  # a MatMul that prepares a quantized layer's input, and is no layer itself
    IN_RANGE = auto()  # a Gather whose indices are proven to be positions on its axis


class Node(gs.Node):  # type: ignore[misc]
    """An operator. Subgraphs stay opaque; the outer tensors that they read follow the node's own inputs."""

    __eq__, __hash__ = object.__eq__, object.__hash__
    op: str
    name: str
    domain: str
    attrs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]

    def __init__(
        self,
        op: str,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor] = (),
        attrs: dict[str, Any] | None = None,
        domain: str = "",
    ) -> None:
        super().__init__(op, name, attrs or {}, inputs, outputs, domain)
        self.attribute_types: dict[str, Any] = {}  # an empty list does not show its own
        self.captures: tuple[str, ...] = ()  # what the subgraphs call the trailing inputs
        self.replaces: tuple[str, ...] = ()  # the names of the nodes that rewrites merged into it
        self.requirements: list[Requirement] = []
        self.problem: str | None = None  # why inference holds the node to be invalid
        self.undecided: str | None = None  # why inference could not follow its shapes
        self.unproven: str | None = None  # the form for which a rule would not replace it
        self.awaits: Tensor | None = None  # the input whose values would let it
        self.bodies: list[Graph | None] = []  # its subgraphs, once a target opens them; None for one that must fail
        self.marks = Mark.NONE
        self.may_round = False  # the error budget covers it, so a target may multiply it in int16
        self.stale = True  # inference has not seen the present inputs

    @property
    def kind(self) -> str:
        """The operator's name, with its domain unless that is the default, so that look-alikes never match."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def arguments(self) -> list[Tensor]:
        return self.inputs[: len(self.inputs) - len(self.captures)]

    @property
    def subgraphs(self) -> list[onnx.GraphProto]:
        values = (item for value in self.attrs.values() for item in (value if isinstance(value, list) else [value]))
        return [value for value in values if isinstance(value, onnx.GraphProto)]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.kind})"


class Names:
    """Hands out names that are not taken yet."""

    def __init__(self, taken: Sequence[str] = ()) -> None:
        self._next_suffix = dict.fromkeys(taken, 1)

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._next_suffix:
            name = f"{wish}_{self._next_suffix[wish]}"
            self._next_suffix[wish] += 1
        self._next_suffix[name] = 1
        return name


@dataclass(eq=False)
class Graph:
    """Nodes are kept in an order in which they can run. Tensor names are hints, made unique only on saving."""

    name: str
    opsets: dict[str, int]
    ir_version: int
    inputs: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    # The outputs are this node's inputs, so passes need no special care for them.
    sink: Node = field(default_factory=lambda: Node("Output", "outputs", [], domain="ilc"))
    declared_inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    declared_outputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    defaults: dict[str, Array] = field(default_factory=dict)  # of the inputs that a caller may leave out
    dimensions: dict[str, Dimension] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # the label that a dimension was split from
    metadata: dict[str, str] = field(default_factory=dict)
    unknowns: dict[object, Atom] = field(default_factory=dict)  # the numbers that depend on data
    limits: dict[Dim, Dim] = field(default_factory=dict)  # of the unknowns that are worth planning memory for
    assumptions: list[Requirement] = field(default_factory=list)  # of the source's nodes, which rewrites rely on
    has_16_bit_weights: bool = False  # as it came, for the most part
    guesses: list[str] = field(default_factory=list)  # for the user: the sizes that passes have ruled out, and why
    is_body: bool = False
    held_back: str | None = None  # why the graph is still at an opset below WORKING_OPSET
    labels: dict[str, Any] = field(default_factory=dict)  # of outputs, as in runtime/labels.py
    text_inputs: dict[str, Any] = field(default_factory=dict)  # as in runtime/strings.py
    why_bounded: str | None = None  # what the model cannot do past its dimensions' ranges, if a pass found their ends
    open_bodies: Callable[[Graph, Node], None] | None = None  # infers the outputs of a node that has subgraphs

    def unknown(self, key: object, low: int = 0, high: int = MAX_ELEMENTS) -> Atom:
        """The same one each time for the same key."""
        return self.unknowns.setdefault((key, low, high), unknown(f"unknown_{len(self.unknowns)}", low, high))

    @property
    def opset(self) -> int:
        return self.opsets[""]

    def requirements(self) -> list[Requirement]:
        """What the input shapes must meet, each relation once. Those on sizes that depend on data are left out."""
        found: dict[object, Requirement] = {}
        for need in (*self.assumptions, *(need for node in self.nodes for need in node.requirements)):
            if not depends_on_data(need.left, need.right):
                found.setdefault((need.left, need.relation, need.right), need)
        return list(found.values())

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {info.name: tensor for info, tensor in zip(self.declared_outputs, self.sink.inputs, strict=True)}


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Name the node in any failure that is not already one of our errors."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise CompilerError(f"at {node}: {type(error).__name__}: {error}") from error
