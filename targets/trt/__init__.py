"""`trt` and its lower precisions: a strongly typed TensorRT engine, beside the graph that it was built from."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from string import ascii_lowercase
from typing import Any

from ilc.passes.ir.copy import copy_graph
from ilc.passes.ir.graph import Graph, Node
from ilc.passes.ir.rewrite import Patch, Replacement, rewrite
from ilc.passes.legalize import function_bodies, older_opset
from ilc.passes.onnx_io.save import name_uniquely
from ilc.passes.pipeline import ATTENTION, PACKED_HEADS, PASSES, SILU, Pass
from ilc.passes.quantization import imported
from ilc.passes.quantization.layers import type_name
from ilc.passes.quantization.rules import Rules
from ilc.passes.shapes import run_time_sizes
from ilc.passes.simplify import common_subexpressions, unread_rows
from ilc.runtime import machine
from ilc.runtime.errors import OptionError, UnsupportedError
from ilc.runtime.gpu.cuda import find_gpu
from ilc.runtime.gpu.library import FULL, RTX, find_library, install_command
from ilc.runtime.gpu.trt import ENGINE
from ilc.targets.ort import graph_entries
from ilc.targets.target import FP32, LOW_PRECISION_ERROR, Lowered, Precision, Target, default_entries
from ilc.targets.trt import constants, float64, placement, scales
from ilc.targets.trt.audit import audit
from ilc.targets.trt.builder import build_engine, parse
from ilc.targets.trt.lint import adapt_quantization, lint, refuse_uneven_branches, takes_int8_beside_fp8
from ilc.targets.trt.profiles import resolve_profiles, shape_ranges
from ilc.targets.trt.settings import OLDEST, Builder, check_settings, choose_builder

# The first with every type of Q/DQ that TensorRT 10 has.
_OPSET = 21


def _is_too_new(node: Node) -> bool:
    """For TensorRT 10's parser. Spelled-out attention is also the only form that fuses in FP8."""
    return node.kind in ("Attention", "RMSNormalization", "RotaryEmbedding", "Swish")


def _lower_case(patch: Patch, node: Node) -> Replacement:
    """The parser takes no other labels. They keep their order, which without an arrow is that of the result's axes."""
    equation = node.attrs["equation"] if node.kind == "Einsum" else ""
    labels = sorted(set(filter(str.isalpha, equation)))
    if equation == equation.lower() or len(labels) > len(ascii_lowercase):
        return None
    renamed = equation.translate(str.maketrans("".join(labels), ascii_lowercase[: len(labels)]))
    return patch.add("Einsum", *node.inputs, equation=renamed)


_PASSES = (
    Pass("quantized-operators", imported.run),
    Pass("signed-quantization", adapt_quantization),
    Pass("function-bodies", partial(function_bodies.run, is_lacking=_is_too_new)),
    *(each for each in PASSES if each not in (ATTENTION, SILU)),
    Pass("einsum-labels", lambda graph: rewrite(graph, _lower_case)),
    PACKED_HEADS,
)


def _requirements(builder: Builder, version: str, compatibility: list[str]) -> dict[str, Any]:
    relation = ">=" if "version" in compatibility else "=="
    requires: dict[str, Any] = {
        "gpus": ["sm80+"] if "ampere-plus" in compatibility else [f"sm{each}" for each in builder.capabilities],
        "packages": [f"{builder.package}{relation}{version}", "cuda-python"],
    }
    if builder.gpu and set(compatibility) <= {"version"}:
        requires["gpu_name"] = builder.gpu.name
    return requires | (machine.host() if builder.gpu else {})


def _legalize(graph: Graph, settings: Mapping[str, Any], precision: str) -> list[str]:
    """Returns notes for the user."""
    if not graph.held_back:
        # Late, so that a norm has kept its sums in float32 while the rest became FP16.
        function_bodies.run(graph, _is_too_new)
        common_subexpressions.run(graph)
    if strangers := settings["values"].keys() - {x.name for x in graph.inputs}:
        raise OptionError(f"--values names {min(strangers)!r}, which is not an input")
    # Not among the passes, because `ilc build` starts here, with a graph that an earlier release may have stored.
    unread_rows.run(graph)
    constants.run(graph)
    notes = float64.run(graph, may_round=precision != "fp32")
    lint(graph, may_mix=precision != "fp8" and takes_int8_beside_fp8(settings))
    if not settings["defer"]:  # `ilc build` comes here again
        refuse_uneven_branches(graph)
    scales.run(graph)
    older_opset.run(graph, _OPSET)
    name_uniquely(graph)
    return notes


