"""What a profile's figures say: what bounds the call, and what would help."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ilc.measure.kernels import Kernel
from ilc.measure.reports.summaries import duration, is_image_preprocessing
from ilc.measure.subjects import ONNX_FILE

# A smaller gain is within the noise of a shared machine.
_WORTH_BATCHING = 1.2
_LARGE_SHARE = 0.1
_FLOAT_TARGETS = {"cpu": "cpu-int16", "wasm": "wasm-int16", "ort-cpu": "cpu-int8", ONNX_FILE: "cpu-int8"}
_FLOAT_TARGETS |= {"cpu-int16": "cpu-int8", "wasm-int16": "wasm-int8"}
_FLOAT_TARGETS |= {"trt": "trt-fp16", "trt-fp16": "trt-fp8", "trt-bf16": "trt-fp8"}
_FLOAT_TARGETS |= {"cuda": "cuda-fp16", "cuda-fp16": "trt-fp8"}


@dataclass(frozen=True)
class Verdict:
    bound: str  # "compute", "memory", "overhead", "host", or "kernels" where they have no ceilings
    port_gain: float  # the most of the latency that a port out of Python could recover
    batching_gain: float | None  # in throughput, at the best batch size that was tried
    batching_helps: bool | None
    summary: str
    advice: list[str]


def draw_verdict(
    target: str,
    layers: Mapping[str, float],
    host: Mapping[str, float],
    kernels: Sequence[Kernel],
    batches: Sequence[Mapping[str, Any]],
) -> Verdict:
    total, own_code = sum(layers.values()), sum(host.values()) - host["binding"]
    stages = [name for name in host if name not in ("preprocess", "binding", "postprocess")]  # which are native code
    shares = {limit: sum(k.ms for k in kernels if k.limit == limit) / total for limit in ("compute", "memory")}
    candidates = {"host": own_code, "overhead": layers["runtime"] + host["binding"], "kernels": layers["compute"]}
    bound = max(candidates, key=candidates.__getitem__)
    if bound == "kernels" and sum(shares.values()) >= layers["compute"] / total / 2:
        bound = max(shares, key=shares.__getitem__)

    def call_ms(row: Mapping[str, Any]) -> float:
        """The user's own code is taken to cost as much for each item as it does now."""
        return float(row["p50_ms"] + own_code * (row["batch"] or 1) / (batches[0]["batch"] or 1))

    best = min(batches, key=lambda row: call_ms(row) / (row["batch"] or 1))
    gain = call_ms(batches[0]) / call_ms(best) * best["batch"] / batches[0]["batch"] if batches[1:] else None
    helps, port = (
        None if gain is None else gain >= _WORTH_BATCHING,
        (layers["host"] - sum(map(host.__getitem__, stages))) / total,
    )

    causes = {
        "host": f"{'the stages around the model' if stages else 'your own preprocessing and postprocessing'}, which "
        f"take {own_code / total:.0%}",
        "overhead": f"per-call overhead: its kernels take only {layers['compute'] / total:.0%}",
        "compute": f"compute: {shares['compute']:.0%} is in kernels that arithmetic limits",
        "memory": f"memory: {shares['memory']:.0%} is in kernels that bandwidth limits",
        "kernels": f"its kernels, which take {layers['compute'] / total:.0%}",
    }
    sentences = [f"The call is bound by {causes[bound]}.", f"A port out of Python could recover at most {port:.1%}."]
    if gain is None:
        sentences.append("No larger batch could be tried.")
    elif helps:
        sentences.append(f"Batching helps: a batch of {best['batch']} gives {gain:.1f} times the throughput.")
    else:
        sentences.append(f"Batching does not help, up to a batch of {batches[-1]['batch']}.")

    advice = []
    if host["preprocess"] / total >= _LARGE_SHARE:
        advice.append(f"Preprocessing takes {host['preprocess'] / total:.0%}. Try --image, --tokenizer or --audio.")
    if host["postprocess"] / total >= _LARGE_SHARE:
        share = host["postprocess"] / total
        advice.append(f"Postprocessing takes {share:.0%}. It may compile in, with --top-k, --mean-pool or --nms.")
    if host.get("decode", 0) / total >= _LARGE_SHARE:
        advice.append(f"Decoding the file takes {host['decode'] / total:.0%}. Store it smaller, or decode it ahead.")
    if (prepost := sum(k.ms for k in kernels if is_image_preprocessing(k.nodes)) / total) >= _LARGE_SHARE:
        advice.append(f"The compiled preprocessing takes {prepost:.0%}. Decode the photos at a smaller size.")
    if helps and any(kernel.kind == "paged attention" for kernel in kernels):
        advice.append(f"Keep {best['batch']} requests open, if each token can take {duration(call_ms(best))}.")
    elif helps:
        advice.append(f"Send {best['batch']} items in a call, if they can wait {duration(call_ms(best))} for it.")
    if target in (ONNX_FILE, "ort-cpu"):
        advice.append(
            "Compile with --target cpu, which fuses the nodes and has no dispatch, and compare with `ilc bench`."
        )
    elif bound == "overhead" and target.startswith(("cpu", "wasm")):
        caller = "C" if target.startswith("cpu") else "JavaScript"
        advice.append(
            f"Call it from {caller}, through `ilc export`, to be rid of the {host['binding'] / total:.0%} in Python."
        )
    elif bound == "overhead":
        advice.append("Keep inputs and outputs on the GPU, and load with cuda_graphs=True.")
    if bound in ("compute", "memory", "kernels") and target in _FLOAT_TARGETS:
        advice.append(f"Try --target {_FLOAT_TARGETS[target]}: fewer bits cost less arithmetic and less traffic.")
    if bound in ("compute", "memory", "kernels"):
        slack = max(kernels, key=lambda k: k.ms * (1 - (k.ceiling_share or 0)))
        if slack.ms * (1 - (slack.ceiling_share or 0)) / total >= _LARGE_SHARE:
            reach = f", at {slack.ceiling_share:.0%} of its ceiling" if slack.ceiling_share else ""
            advice.append(f"Look at {slack.nodes[0]!r}: that one kernel takes {slack.ms / total:.0%}{reach}.")
        advice.append("A further gain needs a smaller model, smaller inputs, or more hardware.")
    return Verdict(bound, port, gain, helps, " ".join(sentences), advice)
