"""`ilc compile`."""

from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ilc import display
from ilc.cli import report
from ilc.cli.build import ENGINE_OPTIONS, self_check_option
from ilc.cli.project import read_defaults
from ilc.cli.terminal import (
    PATH,
    assignments,
    inputs_option,
    json_option,
    max_error_option,
    numbers,
    show,
    spinner,
    weights_option,
    with_options,
)
from ilc.cli.termination import tidy_termination
from ilc.runtime.machine import PLATFORMS

_IMAGE_OPTIONS = {
    "input": click.option("--image-input", "input", metavar="NAME", help="Which input takes the photo."),
    "resize": click.option(
        "--resize",
        metavar="SIDE|HxW",
        callback=numbers(int, "256 or 224x224"),
        help="Resize the shorter side, or both.",
    ),
    "crop": click.option(
        "--crop",
        metavar="SIDE|HxW",
        callback=numbers(int, "224 or 224x224"),
        help="The central part to keep.  [default: the model's size]",
    ),
    "interpolation": click.option("--interpolation", metavar="NAME", help="bilinear or bicubic.  [default: bilinear]"),
    "scale": click.option("--scale", type=float, help="What pixels are first multiplied by.  [default: 1/255]"),
    "mean": click.option(
        "--mean",
        metavar="R,G,B",
        callback=numbers(float, "0.485,0.456,0.406"),
        help="What is then subtracted from them.",
    ),
    "std": click.option(
        "--std", metavar="R,G,B", callback=numbers(float, "0.229,0.224,0.225"), help="What they are then divided by."
    ),
    "bgr": click.option("--bgr", is_flag=True, help="Reverse the channels first."),
}
_POSTPROCESS_OPTIONS = {
    "top_k": click.option("--top-k", type=int, metavar="K", help="Give the K likeliest classes."),
    "softmax": click.option(
        "--softmax/--no-softmax", default=None, help="Apply a softmax before --top-k.  [default: on for logits]"
    ),
    "sigmoid": click.option("--sigmoid", is_flag=True, help="Apply a sigmoid instead, or alone for a score."),
    "keep_output": click.option("--keep-output", is_flag=True, help="Also give the output that --top-k reads."),
    "labels": click.option("--labels", type=PATH, help="Names for the classes: a line each, or JSON."),
    "mean_pool": click.option("--mean-pool", is_flag=True, help="Give the normalized mean of the unmasked tokens."),
    "pooling": click.option("--pooling", metavar="NAME", help="The same by mean, cls, max or last."),
    "normalize": click.option(
        "--normalize/--no-normalize", default=None, help="Give that embedding a length of 1.  [default: on]"
    ),
    "skip_padding": click.option("--skip-padding", is_flag=True, help="Give zeros for masked tokens, and skip them."),
    "nms": click.option(
        "--nms", type=float, metavar="OVERLAP", help="Give the boxes that non-maximum suppression keeps."
    ),
    "boxes": click.option("--boxes", metavar="FORM", help="corners, centres, yolo or yolo-objectness."),
    "min_score": click.option("--min-score", type=float, help="The least score of a box.  [default: 0.25]"),
    "max_per_class": click.option(
        "--max-per-class", type=int, help="The most boxes of a class in an image.  [default: 100]"
    ),
    "head_output": click.option("--head-output", metavar="NAME", help="The output that is postprocessed."),
}


def _read_project(context: click.Context, parameter: click.Parameter, path: Path | None) -> None:
    context.default_map = read_defaults(context.command, path)


