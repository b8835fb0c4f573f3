"""Writes a small ONNX model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ilc.passes.ir.graph import WORKING_OPSET
from ilc.passes.onnx_io.source import Processing


class Writer:
    """`w.Mul(x, 2)` adds a node and gives its output's name. Numbers become int64 or float32 constants."""

    def __init__(self, stage: str) -> None:
        self._stage, self._graph = stage, onnx.GraphProto(name=stage)

    def _name(self, op: str) -> str:
        # Profiles know preprocessing by this prefix, in released artifacts too.
        return f"glue/{self._stage}/{op}_{len(self._graph.node) + len(self._graph.initializer)}"

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self._graph.initializer.append(numpy_helper.from_array(array, name := self._name("constant")))
        return name

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def add(*inputs: Any, outputs: int = 1, name: str | None = None, **attrs: Any) -> Any:
            names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
            results = [f"{self._name(op)}:{n}" for n in range(outputs)]
            self._graph.node.append(helper.make_node(op, names, results, self._name(name or op), **attrs))
            return results if outputs > 1 else results[0]

        return add

    def input(self, dtype: Any, shape: Sequence[int | str] | None = None, name: str | None = None) -> str:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        name = name or f"input {len(self._graph.input)}"
        self._graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def alone(self, name: str, y: str) -> onnx.ModelProto:
        """As a model that joins no other, with one output of floats."""
        self._graph.node.append(helper.make_node("Identity", [y], [name], self._name("Identity")))
        model = self.finish([], {name: name}).model
        model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return model

    def finish(self, reads: Sequence[str], gives: Mapping[str, str], **more: Any) -> Processing:
        self._graph.output.extend(onnx.ValueInfoProto(name=name) for name in gives.values())
        imports = [helper.make_opsetid("", WORKING_OPSET)]
        return Processing(
            helper.make_model_gen_version(self._graph, opset_imports=imports), tuple(reads), tuple(gives), **more
        )
