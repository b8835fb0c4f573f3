"""What `ilc serve` was asked for."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ilc.runtime.machine import usable_cores
from ilc.runtime.model import checked_threads

KEY_VARIABLE = "ILC_API_KEY"


@dataclass(frozen=True)
class Limits:
    request_bytes: int = 64 << 20
    response_bytes: int = 256 << 20
    rows: int = 100_000
    tokens: int = 300_000  # as many as OpenAI embeds in one request
    requests: int = 1024  # at once


@dataclass(frozen=True)
class Service:
    paths: Mapping[str, Path]  # by the model's name
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    address: str | None = None
    replicas: int = 1
    threads: int | None = None
    kv_memory: str | None = None
    max_batch: int = 32
    max_wait_ms: float | None = None
    limits: Limits = field(default_factory=Limits)
    key_digest: bytes | None = None  # so that the key itself never reaches a cluster

    @property
    def threads_each(self) -> int:
        """Of a replica. Other machines' cores are not ours to take unasked."""
        usual = 1 if self.address else max(1, usable_cores() // self.replicas)
        return checked_threads(usual if self.threads is None else self.threads)

    def authority(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()
