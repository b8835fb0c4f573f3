"""Reads the parts that a decoder's inputs and outputs play from their names and shapes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx

from ilc.passes.generation import fused
from ilc.passes.generation.decoder import Decoder, bind, linked
from ilc.passes.ir.match import made_by
from ilc.passes.ir.sizes import symbol
from ilc.passes.onnx_io.source import Source, graphs_in
from ilc.passes.shapes.dimensions import reshape_inputs
from ilc.passes.simplify import dead_code, static_branches
from ilc.runtime.errors import UnsupportedError
from ilc.runtime.generation.interface import ENCODED, HAS_PAST, KNOWN_INPUTS, LOGITS_KEPT, TOKENS, Cached, Interface

_PREFIX = re.compile(r"(past|present)(_key_values)?")
# One scale serves all the tokens of a call, so each changes the others. The model is defined by single tokens.
_PER_CALL_SCALES = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")


def read_interface(source: Source) -> Interface:
    graph = source.model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {info.name: info.type.tensor_type for info in graph.input if info.name not in weights}
    presents = {_PREFIX.sub("", info.name): info.name for info in graph.output if _PREFIX.match(info.name)}
    others = {name: _dtype(type_) for name, type_ in inputs.items() if not _PREFIX.match(name)}
    if len(others) == len(inputs):
        raise _misfit("cache", "it has no inputs such as past_key_values.0.key. Export it with its past")
    if (ENCODED in others or any(".encoder." in name for name in inputs)) and HAS_PAST not in others:
        raise _misfit("first call", "it is in another file. Compile the folder, with its decoder_model_merged.onnx")
    if strangers := [name for name in others if name not in KNOWN_INPUTS]:
        raise _misfit(f"input {strangers[0]!r}", f"beside the cache there may be {', '.join(KNOWN_INPUTS)}")
    if TOKENS not in others or len(inputs[TOKENS].shape.dim) != 2:
        raise _misfit("input of tokens", f"there must be {TOKENS}[batch, sequence]")
    cached = tuple(_cached(name, type_, presents) for name, type_ in inputs.items() if name not in others)
    results = [info.name for info in graph.output if info.name not in presents.values()]
    if "logits" not in results and len(results) != 1:
        raise _misfit("output of logits", f"none of {results} is named logits")
    mixes_tokens = any(node.op_type in _PER_CALL_SCALES for each in graphs_in(graph) for node in each.node)
    takes_one_token = mixes_tokens or inputs[TOKENS].shape.dim[1].dim_value == 1
    interface = Interface(others, "logits" if "logits" in results else results[0], cached, takes_one_token)
    return replace(interface, cache=tuple(_with_sizes(source, interface, inputs)))


def _dtype(type_: onnx.TypeProto.Tensor) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(type_.elem_type or onnx.TensorProto.FLOAT).name


def _cached(name: str, type_: onnx.TypeProto.Tensor, presents: Mapping[str, str]) -> Cached:
    """A size that is not declared is 0."""
    shape, is_cross = [max(dim.dim_value, 0) for dim in type_.shape.dim], ".encoder." in name
    if _PREFIX.sub("", name) not in presents:
        raise _misfit("cache", f"input {name!r} has no output {_PREFIX.sub('present', name)!r}")
    if len(shape) != 4 or (shape[2] and not is_cross):
        raise _misfit("cache", f"{name!r} is not [batch, heads, past, depth] with a dynamic past")
    if _dtype(type_) not in ("float32", "float16"):
        raise _misfit("cache", f"{name!r} is {_dtype(type_)}. Export the model in float32 or float16")
    return Cached(name, presents[_PREFIX.sub("", name)], shape[1], shape[3], _dtype(type_), is_cross)


def _with_sizes(source: Source, interface: Interface, inputs: Mapping[str, onnx.TypeProto.Tensor]) -> Iterator[Cached]:
    """A size with only a label is that of what the first layer with this label appends."""
    found: dict[tuple[object, ...], Cached] = {}
    for each in interface.cache:
        dims = inputs[each.past].shape.dim
        key = tuple(dims[axis].dim_value or dims[axis].dim_param or each.past for axis in (1, 3))
        if key not in found:
            found[key] = each if each.heads and each.depth else _as_appended(source, interface, each)
        yield replace(each, heads=found[key].heads, depth=found[key].depth)


def _as_appended(source: Source, interface: Interface, cached: Cached) -> Cached:
    graph = linked(source, False, lambda op: None)
    bind(graph, {HAS_PAST: np.array([True]), LOGITS_KEPT: np.array(1)})
    unknown = {x.past: (1, x.heads or symbol("heads"), 1, x.depth or symbol("depth")) for x in interface.cache}
    reshape_inputs(graph, Decoder(interface, "", 0, {}, 2, False).shapes(1, 1) | unknown)
    static_branches.run(graph)
    graph.sink.inputs = [graph.outputs[cached.present]]
    dead_code.run(graph)
    fused.run(graph)
    join = made_by(graph.sink.inputs[0], "Concat")
    match join and join.inputs[-1].shape:
        case (1, int(heads), 1, int(depth)):
            return replace(cached, heads=heads, depth=depth)
    obstacles = (f", since {node} is not supported with {node.unproven}" for node in graph.nodes if node.unproven)
    raise _misfit("cache", f"the heads of {cached.past!r} are not known{next(obstacles, '')}. Declare their sizes")


def _misfit(part: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"the decoder's {part} was not recognized: {cause}.\n"
        "With --plain, and no --tokenizer, it compiles as an ordinary model, which your own loop can call."
    )
