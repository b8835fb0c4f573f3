"""The targets that run on ONNX Runtime: `ort-cpu`, and the simulations of precisions that a CPU lacks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ilc.passes.ir.graph import WORKING_OPSET, Graph
from ilc.passes.onnx_io.save import to_model_and_data
from ilc.passes.onnx_io.session import open_session
from ilc.passes.pipeline import ATTENTION, NAN_GUARDS, PASSES, SILU
from ilc.passes.quantization.rules import Rules
from ilc.passes.quantization.simulation import TRAILING, spell_out
from ilc.runtime.artifact import Bytes, as_entry
from ilc.runtime.errors import UnsupportedError
from ilc.runtime.runners.ort import GRAPH, WEIGHTS
from ilc.targets.target import FP32, LOW_PRECISION_ERROR, Lowered, Precision, Target


def _missing_kernel(op: str) -> str | None:
    """Raising the opset would lose a model that ONNX Runtime takes."""
    return f"ONNX Runtime has no {op} for opset {WORKING_OPSET}" if op in TRAILING else None


def graph_entries(graph: Graph) -> dict[str, Bytes]:
    model, data = to_model_and_data(graph, WEIGHTS)
    return {GRAPH: as_entry(model.SerializeToString()), WEIGHTS: as_entry(data)}


def _lower(graph: Graph, settings: Mapping[str, Any]) -> Lowered:
    entries = graph_entries(graph)
    try:
        open_session(entries[GRAPH].tobytes(), optimize=False, threads=1, weights=entries[WEIGHTS])
    except Exception as error:
        raise UnsupportedError(f"ONNX Runtime refuses the model: {error}") from error
    return Lowered(entries, {"packages": ["onnxruntime"]}, {})


ORT_CPU = Target(
    name="ort-cpu",
    summary="The optimized graph, on ONNX Runtime. Takes every model that ONNX Runtime takes.",
    precision=FP32,
    runtime="onnxruntime",
    # ONNX Runtime 1.32 has no Swish kernel, and its Attention gives zeros for a row that is masked with the lowest
    # float throughout, where Softmax gives equal weights.
    passes=tuple(each for each in PASSES if each not in (ATTENTION, NAN_GUARDS, SILU)),
    lower=_lower,
    keeps_tensors=True,
    objection=_missing_kernel,
)


def _lower_simulation(graph: Graph, settings: Mapping[str, Any]) -> Lowered:
    spell_out(graph)
    return replace(_lower(graph, settings), details={"simulated": True})


def _simulation(rules: Rules) -> Target:
    return replace(
        ORT_CPU,
        name=f"sim-{rules.type}",
        summary=f"{rules.type.upper()} arithmetic simulated on the CPU, to measure its accuracy. Slower than float32.",
        precision=Precision(rules.type, LOW_PRECISION_ERROR, lambda settings: rules),
        lower=_lower_simulation,
        keeps_tensors=False,
        objection=lambda op: None,
    )


SIM_FP8, SIM_FP16 = _simulation(Rules("fp8")), _simulation(Rules("fp16"))
