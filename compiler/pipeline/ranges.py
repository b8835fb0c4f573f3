"""Gives each dynamic dimension a range, for the targets that plan their memory for the largest input."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ilc.checking.oracles import RUNTIME, Oracle, Refusal, oracles
from ilc.data import samples
from ilc.data.sample_sizes import repair
from ilc.passes.ir.graph import Graph, Mark
from ilc.passes.ir.sizes import leaves
from ilc.passes.onnx_io.signature import signature_of
from ilc.passes.onnx_io.source import Source
from ilc.runtime.errors import OptionError, some
from ilc.runtime.signature import Dimension, Signature

_BATCH, _LENGTH = Dimension(1, 8, 32), Dimension(1, 128, 512)
# Before compiled preprocessing. Only photos of one size can share a batch, and a phone's have 4,032 pixels a side.
_PHOTO_BATCH, _PHOTO_SIDE = Dimension(1, 1, 4), Dimension(1, 512, 4096)
_LONGEST_TRIED = 4100  # just past the common tables. Attention takes gigabytes from here on


def choose_ranges(source: Source, graph: Graph, screen: Callable[[dict[str, Dimension]], None]) -> list[str]:
    """Sets the ranges that the user has not, and returns notes that say so.

    `screen` gets the least sizes that the source takes, since finding the largest can take minutes.
    """
    signature = signature_of(graph)
    guesses = {name: _guess(graph, name, signature) for name, each in graph.dimensions.items() if each.typical is None}
    guesses |= {name: guess for name, guess in _for_photos(source, graph, signature).items() if name in guesses}
    if unclear := [name for name, guess in guesses.items() if guess is None]:
        flags = some((f"--dim {name}=MIN:TYPICAL:MAX" for name in unclear), " ")
        raise OptionError(
            f"an engine needs a range for each dynamic dimension, and there is no usual one for {some(unclear)}. "
            f"Pass {flags}, or fix an input's shape with --shape."
        )
    graph.dimensions = graph.dimensions | {name: guess for name, guess in guesses.items() if guess}
    runs = partial(_runs, graph, oracles(source)[RUNTIME])
    lengths = {name: _length_label(graph, name) for name, guess in guesses.items() if guess is _LENGTH}
    shortest = {label: _shortest(partial(runs, label)) for label in dict.fromkeys(lengths.values())}
    if lengths and all(shortest.values()):
        least = {name: shortest.get(lengths.get(name, "")) or x.min for name, x in graph.dimensions.items()}
        screen({name: Dimension(size, size, size) for name, size in least.items()})
    accepted = {label: _accepted_lengths(partial(runs, label), least) for label, least in shortest.items() if least}
    graph.dimensions |= {name: accepted.get(label, _LENGTH) for name, label in lengths.items()}
    for corner in ("min", "typical", "max"):
        sizes = {name: getattr(limits, corner) for name, limits in graph.dimensions.items()}
        for need in (need for need in graph.requirements() if not need.holds(sizes)):
            names = sorted({leaf.label for leaf in leaves(need.left) | leaves(need.right)})
            raise OptionError(
                f"the model does not run at {', '.join(f'{name}={sizes[name]}' for name in names) or 'any size'}: "
                f"{need.node} cannot meet its need for the {need.subject}. Set ranges that it takes with --dim."
            )
    for name, limits in graph.dimensions.items():
        # A GPU reads past a table of positions without an error, so only running the source can tell.
        longest = min(limits.max, _LONGEST_TRIED)
        is_given = name not in guesses and _guess(graph, name, signature) is _LENGTH and limits.min < longest
        if is_given and not runs(name, longest) and runs(name, limits.min):
            most = _longest(partial(runs, name), limits.min, longest)
            raise OptionError(f"the model does not run at {name}={longest}; lower the --dim to {most} or less")
    chosen = ((name, graph.dimensions[name]) for name in guesses)
    flags = " ".join(f"--dim {name}={each.min}:{each.typical}:{each.max}" for name, each in chosen)
    return [f"ranges were chosen as if by {flags}"] if guesses else []


def _for_photos(source: Source, graph: Graph, signature: Signature) -> dict[str, Dimension]:
    """If they are resized to one size, so that the rest of the model does not grow with them."""
    photos = (spec for spec in signature.inputs if source.before and spec.name in source.before.reads)
    batch, *sides = next((spec.shape or () for spec in photos), [None])[:3]
    inside = (x for node in graph.nodes if Mark.PREPOST not in node.marks for x in node.inputs if x is not None)
    if not sides or any(leaf.label in sides for x in inside for size in x.shape or () for leaf in leaves(size)):
        return {}
    return {str(batch): _PHOTO_BATCH} | dict.fromkeys(map(str, sides), _PHOTO_SIDE)


def _is_length(label: str) -> bool:
    return bool(re.search("seq|time|token", label, re.IGNORECASE))


def _length_label(graph: Graph, name: str) -> str:
    """Lengths that were split from one label go together, since a branch may need them to be equal."""
    return label if _is_length(label := graph.origins.get(name, name)) else name


def _is_signal(graph: Graph, name: str) -> bool:
    """Whether filters slide along the input. Its length is then in samples or frames, whatever it is called."""
    x = next(x for x in graph.inputs if x.name == name)
    return any(
        node.kind in ("Conv", "DFT", "STFT") for node, _ in samples.readers(x, also=("Div", "Mul", "Pad", "Sub"))
    )


def _guess(graph: Graph, name: str, signature: Signature) -> Dimension | None:
    """A batch leads its inputs, and a sequence follows it in token ids or features. Images and sound vary too much."""
    places = [(spec, axis) for spec in signature.inputs for axis, size in enumerate(spec.shape or ()) if size == name]
    if any(axis and axis + 1 == len(spec.shape or ()) and _is_signal(graph, spec.name) for spec, axis in places):
        return None
    if _is_length(_length_label(graph, name)):
        return _LENGTH
    if "batch" in name.lower() or all(axis == 0 for _, axis in places):
        return _BATCH
    for spec, axis in places:
        shape = spec.shape or ()
        if axis == 1 and (
            (len(shape) == 2 and "float" not in spec.dtype) or (len(shape) == 3 and isinstance(shape[2], int))
        ):
            return _LENGTH
    return None


def _runs(graph: Graph, source: Oracle, name: str, size: int) -> bool:
    """With the other dimensions at their least."""
    signature, sizes = signature_of(graph), {label: each.min for label, each in graph.dimensions.items()}
    sizes |= {label: size for label in (name, *sizes) if _length_label(graph, label) == _length_label(graph, name)}
    for need in graph.requirements():
        repair(need, sizes)
    if (
        samples.obstacle(signature)
        or sizes[name] != size
        or not all(need.holds(sizes) for need in graph.requirements())
    ):
        return False
    try:
        return bool(source(samples.make_feeds(graph, signature, sizes, "signed")))
    except Refusal:
        return False


def _longest(runs: Callable[[int], bool], works: int, fails: int) -> int:
    return bisect_left(range(fails), True, lo=works, key=lambda length: not runs(length)) - 1


def _shortest(runs: Callable[[int], bool]) -> int | None:
    works = next(filter(runs, (2**power for power in range(10))), None)
    return works and bisect_left(range(works), True, lo=works // 2 + 1, key=runs)


def _accepted_lengths(runs: Callable[[int], bool], least: int) -> Dimension:
    most = _LENGTH.max if runs(_LENGTH.max) else _longest(runs, least, _LENGTH.max)
    return replace(_LENGTH, min=least, typical=max(least, min(_LENGTH.typical or most, most)), max=most)
