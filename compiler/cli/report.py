"""What the commands print about an artifact, its outputs and the targets."""

import reprlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.filesize import decimal

from ilc.display import Row, kind_text, labelled, nodes_text, table
from ilc.runtime.generation.requests import PAGE_TOKENS
from ilc.runtime.manifest import Json
from ilc.runtime.signature import read_signature

_MOST_LISTED = 5
_LIKENESS = {"cosine": "cosine {:.5f}", "top1_agreement": "top-1 agreement {:.1%}"}
_SCALES = {
    "calibrated": "calibrated on {}",
    "imported": "with the model's own scales",
    "run-time": "uncalibrated: activations are scaled at run time",
    "uncalibrated": "uncalibrated: ranges come from generated inputs",
}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _check_text(check: dict[str, Any]) -> str:
    def number(key: str) -> str:
        return "other sizes or NaNs" if check[key] is None else f"{check[key]:.3g}"

    limit = "no limit on generated inputs" if check["limit"] is None else f"limit {check['limit']:.2g}"
    parts = [f"{number('error')} ({limit}, against {check['against']})"]
    parts += [words.format(check[key]) for key, words in _LIKENESS.items() if key in check]
    if "from_onnxruntime" in check:
        parts.append(f"ONNX Runtime answers differently ({number('from_onnxruntime')})")
    if "end_to_end" in check:
        parts.append(f"between discontinuities (from end to end, {number('end_to_end')})")
    if (part := check.get("worst_part")) and check["limit"] == part["limit"] and part["error"] > check["error"]:
        parts.append(f"{part['error']:.3g} in {part['where']}")
    return ", ".join(parts)


def _quantization_rows(account: dict[str, Any] | None, int16_share: float | None) -> list[Row]:
    if account is None:
        return []
    scales = _SCALES[account["scales"]].format(_counted(account["samples"], "sample"))
    if account["scales"] == "uncalibrated" and account["samples"]:
        scales = "uncalibrated: ranges come from --inputs, which the check uses too"
    middle = f" and int16 for {int16_share:.1%}" if int16_share and account["type"] != "int16" else ""
    by_reason: dict[str, list[str]] = defaultdict(list)
    for each in account["kept_float"]:
        by_reason[each["reason"]].append(each["name"])
    kept = []
    for reason, names in by_reason.items():
        is_long = len(names) > _MOST_LISTED and "budget" not in reason
        kept += [f"{name} ({reason})" for name in ([f"{names[0]} and {len(names) - 1} more"] if is_long else names)]
    sensitive = (
        f"{each['name']} ({'no match' if each['error'] is None else format(each['error'], '.2g')} alone)"
        for each in account["sensitive"]
    )
    return [
        ("precision", f"{account['type']} for {account['share']:.1%} of the weighted multiply-adds{middle}, {scales}"),
        *labelled(
            "in int16", (f"{name} (raised to meet the error budget)" for name in account.get("raised_to_int16", ()))
        ),
        *labelled("kept float", kept),
        *labelled("sensitive", sensitive),
    ]


def verification_rows(verification: dict[str, Any]) -> list[Row]:
    if verification["status"] == "not verified":
        rows: list[Row] = [("error", f"not verified: {verification['reason']}")]
        if (stand_in := verification.get("stand_in")) and stand_in["outputs"]:
            rows.append(("stand-in", "the same graph was built for this machine, and checked:"))
            rows += [("", line) for _, line in verification_rows(stand_in)]
        return rows
    checks = (f"{name}: {_check_text(check)}" for name, check in verification["outputs"].items())
    samples = _counted(len(verification["shapes"]), f"{verification['inputs']} sample")
    rows = [*labelled("error", checks), ("", f"{verification['status']} on {samples}")]
    if "same_source" in verification and (ran := verification.get("variants")):  # a build's summary lists them all
        rows.append(("", f"that is the code for {', '.join(ran)}; any other variant cannot run here"))
    if branches := verification.get("branches"):
        rows.append(("", "they take {reached} of the {total} branches of its Ifs".format(**branches)))
    if verification.get("shared_draws"):
        rows.append(("", "the model draws random numbers, so both sides were given the same ones"))
    if after := verification.get("postprocessing"):
        rows.append(("", f"those errors are before the postprocessing, which is {after['status']} separately"))
    if verification["status"] == "simulated" and not verification.get("engine"):
        rows.append(("", f"its graph ran on the CPU, and nothing ran on a GPU: {verification['reason']}"))
    return rows


def _needs(manifest: Json) -> Row:
    return "needs", ", ".join(x for value in manifest["requires"].values() for x in np.ravel(value))


