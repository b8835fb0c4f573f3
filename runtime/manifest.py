"""The manifest: what an artifact holds, and how it was built. docs/artifact-format.md describes each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from .machine import is_for_this_platform, shortfall
from .signature import Signature, read_signature, signature_json

FORMAT_VERSION = 2
MAIN = "main"  # the program that callers run. Its runner may call the others

Json = dict[str, Any]


@dataclass(frozen=True)
class Variant:
    """A program's code for one kind of machine."""

    requires: Json
    details: Json  # the target's own
    files: Mapping[str, str]  # from the name that the runner knows to the entry, which variants may share
    self_check: Json | None = None
    name: str | None = None  # if a target has several


@dataclass(frozen=True)
class Program:
    runtime: str
    signature: Signature
    variants: tuple[Variant, ...]  # the best first

    @property
    def variant(self) -> Variant:
        return nearest(self.variants)


def nearest(variants: Sequence[Variant]) -> Variant:
    """The best that this machine runs. Failing that the least demanding, whose runner then says what is lacking."""
    near = [each for each in variants if is_for_this_platform(each.requires)] or variants
    return next((each for each in near[:-1] if not shortfall(each.requires)), near[-1])


@dataclass(frozen=True)
class Manifest:
    target: str
    precision: Json
    source: Json
    options: Json
    tools: Mapping[str, str]
    programs: Mapping[str, Program]
    entries: Mapping[str, Json]
    labels: Json = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    passes: list[Json] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    quantization: Json | None = None
    verification: Json | None = None
    processor: Json | None = None  # what it takes besides tensors, and what its outputs mean
    format_version: int = FORMAT_VERSION  # of the file that it was read from

    @property
    def processor_programs(self) -> Sequence[str]:
        """They are built and checked by themselves, and may be for other machines than the model is."""
        return (self.processor or {}).get("audio", {}).get("programs", ())  # type: ignore[no-any-return]


def parse(stored: Json) -> Manifest:
    stored = _from_format_1(stored) if stored["format_version"] == 1 else stored

    def known(kind: type, found: Json) -> Json:
        return {each.name: found[each.name] for each in fields(kind) if each.name in found}

    def program(found: Json) -> Program:
        first, *others = (Variant(**known(Variant, each)) for each in found["variants"])
        return Program(found["runtime"], read_signature(found), (first, *others))

    programs = {name: program(stored["programs"][name]) for name in (MAIN, *stored["programs"])}
    return Manifest(**known(Manifest, stored | {"programs": programs}))


def as_stored(manifest: Manifest) -> Json:
    programs = {
        name: {
            "runtime": each.runtime,
            **signature_json(each.signature),
            "variants": [
                {key: value for key, value in vars(x).items() if key != "name" or value} for x in each.variants
            ],
        }
        for name, each in manifest.programs.items()
    }
    return vars(manifest) | {"format_version": FORMAT_VERSION, "programs": programs}


def flattened(manifest: Manifest) -> Json:
    """As users get it: this machine's variant of each program is at the top level, where format 1 had the only one."""
    flat, main = as_stored(manifest), manifest.programs[MAIN]
    flat |= {"format_version": manifest.format_version, "runtime": main.runtime, **signature_json(main.signature)}
    flat |= {"requires": {}, "details": {}, "self_check": main.variant.self_check, "variant": main.variant.name}
    for name, program in manifest.programs.items():
        if name not in manifest.processor_programs:
            flat["requires"] |= program.variant.requires
            flat["details"] |= program.variant.details
            flat["details"] |= {} if name == MAIN else {name: signature_json(program.signature)}
        for variant in flat["programs"][name]["variants"]:
            del variant["details"]
            variant["has_self_check"] = bool(variant.pop("self_check"))
    return flat


def _from_format_1(old: Json) -> Json:
    """It had one program for one machine. A decoder's step was described among the details."""
    files, details = {name: name for name in old["entries"]}, dict(old["details"])
    variant = {"requires": old["requires"], "details": details, "files": files, "self_check": old.get("self_check")}
    if old["runtime"] != "decoder":
        return old | {"programs": {MAIN: old | {"variants": [variant]}}}
    tokenizer = {"tokenizer.json": files.pop("tokenizer.json")}
    main = old | {"variants": [{"requires": {}, "details": {"decoder": details.pop("decoder")}, "files": tokenizer}]}
    return old | {"programs": {MAIN: main, "step": details.pop("step") | {"runtime": "native", "variants": [variant]}}}