_SECTIONS: dict[str, list[Callable[..., Any]]] = {
    "Target and output": [
        click.option(
            "-t", "--target", multiple=True, default=["cpu"], help="Repeatable; see `ilc targets`.  [default: cpu]"
        ),
        click.option(
            "-o", "--output", type=PATH, help="The artifact, or a folder for several.  [default: <stem>.<target>.ilc]"
        ),
        json_option,
    ],
    "Folders": [
        click.option("--file", metavar="NAME", help="Which of its ONNX files.  [default: model.onnx, or the only one]"),
        click.option("--plain", is_flag=True, help="Take no settings from the files beside the model."),
    ],
    "Sizes and weights": [
        click.option(
            "--dim",
            "dims",
            multiple=True,
            metavar="NAME=MIN:TYPICAL:MAX",
            callback=assignments(":", "batch=1:8:32 or batch=4"),
            help="The range of a dynamic dimension, or one size to fix it.",
        ),
        click.option(
            "--shape",
            "shapes",
            multiple=True,
            metavar="INPUT=1x3x224x224",
            callback=assignments("xX,", "pixel_values=1x3x224x224"),
            help="Fix the shape of an input.",
        ),
        click.option("--freeze-defaults", is_flag=True, help="Treat the inputs that have default values as constants."),
        weights_option,
    ],
    "Quantization": [
        click.option(
            "--calib", "calibration", type=PATH, help="Real inputs: text, photos, sound, arrays, or saved statistics."
        ),
        click.option(
            "--calib-method",
            "calibration_method",
            metavar="NAME",
            help="least-error, percentile or max.  [default: least-error]",
        ),
        click.option(
            "--save-stats", "save_statistics", type=PATH, help="Save the calibration's statistics for other targets."
        ),
        click.option(
            "--keep-float", multiple=True, metavar="PATTERN", help="Leave the nodes with these names in float32."
        ),
    ],
    "Verification": [
        inputs_option,
        max_error_option,
        click.option("--verify/--no-verify", default=True, help="Check the artifact against the model.  [default: on]"),
        click.option("--require-verified", is_flag=True, help="Fail if the artifact could not be checked."),
        self_check_option,
    ],
    "CPU and WebAssembly": [
        click.option(
            "--cpu",
            multiple=True,
            metavar="ISA",
            help="Repeatable: avx512-vnni, avx512, avx2, neon-dot, neon, portable.  [default: best here, and avx2]",
        ),
        click.option(
            "--platform",
            multiple=True,
            metavar="NAME",
            help=f"Repeatable: {', '.join(PLATFORMS.values())}.  [default: this one]",
        ),
        click.option("--direct", is_flag=True, help="Compute convolutions without Winograd's algorithm."),
        click.option("--tune", is_flag=True, help="Time tiles and routines on this machine, and keep the fastest."),
        click.option("--threads", is_flag=True, help="For wasm: add a module for threads on shared memory."),
    ],
    "NVIDIA GPUs": [
        *ENGINE_OPTIONS.values(),
        click.option("--defer", is_flag=True, help="Store the finished graph, and leave the engine to `ilc build`."),
    ],
    "Text": [
        click.option(
            "--tokenizer", type=PATH, help="A tokenizer.json. An encoder takes text, and a decoder writes it."
        ),
        click.option("--max-length", type=int, metavar="TOKENS", help="Where an encoder's texts are truncated."),
        click.option(
            "--context",
            type=int,
            metavar="TOKENS",
            help="A decoder's longest text.  [default: the model's, up to 4096]",
        ),
        click.option(
            "--end-token",
            "end_tokens",
            multiple=True,
            metavar="TEXT",
            help="A token that ends a text.  [default: the usual ones]",
        ),
    ],
    "Image preprocessing": [
        click.option("--image", is_flag=True, help="Take uint8 photos in NHWC. Each flag of this group implies it."),
        *_IMAGE_OPTIONS.values(),
    ],
    "Sound": [
        click.option("--audio", "features", metavar="FEATURES", help="Take sound as waveform, normalized or log-mel."),
        click.option("--sample-rate", type=int, metavar="HZ", help="That the model takes or gives.  [default: 16000]"),
    ],
    "Postprocessing": [*_POSTPROCESS_OPTIONS.values()],
    "Settings, cache and debugging": [
        click.option(
            "--config",
            type=PATH,
            is_eager=True,
            expose_value=False,
            callback=_read_project,
            help="Take [tool.ilc] from this file, not from the nearest pyproject.toml.",
        ),
        click.option("--cache/--no-cache", default=True, help="Reuse an equal earlier build.  [default: on]"),
        click.option(
            "--cache-dir", type=PATH, help="The cache's folder.  [default: $ILC_CACHE_DIR, or the user's cache]"
        ),
        click.option("--dump", type=PATH, metavar="DIR", help="Write the graph after each pass, and the generated C."),
    ],
}


class _WithSections(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = filter(None, (each.get_help_record(ctx) for each in self.params if isinstance(each, click.Option)))
        for title, options in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(list(islice(records, len(options))))


@click.command("compile", cls=_WithSections)
@click.argument("model")
@with_options(chain.from_iterable(_SECTIONS.values()))
@click.pass_context
@tidy_termination()
def compile_command(
    context: click.Context, /, model: str, as_json: bool, target: list[str], cache_dir: Path | None, **options: Any
) -> None:
    """Compile an ONNX model to an artifact for each target, and check each against the model.

    MODEL is an .onnx file, or a folder or hf://OWNER/NAME[/FILE], whose own settings the flags override.

    \b
    Examples:
      ilc compile model.onnx
      ilc compile hf://Xenova/all-MiniLM-L6-v2 --target cpu-int8 --calib sentences.txt
      ilc compile model.onnx --target cpu-int8 --calib samples.npz
      ilc compile model.onnx --target trt-fp8 --dim batch=1:8:32
      ilc compile model.onnx --target cpu --target wasm -o build
      ilc compile model.onnx --platform linux-x86_64 --platform macos-arm64
      ilc compile decoder.onnx --target cpu-int4 --tokenizer tokenizer.json
    """
    from ilc.folders.locate import locate
    from ilc.pipeline.builds import build, for_each_target
    from ilc.pipeline.options import Options, given_options
    from ilc.processors.options import DECLINABLE

    # A project's settings may be meant for other targets than this command's.
    inherited = [name for name in options if context.get_parameter_source(name) == ParameterSource.DEFAULT_MAP]
    own = {
        name: options.pop(name) for name in ("cpu", "platform", "direct", "tune", "threads", "defer", *ENGINE_OPTIONS)
    }
    declined = {name: False for name in DECLINABLE if options[name] is False}
    image, postprocess = (
        given_options({name.removeprefix("head_"): options.pop(name) for name in names})
        for names in (_IMAGE_OPTIONS, _POSTPROCESS_OPTIONS)
    )
    is_image = options.pop("image") or bool(image)
    options |= {"preprocess": image if is_image else None, "postprocess": postprocess | declined or None}
    options["cache"] = options["cache"] and (cache_dir or True)
    options["audio"] = given_options({name: options.pop(name) for name in ("features", "sample_rate")}) or None
    folder = locate(model, options.pop("file"))
    path = folder.model if folder else Path(model)
    requests = for_each_target(path, target, Options(target=target[0], for_target=own, folder=folder, **options))
    with spinner() as progress:
        built = build(path, requests, progress, inherited)
    records = [{"path": str(each.path), "cached": each.cached, **each.manifest} for each in built]
    summaries = [report.summary(each.path, each.manifest, each.cached) for each in built]
    show(display.together(summaries), records if len(target) > 1 else records[0], as_json)