def _engine_rows(manifest: Json) -> list[Row]:
    if "engine" not in manifest["details"]:
        fused = Counter(each["operator"] for each in manifest["details"].get("fused", ()))
        lines = [", ".join(f"{count} {name}" for name, count in fused.items())] * bool(fused)
        if unfused := manifest["details"].get("unfused_attention"):
            lines.append(f"WARNING: {_counted(unfused, 'attention layer')} could not be fused")
        return labelled("fused", lines)
    if (engine := manifest["details"]["engine"]) is None:
        return [("engine", "deferred: run `ilc build` on this artifact, on the GPU machine")]
    size = decimal(manifest["entries"]["model.engine"]["size"])
    lines = [f"{size}, built by {engine['builder']} {engine['version']}"]
    if shares := ", ".join(f"{share:.1%} in {name}" for name, share in engine["shares"].items()):
        lines.append(f"multiply-adds with weights, as TensorRT lists them: {shares}")
    if (attention := engine["attention"]) and attention["blocks"]:
        lines.append(f"{attention['fused']} of {_counted(attention['blocks'], 'attention layer')} fused")
    if (check := manifest["verification"].get("engine")) is not None:
        lines += [f"on this GPU, beside its own graph: {line}" for _, line in verification_rows(check)]
    return labelled("engine", lines) + labelled("WARNING", engine["warnings"])


def _profile_rows(manifest: Json) -> list[Row]:
    profiles = manifest["details"].get("profiles", [])
    lines = (", ".join("{}={min}:{typical}:{max}".format(name, **x) for name, x in each.items()) for each in profiles)
    return labelled("profiles", lines) if profiles[1:] else []


def _variant_rows(manifest: Json) -> list[Row]:
    ran, variants = manifest["verification"].get("variants", ()), manifest["programs"]["main"]["variants"]

    def line(variant: Json) -> str:
        unchecked = "has not run, and checks itself as it loads" if variant["has_self_check"] else "has not run"
        return f"{variant['name']}: {'checked against the source' if variant['name'] in ran else unchecked}"

    return labelled("variants", map(line, variants)) if variants[1:] else []


def _self_check_rows(manifest: Json) -> list[Row]:
    if not (record := manifest.get("self_check")):
        return []
    demands = (
        f"{name} within {y['limit']:.2g}" if y["limit"] else f"{name} {'correlated' if y['correlation'] else 'finite'}"
        for name, y in record["outputs"].items()
    )
    verdict = f"must give {', '.join(demands)}" if record["outputs"] else "rounding could change all of its outputs"
    return [("self-check", f"each load runs one generated input, and {verdict}")]


def _processor_rows(manifest: Json) -> list[Row]:
    folder, processor = manifest["source"].get("folder"), manifest["processor"] or {}
    taken = (f"{file}: {', '.join(what)}" for file, what in folder["taken"].items()) if folder else ()
    rows = labelled("from", [f"{folder['file']}: the model", *taken] if folder else [])
    if text := processor.get("text"):
        prompt = f", after the prompt {text['prompt']!r}" * bool(text["prompt"])
        rows.append(("text", f"truncated to {text['max_length']} tokens{prompt}"))
    if audio := processor.get("audio"):
        features, seconds = manifest["options"]["audio"]["features"], audio["most_seconds"]
        rows.append(("sound", f"up to {seconds:g} s, resampled to {audio['sample_rate']} Hz, as {features}"))
    return rows + [("sound", f"{processor.get('sample_rate')} Hz")] * ("sample_rate" in processor)