def _lower(graph: Graph, settings: Mapping[str, Any], precision: str) -> Lowered:
    notes = _legalize(graph, settings, precision)
    profiles = resolve_profiles(graph, settings["profile"])
    ranges = [shape_ranges(graph, each) for each in profiles]
    entries = graph_entries(graph) | default_entries(graph)
    details = {
        "default_shapes": {name: list(value.shape) for name, value in graph.defaults.items()},
        "profiles": [{name: asdict(limits) for name, limits in each.items()} for each in profiles],
        "origins": graph.origins,
    }
    if settings["defer"]:
        return Lowered(entries, {"gpus": settings["gpu"], "packages": []}, details | {"engine": None}, notes=notes)
    types = {"fp32", *(type_name(x.dtype) for node in graph.nodes for x in node.inputs)} & OLDEST.keys()
    builder = choose_builder(settings, max(types, key=OLDEST.__getitem__))
    engine = build_engine(entries, ranges, builder, settings)
    account = {"builder": builder.package, "version": engine.version, **audit(graph, engine.kernels)}
    if settings["timing_cache"] and builder.package == RTX:
        account["warnings"].append(f"{RTX} times nothing as it builds, so the timing cache was not used")
    kernels = [asdict(kernel) | {"nodes": list(kernel.nodes)} for kernel in engine.kernels]
    return Lowered(
        {ENGINE: engine.plan, **entries},
        _requirements(builder, engine.version, settings["compatibility"]),
        details | {"engine": account, "kernels": kernels},
        notes=notes,
    )


def _screen(graph: Graph, settings: Mapping[str, Any], is_thorough: bool, precision: str) -> None:
    """What RTX refuses for a model's operators or shapes, it refuses in any type. It needs no GPU to say so."""
    if settings["defer"] or (builder := choose_builder(settings, precision)).package != RTX:
        return
    # The parser lets some run-time sizes through that the builder cannot infer.
    if is_thorough and not run_time_sizes.run(copy_graph(graph)[0]):
        return
    _legalize(own := copy_graph(graph)[0], settings, precision)
    if not is_thorough:
        parse(graph_entries(own), builder)
        return
    try:
        build_engine(graph_entries(own), [shape_ranges(own, own.dimensions)], builder, settings)
    except UnsupportedError as error:
        if "shape inference" in str(error):  # any other cause may go with float32
            raise


def _obstacle(precision: str) -> str | None:
    if isinstance(gpu := find_gpu(0), str):
        return f"it needs {gpu}"
    if gpu.capability < OLDEST[precision]:
        return f"it needs sm{OLDEST[precision]} or later, and this GPU is {gpu}"
    return None if find_library(FULL) or find_library(RTX) else f"it needs a runtime: {install_command(FULL)}"


def _target(summary: str, rules: Rules | None = None) -> Target:
    precision = Precision(rules.type, LOW_PRECISION_ERROR, lambda settings: rules) if rules else FP32
    return Target(
        name=f"trt-{rules.type}" if rules else "trt",
        summary=summary,
        precision=precision,
        runtime="tensorrt",
        passes=_PASSES,
        lower=partial(_lower, precision=precision.name),
        screen=partial(_screen, precision=precision.name),
        settings=partial(check_settings, precision=precision.name),
        needs_ranges=True,
        obstacle=partial(_obstacle, precision.name),
    )


TRT = _target("A TensorRT engine in the model's own types.")
TRT_FP16 = _target("The same in FP16, within an error budget.", placement.FP16)
TRT_BF16 = _target("The same in BF16, for values that overflow FP16. For sm80 and later.", placement.BF16)
TRT_INT8 = _target("The same with INT8 layers, and the rest in FP16. Needs --calib.", placement.INT8)
TRT_FP8 = _target("The same with FP8 layers, and the rest in FP16. For sm89 and later.", placement.FP8)
