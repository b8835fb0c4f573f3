"""A typical call as a Chrome trace, for chrome://tracing and Perfetto. Each span has its mean length."""

import json
from typing import Any


def trace_text(found: dict[str, Any]) -> str:
    layers, host, events = found["layers_ms"], found["host_ms"], []

    def span(name: str, layer: str, start: float, ms: float, details: object = None) -> float:
        if ms:
            place = {"ph": "X", "pid": 1, "tid": 1, "ts": start * 1e3, "dur": ms * 1e3}
            events.append({"name": name, "cat": layer, **place, "args": details or {}})
        return start + ms

    span(f"{found['path']} on {found['target']}", "call", 0, sum(layers.values()))
    now = 0.0
    for stage in (name for name in host if name != "postprocess"):
        now = span(stage, "host", now, host[stage])
    now = span("runtime", "runtime", now, layers["runtime"])
    for kernel in found["kernels"]:
        now = span(
            f"{kernel['kind']} {kernel['nodes'][0] if kernel['nodes'] else ''}", "compute", now, kernel["ms"], kernel
        )
    span("postprocess", "host", now, host["postprocess"])
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