def _summary_rows(path: Path, manifest: Json) -> list[Row]:
    source, details, cpu = manifest["source"], manifest["details"], manifest["options"].get("cpu")
    cpu = (
        f"{len(variants)} variants"
        if (variants := manifest["programs"]["main"]["variants"])[1:]
        else manifest["variant"] or cpu
    )
    stages = [
        _counted(source["nodes"], "node"),
        f"{manifest['passes'][-1]['nodes'] if manifest['passes'] else source['nodes']} after passes",
    ]
    if "kernels" in details:
        stages.append(_counted(sum(not each.get("profile") for each in details["kernels"]), "kernel"))
    rows: list[Row] = [
        ("artifact", path),
        ("target", manifest["target"] + (f" ({cpu})" if cpu else "")),
        ("graph", " -> ".join(stages)),
        ("size", f"{decimal(path.stat().st_size)} (source {decimal(source['size'])})"),
    ]
    if "arena_bytes" in details:
        sizes = ", ".join(f"{name}={size}" for name, size in details["arena_at"].items())
        rows.append(("arena", decimal(details["arena_bytes"]) + (f" at {sizes}" if sizes else "")))
    if padding := details.get("padding"):
        masks, gemms = ", ".join(padding["masks"]), _counted(padding["gemms"], "GEMM")
        rows.append(("padding", f"{gemms} skip the tokens that {masks} hides"))
    elif "skip_padding" in (manifest["options"].get("postprocess") or {}):
        rows.append(("padding", "WARNING: it is zero in the outputs, but is still computed: see docs/padding.md"))
    if decoder := details.get("decoder"):
        ends = ", ".join(decoder["end_tokens"]) or "no token: name one with --end-token"
        each = decimal(decoder["page_bytes"] // PAGE_TOKENS)
        rows.append(("decoder", f"a context of {decoder['context']} tokens, with {each} of cache each; ends at {ends}"))
        rows += [("", f"after an encoder, {source['file']}")] if (source := decoder.get("source")) else []
        rows += [("", f"the context ends there because then {decoder['context_limit']}")] * bool(
            decoder["context_limit"]
        )
    if "model.wasm" in (entries := manifest["entries"]):
        files = (f"{name} {decimal(entries[name]['size'])}" for name in ("model.wasm", "model.mjs", "weights.bin"))
        rows.append(("download", ", ".join(files)))
    rows += _processor_rows(manifest)
    for stage in ("preprocess", "postprocess"):
        if (settings := manifest["options"].get(stage)) is not None:
            shown = (f"{key}={len(value) if key == 'labels' else value}" for key, value in settings.items())
            rows.append((stage, ", ".join(shown) or "uint8 photos"))
    rows += _engine_rows(manifest) + _profile_rows(manifest)
    if "gpus" in manifest["requires"] and manifest["requires"]["packages"]:
        rows.append(_needs(manifest))
    rows += _quantization_rows(manifest.get("quantization"), details.get("int16", {}).get("share"))
    rows += verification_rows(manifest["verification"]) + _variant_rows(manifest) + _self_check_rows(manifest)
    return rows + labelled("note", manifest["notes"])


def summary(path: Path, manifest: Json, cached: bool = False) -> RenderableType:
    return table(_summary_rows(path, manifest) + [("cache", "an equal earlier build was reused")] * cached)


def results(outputs: Mapping[str, Any]) -> RenderableType:
    def row(name: str, value: Any) -> Row:
        if not isinstance(value, np.ndarray):
            return name, type(value).__name__, reprlib.repr(value)
        return name, f"{value.dtype}{list(value.shape)}", np.array2string(value.ravel(), 1000, 4, threshold=10)

    return table(starmap(row, outputs.items()), ("output", "type", "values"))


def inspection(path: Path, manifest: Json, list_kernels: bool) -> RenderableType:
    signature, kernels = read_signature(manifest), manifest["details"].get("kernels", [])
    ranges = (
        f"{name}: {limits.min} to {limits.max}" + (f", typically {limits.typical}" if limits.typical else "")
        for name, limits in signature.dimensions.items()
    )
    rows = [
        *_summary_rows(path, manifest),
        *labelled("inputs", (f"{s.name}: {s.type_text}{' (optional)' * s.optional}" for s in signature.inputs)),
        *labelled("outputs", (f"{s.name}: {s.type_text}" for s in signature.outputs)),
        *labelled("dimensions", ranges),
        *[_needs(manifest)] * ("gpus" not in manifest["requires"]),
        ("source", f"{manifest['source']['name']}, sha256 {manifest['source']['sha256'][:16]}"),
        ("tools", ", ".join(f"{name} {version}" for name, version in manifest["tools"].items())),
        *labelled(
            "kernels", (f"{n} {kind_text(kind)}" for kind, n in Counter(kernel["kind"] for kernel in kernels).items())
        ),
    ]
    changes = [(each["name"], each["changes"], each["nodes"]) for each in manifest["passes"] if each["changes"]]
    parts: list[RenderableType] = [table(rows)]
    if changes:
        parts += ["", table(changes, ("pass", "changes", "nodes left"))]
    if kernels and (list_kernels or "engine" in manifest["details"]):
        fields = ["precision"] * ("precision" in kernels[0]) + ["profile"] * any(
            each.get("profile") for each in kernels
        )
        listed = (
            (number, kind_text(each["kind"]), *map(each.get, fields), nodes_text(each, list_kernels))
            for number, each in enumerate(kernels)
        )
        parts += ["", table(listed, ("kernel", "kind", *fields, "nodes"))]
    return Group(*parts)


def targets(found: list[dict[str, Any]]) -> RenderableType:
    """Each problem is spelled out once, below the table."""
    problems = list(dict.fromkeys(each[key] for each in found for key in ("problem", "run_problem") if each[key]))

    def cell(problem: str | None, *details: str) -> str:
        return f"no ({problems.index(problem) + 1})" if problem else ", ".join(["yes", *details])

    rows = (
        (
            each["name"],
            cell(each["problem"], *(x for value in each["defaults"].values() for x in np.ravel(value))),
            cell(each["run_problem"]),
            each["summary"],
        )
        for each in found
    )
    notes = table((f"({number})", problem) for number, problem in enumerate(problems, 1))
    return Group(table(rows, ("target", "builds here", "runs here", "what it is")), "", notes)
