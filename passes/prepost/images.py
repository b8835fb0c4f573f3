"""From uint8 photos, in NHWC and of any size, to what an image model takes. It resamples as Pillow does."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ilc.passes.ir.graph import Names
from ilc.passes.onnx_io.source import Processing
from ilc.passes.prepost.writer import Writer
from ilc.runtime.errors import OptionError

_FLOAT = TensorProto.FLOAT
_REACH = {"bilinear": 1, "bicubic": 2}
_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class Image:
    input: str | None = None
    resize: tuple[int, ...] = ()  # the shorter side, or the height and the width
    crop: tuple[int, ...] = ()
    interpolation: str = "bilinear"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    bgr: bool = False


def _choose_input(graph: onnx.GraphProto, name: str | None) -> onnx.ValueInfoProto:
    weights = {each.name for each in graph.initializer}
    inputs: list[onnx.ValueInfoProto] = [info for info in graph.input if info.name not in weights]
    fitting = [info for info in inputs if len(info.type.tensor_type.shape.dim) == 4 and name in (None, info.name)]
    if len(fitting) != 1:
        names = [info.name for info in inputs]
        raise OptionError(f"--image needs one input of four axes; choose it from {names} with --image-input")
    return fitting[0]


def _channels_of_filters(graph: onnx.GraphProto, name: str) -> int | None:
    convolutions = (node for node in graph.node if node.op_type == "Conv" and node.input[0] == name)
    filters = {node.input[1] for node in convolutions if all(x.name != "group" or x.i == 1 for x in node.attribute)}
    return next((each.dims[1] for each in graph.initializer if each.name in filters), None)


def preprocessing(graph: onnx.GraphProto, image: Image) -> Processing:
    info = _choose_input(graph, image.input)
    dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
    batch, *rest = (x.dim_value if x.dim_value > 0 else x.dim_param or "?" for x in info.type.tensor_type.shape.dim)
    if not {rest[0], rest[-1]} & {*_CHANNELS} and "channel" in str(rest[0]):  # as Optimum leaves it
        rest[0] = _channels_of_filters(graph, info.name) or (len(image.mean) if image.mean[1:] else 3)
    is_first = rest[0] in _CHANNELS
    if "float" not in dtype.name or is_first == (rest[-1] in _CHANNELS):
        raise OptionError(
            f"--image needs floats with 1, 3 or 4 channels, first or last, and {info.name!r} is {dtype}{[batch, *rest]}"
        )
    channels, plane = (rest[0], rest[1:]) if is_first else (rest[-1], rest[:-1])
    fixed = tuple(plane) if all(isinstance(size, int) for size in plane) else None
    crop = (image.crop * 2)[:2] or fixed or (image.resize if image.resize[1:] else ())
    resize = image.resize or (() if image.crop else fixed or ())
    _check(image, channels, plane, resize, crop)

    names, w = Names([x.dim_param for each in graph.input for x in each.type.tensor_type.shape.dim]), Writer("image")
    sides = [
        size if isinstance(size, int) and not crop else names.fresh(name)
        for size, name in zip(plane, ("height", "width"), strict=True)
    ]
    x = w.input(np.uint8, [batch, *sides, channels])
    old = [w.Gather(w.Shape(x), axis) for axis in (1, 2)]
    new: Any = resize or old
    if len(resize) == 1:
        new = [w.Max(w.Div(w.Mul(side, resize[0]), w.Max(w.Min(*old), 1)), resize[0]) for side in old]
    x = w.Cast(x, to=_FLOAT)
    for axis in (0, 1) if resize or crop else ():
        length = crop[axis] if crop else new[axis]
        places = w.Add(w.Range(0, length, 1), w.Div(w.Sub(new[axis], length), 2))
        if not resize:  # a photo that is too small must fail, and an index past the end does
            rows = w.Where(w.Less(old[axis], length), old[axis], places)
            x = w.Gather(x, rows, axis=1 + axis, name=f"the photo must be as large as the crop, on axis {1 + axis}")
            continue
        # Along the rows each time, so that whole rows are added up.
        x = w.Transpose(_resample(w, x, places, old[axis], new[axis], _REACH[image.interpolation]), perm=[0, 2, 1, 3])
    if image.bgr:
        x = w.Gather(x, [2, 1, 0], axis=3)
    std = np.array(image.std, float)
    x = w.Add(w.Mul(x, image.scale / std), -np.array(image.mean, float) / std)
    x = w.Cast(w.Transpose(x, perm=[0, 3, 1, 2]) if is_first else x, to=info.type.tensor_type.elem_type)
    return w.finish([info.name], {info.name: x})


def _check(image: Image, channels: Any, plane: list[Any], resize: tuple[Any, ...], crop: tuple[Any, ...]) -> None:
    if image.interpolation not in _REACH:
        raise OptionError(f"there is no interpolation {image.interpolation!r}; choose from {', '.join(_REACH)}")
    if {len(image.mean), len(image.std)} - {1, channels} or 0 in image.std:
        raise OptionError(
            f"--mean and --std take one number, or one for each of the {channels} channels, and no std is 0"
        )
    if image.bgr and channels != 3:
        raise OptionError(f"--bgr needs 3 channels, and the model takes {channels}")
    if max(*image.mean, *(each for each in image.std if each != 1), 0) > 1.001 * 255 * image.scale:
        raise OptionError(
            f"--mean and --std apply to pixels of 0 to {255 * image.scale:g}; for 0 to 255, pass --scale 1"
        )
    wanted = zip(plane, crop or ([None] * 2 if resize else plane), strict=True)
    if any(isinstance(size, int) and size != found for size, found in wanted):
        raise OptionError(f"the model takes images of {plane}, which --resize and --crop do not give")
    if resize and any(side < length for side, length in zip((resize * 2)[:2], crop, strict=False)):
        raise OptionError(f"a crop of {list(crop)} does not fit in an image that is resized to {list(resize)}")


def _resample(w: Writer, x: str, places: str, old: Any, new: Any, reach: int) -> Any:
    """These rows of x once it has `new` in all. Positions are whole numbers until the weights, so they are exact."""
    # In units of 1 / (2 * new) source rows. Shrinking stretches the filter.
    unit, stretch = w.Mul(new, 2), w.Mul(w.Max(old, new), 2)
    centres, radius = w.Unsqueeze(w.Mul(w.Add(w.Mul(places, 2), 1), old), [1]), w.Mul(stretch, reach)
    first = w.Div(w.Max(w.Add(w.Sub(centres, radius), new), 0), unit)
    taps = w.Add(first, w.Range(0, w.Div(w.Add(w.Mul(radius, 2), w.Sub(unit, 1)), unit), 1))
    gaps = w.Abs(w.Sub(w.Add(w.Mul(taps, unit), new), centres))
    d = w.Div(w.Cast(gaps, to=_FLOAT), w.Cast(stretch, to=_FLOAT))
    if reach == 1:
        weights = w.Relu(w.Sub(1.0, d))
    else:
        near = w.Add(w.Mul(w.Mul(w.Sub(w.Mul(d, 1.5), 2.5), d), d), 1.0)
        rest = w.Relu(w.Sub(2.0, d))
        weights = w.Where(w.Less(gaps, stretch), near, w.Mul(w.Mul(w.Mul(rest, rest), w.Sub(1.0, d)), 0.5))
    weights = w.Where(w.Less(taps, old), weights, 0.0)
    weights = w.Unsqueeze(w.Div(weights, w.ReduceSum(weights, [1])), [2, 3])
    rows = w.ReduceSum(w.Mul(w.Gather(x, w.Min(taps, w.Sub(old, 1)), axis=1), weights), [2], keepdims=0)
    return rows if reach == 1 else w.Clip(rows, 0.0, 255.0)
