"""`ilc build`: makes the engine of a deferred artifact, or a new one for another GPU or release of TensorRT."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ilc.checking.gpu_checks import check_on_this_gpu
from ilc.checking.probes import with_self_check
from ilc.checking.stored_graph import stored_source
from ilc.passes.onnx_io.load import load_graph
from ilc.pipeline.builds import Artifact
from ilc.pipeline.manifest import recorded_settings
from ilc.pipeline.options import Progress, given_options
from ilc.pipeline.prepare import step
from ilc.runtime import artifact
from ilc.runtime.errors import OptionError
from ilc.runtime.manifest import FORMAT_VERSION, flattened
from ilc.targets.registry import find_target
from ilc.writing import rebuilt, write_artifact

_KEPT = ("compatibility", "profile", "values", "workspace")


def build_engine(
    path: Path, output: Path, given: Mapping[str, Any], verify: bool, self_check: bool, progress: Progress
) -> Artifact:
    archive = artifact.read(path)
    manifest = archive.manifest
    with artifact.reading(path):
        if archive.runtime != "tensorrt":
            raise OptionError(f"{path} is for the target {manifest.target}, which has no engine to build")
        # A finished engine is rebuilt because its builder or its GPUs no longer suit.
        kept = (*_KEPT, "builder", "gpu") if archive.details["engine"] is None else _KEPT
        earlier = {key: manifest.options.get(key) for key in kept}
    target = find_target(manifest.target)
    settings = target.settings(given_options(earlier) | given_options(given))
    with stored_source(archive) as source, step("building the engine", progress):
        graph = load_graph(source, trust_labels=True)
        graph.dimensions, graph.origins = dict(archive.signature.dimensions), archive.details.get("origins", {})
        lowered = target.lower(graph, settings)
    changes = {"requires": dict(lowered.requires), "details": dict(lowered.details), "self_check": None}
    manifest = replace(manifest, options=manifest.options | recorded_settings(settings))
    archive, check = (
        rebuilt(replace(archive, path=output, manifest=manifest), lowered.entries, **changes),
        None,
    )
    if self_check and manifest.options.get("self_check", True):
        with step("making the self-check", progress):
            archive = with_self_check(archive)
    if verify:
        with step("checking the engine against its graph", progress):
            check = check_on_this_gpu(archive, each_profile=True)
    # What was found about the graph still holds. What was found about an earlier engine does not.
    verification = (manifest.verification or {}) | {"engine": check and check.as_json()}
    if verification["status"] in ("verified", "measured"):
        verification |= {
            "status": "not verified",
            "reason": "the engine was rebuilt; check it with `ilc verify`",
            "outputs": {},
        }
    manifest = replace(archive.manifest, verification=verification, format_version=FORMAT_VERSION)
    with step("writing the artifact", progress):
        write_artifact(output, replace(archive, manifest=manifest))
    return Artifact(output, flattened(manifest))
