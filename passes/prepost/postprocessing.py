"""From a model's raw outputs to answers: the best classes, a sentence embedding, or the boxes that remain."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from ilc.passes.ir.graph import Graph, Tensor
from ilc.passes.ir.match import RESHAPES, made_by
from ilc.passes.ir.parameters import shape_of
from ilc.passes.ir.sizes import Dim
from ilc.passes.onnx_io.load import link_processing
from ilc.passes.onnx_io.source import Processing
from ilc.passes.prepost.writer import Writer
from ilc.passes.shapes.inference import infer
from ilc.runtime.errors import OptionError, some

_FLOAT = TensorProto.FLOAT
_LOGITS = ("Conv", "Gemm", "LogSoftmax", "MatMul")
BOX_FORMS = ("corners", "centres", "yolo", "yolo-objectness")
POOLINGS = ("mean", "cls", "max", "last")


@dataclass(frozen=True)
class Postprocess:
    output: str | None = None
    top_k: int | None = None
    softmax: bool | None = None
    labels: tuple[str, ...] = ()
    sigmoid: bool = False
    keep_output: bool = False  # beside what `top_k` makes of it
    mean_pool: bool = False  # the same as a `pooling` of "mean"
    pooling: str | None = None
    normalize: bool = True
    skip_padding: bool = False
    nms: float | None = None  # the overlap past which the worse of two boxes goes
    boxes: str | None = None
    min_score: float = 0.25
    max_per_class: int = 100


def postprocessing(graph: Graph, settings: Postprocess) -> Processing:
    heads = {_top_k: settings.top_k, _pool: settings.mean_pool or settings.pooling}
    heads |= {_zero_padding: settings.skip_padding, _sigmoid: settings.sigmoid}
    processing = next((head for head, is_set in heads.items() if is_set), _detections)(graph, settings, Writer("head"))
    if taken := set(processing.gives) & (graph.outputs.keys() - set(processing.reads) | {x.name for x in graph.inputs}):
        raise OptionError(f"the model has an input or another output called {min(taken)!r}; rename it")
    return processing


def attach(graph: Graph, processing: Processing) -> None:
    """Its outputs come first, in place of those that it reads."""
    tensors, before = {x.name: x for x in graph.inputs} | graph.outputs, len(graph.nodes)
    results = link_processing(graph, processing, [tensors[name] for name in processing.reads])
    for node in graph.nodes[before:]:
        infer(graph, node)
    kept = [
        pair
        for pair in zip(graph.declared_outputs, graph.sink.inputs, strict=True)
        if pair[0].name not in processing.reads
    ]
    graph.declared_outputs = [
        *(onnx.ValueInfoProto(name=name) for name in processing.gives),
        *(info for info, _ in kept),
    ]
    graph.sink.inputs = [*results, *(tensor for _, tensor in kept)]
    graph.labels = {
        name: each for name, each in graph.labels.items() if name not in processing.reads
    } | processing.labels


def _form(graph: Graph, name: str) -> str:
    if name in graph.labels or (y := graph.outputs[name]).dtype is None:
        return "(labels or a ZipMap, which the converter can leave out)"
    return f"{y.dtype}{'' if y.shape is None else list(y.shape)}"


def _choose(
    graph: Graph, wish: str | None, subject: str, fits: Callable[[str, tuple[Dim, ...]], bool]
) -> tuple[str, Tensor]:
    floats = (
        (name, y)
        for name, y in graph.outputs.items()
        if "float" in str(y.dtype) and y.shape is not None and name not in graph.labels
    )
    found = [(name, y) for name, y in floats if wish in (None, name) and fits(name, shape_of(y))]
    if len(found) != 1:
        listed = some(f"{name!r} {_form(graph, name)}" for name in graph.outputs)
        advice = " Choose one with --head-output." * bool(found)
        raise OptionError(f"{subject}, and the model's outputs are {listed}.{advice}")
    return found[0]


def _floats(w: Writer, y: Tensor) -> str:
    return str(w.Cast(w.input(y.dtype), to=_FLOAT))


def _named(w: Writer, settings: Postprocess, classes: str, count: Dim) -> tuple[dict[str, str], dict[str, object]]:
    if settings.labels and len(settings.labels) != count:
        raise OptionError(f"there are {len(settings.labels)} labels, and the model has {count} classes")
    if not settings.labels:
        return {}, {}
    return {"labels": w.Identity(classes)}, {"labels": {"form": "text", "names": list(settings.labels)}}


def _needs_softmax(name: str, y: Tensor) -> bool:
    """A second softmax would give scores that look right and are not, so this does not guess."""
    while node := made_by(y, "Cast", "Identity", "Transpose", *RESHAPES):
        y = node.inputs[0]
    if made_by(y, "Sigmoid", "Softmax"):
        return False
    terms = bias.inputs if (bias := made_by(y, "Add")) else [y]
    if any(made_by(x, *_LOGITS) for x in terms):
        return True
    raise OptionError(f"nothing shows whether {name!r} holds probabilities; pass --softmax or --no-softmax")


def _top_k(graph: Graph, settings: Postprocess, w: Writer) -> Processing:
    name, y = _choose(
        graph,
        settings.output,
        "--top-k needs floats with the classes last",
        lambda _, shape: bool(shape) and isinstance(shape[-1], int),
    )
    count = shape_of(y)[-1]
    if settings.top_k not in range(1, count + 1):  # type: ignore[arg-type]
        raise OptionError(f"--top-k is {settings.top_k}, and {name!r} has {count} classes")
    softmax = not settings.sigmoid and _needs_softmax(name, y) if settings.softmax is None else settings.softmax
    x = w.Cast(given := w.input(y.dtype), to=_FLOAT)
    x = w.Sigmoid(x) if settings.sigmoid else w.Softmax(x) if softmax else x
    scores, classes = w.TopK(x, [settings.top_k], outputs=2)
    labels, names = _named(w, settings, classes, count)
    kept = {name: w.Identity(given)} if settings.keep_output else {}
    return w.finish([name], labels | {"scores": scores, "classes": classes} | kept, labels=names)


def _sigmoid(graph: Graph, settings: Postprocess, w: Writer) -> Processing:
    name, y = _choose(graph, settings.output, "--sigmoid needs one output of floats", lambda _, shape: True)
    scores = w.Sigmoid(w.Cast(given := w.input(y.dtype), to=_FLOAT))
    return w.finish([name], {"scores": scores} | ({name: w.Identity(given)} if settings.keep_output else {}))


def _pool(graph: Graph, settings: Postprocess, w: Writer) -> Processing:
    flag, mode = "--pooling" if settings.pooling else "--mean-pool", settings.pooling or "mean"
    if mode not in POOLINGS:
        raise OptionError(f"there is no pooling {mode!r}; choose from {', '.join(POOLINGS)}")
    name, y = _choose(
        graph, settings.output, f"{flag} needs floats of [batch, tokens, width]", lambda _, shape: len(shape) == 3
    )
    rows = [x for x in graph.inputs if x.rank == 2]
    masks = [x for x in rows if "mask" in x.name.lower() and mode != "cls"]
    if masks[1:] or (rows[1:] and not masks and mode != "cls"):
        raise OptionError(f"{flag} needs one input with 'mask' in its name, among {[x.name for x in rows]}")
    states = _floats(w, y)
    is_real = w.Unsqueeze(w.Greater(_floats(w, masks[0]), 0.0), [2]) if masks else None
    pooled = _pooled(w, mode, states, is_real, settings.normalize)
    if settings.normalize:
        pooled = w.Div(pooled, w.Max(w.Sqrt(w.ReduceSum(w.Mul(pooled, pooled), [1])), 1e-12))
    return w.finish([name, *(x.name for x in masks)], {"embedding": pooled})


def _pooled(w: Writer, mode: str, states: str, is_real: str | None, is_direction: bool) -> Any:
    if mode == "cls" or (mode == "last" and not is_real):
        return w.Gather(states, 0 if mode == "cls" else -1, axis=1)
    if mode == "max":
        return w.ReduceMax(w.Where(is_real, states, -1e9) if is_real else states, [1], keepdims=0)
    if mode == "last":  # the real token that has no other after it
        is_real = w.And(is_real, w.Equal(w.CumSum(w.Cast(is_real, to=_FLOAT), 1, reverse=1), 1.0))
    if not is_real:
        return w.ReduceMean(states, [1], keepdims=0)
    total = w.ReduceSum(w.Where(is_real, states, 0.0), [1], keepdims=0)
    if is_direction:  # which dividing by the count would not change
        return total
    return w.Div(total, w.Max(w.ReduceSum(w.Cast(is_real, to=_FLOAT), [1], keepdims=0), 1.0))


def _zero_padding(graph: Graph, settings: Postprocess, w: Writer) -> Processing:
    """Nothing then reads the masked tokens, so a target can leave them out."""
    masks = [x for x in graph.inputs if x.rank == 2 and "mask" in x.name.lower()]
    if len(masks) != 1:
        names = some(repr(x.name) for x in graph.inputs)
        raise OptionError(f"--skip-padding needs one input of [batch, tokens] with 'mask' in its name, among {names}")
    label, is_integer = masks[0].name.lower(), np.dtype(masks[0].dtype).kind in "iu"
    if "pad" in label or not (is_integer or label == "attention_mask"):
        raise OptionError(
            f"--skip-padding cannot tell which values of {masks[0].name!r} mark padding. It takes a mask of integers "
            "that has 1 for real tokens, with no 'pad' in its name."
        )
    named = (name for name in graph.outputs if settings.output in (None, name) and name not in graph.labels)
    by_token = {name: y for name in named if ((y := graph.outputs[name]).shape or ())[1:2] == shape_of(masks[0])[1:]}
    if not by_token:
        listed = some(f"{name!r} {_form(graph, name)}" for name in graph.outputs)
        raise OptionError(
            f"--skip-padding needs an output of [batch, tokens, ...], and the model's outputs are {listed}. "
            "Where none holds the masked tokens, they are skipped with no flag."
        )
    is_fixed = isinstance(shape_of(masks[0])[1], int)  # so a width may equal it by chance
    if is_fixed and not settings.output and (len(by_token) > 1 or any(y.rank == 2 for y in by_token.values())):
        listed = some(f"{name!r} {_form(graph, name)}" for name in by_token)
        raise OptionError(f"--skip-padding cannot tell which of {listed} hold tokens. Choose one with --head-output.")
    is_real, gives = w.Greater(_floats(w, masks[0]), 0.0), {}
    for name, y in by_token.items():
        spread = w.Unsqueeze(is_real, np.arange(2, len(shape_of(y)))) if shape_of(y)[2:] else is_real
        zero = w.Cast(0, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(y.dtype)))
        gives[name] = w.Where(spread, w.input(y.dtype), zero)
    return w.finish([masks[0].name, *by_token], gives)


def _packed(graph: Graph, settings: Postprocess, w: Writer) -> tuple[list[str], str, str, Dim]:
    """One output, whose shorter fixed axis holds a box, perhaps an objectness, and a score for each class."""
    name, y = _choose(
        graph, settings.output, "--boxes yolo needs floats of three axes", lambda _, shape: len(shape) == 3
    )
    fixed = [size if isinstance(size, int) else np.inf for size in shape_of(y)[1:]]
    first = 4 + (settings.boxes == "yolo-objectness")
    if fixed[0] == fixed[1] or min(fixed) <= first:
        raise OptionError(f"{name!r} is {list(shape_of(y))}, and neither axis is plainly a box with its scores")
    x = _floats(w, y) if fixed[0] < fixed[1] else w.Transpose(_floats(w, y), perm=[0, 2, 1])
    boxes, *objectness, scores = (
        w.Slice(x, [a], [b], [1]) for a, b in pairwise(dict.fromkeys([0, 4, first, min(fixed)]))
    )
    scores = w.Mul(scores, *objectness) if objectness else scores
    return [name], w.Transpose(boxes, perm=[0, 2, 1]), scores, int(min(fixed)) - first


def _separate(graph: Graph, settings: Postprocess, w: Writer) -> tuple[list[str], str, str, Dim]:
    subject = "--nms needs boxes of [batch, box, 4]"
    first, boxes = _choose(graph, settings.output, subject, lambda _, shape: len(shape) == 3 and shape[2] == 4)
    count, subject = shape_of(boxes)[1], "--nms needs one output of scores for each box"
    second, y = _choose(
        graph, None, subject, lambda name, shape: name != first and len(shape) in (2, 3) and shape[1:].count(count) == 1
    )
    corners, scores, shape = _floats(w, boxes), _floats(w, y), (*shape_of(y), 1)
    scores = (
        w.Unsqueeze(scores, [1])
        if y.rank == 2
        else w.Transpose(scores, perm=[0, 2, 1])
        if shape[1] == count
        else scores
    )
    return [first, second], corners, scores, shape[2] if shape[1] == count else shape[1]


def _detections(graph: Graph, settings: Postprocess, w: Writer) -> Processing:
    if settings.boxes not in BOX_FORMS:
        raise OptionError(f"--nms needs --boxes to be one of {', '.join(BOX_FORMS)}")
    reads, boxes, scores, count = (_packed if settings.boxes.startswith("yolo") else _separate)(graph, settings, w)
    if settings.boxes != "corners":
        centres, halves = w.Slice(boxes, [0], [2], [2]), w.Mul(w.Slice(boxes, [2], [4], [2]), 0.5)
        boxes = w.Concat(w.Sub(centres, halves), w.Add(centres, halves), axis=2)
    kept = w.NonMaxSuppression(
        boxes, scores, [settings.max_per_class], [float(settings.nms or 0)], [float(settings.min_score)]
    )
    classes = w.Gather(kept, 1, axis=1)
    labels, names = _named(w, settings, classes, count)
    results = {"boxes": w.GatherND(boxes, w.Gather(kept, [0, 2], axis=1)), "scores": w.GatherND(scores, kept)}
    return w.finish(
        reads, labels | results | {"classes": classes, "batch_indices": w.Gather(kept, 0, axis=1)}, labels=names
    )
