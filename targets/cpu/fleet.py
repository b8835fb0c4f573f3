"""The machines that an artifact is for, from --platform and --cpu. It has a variant for each."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ilc.runtime import machine
from ilc.runtime.errors import OptionError, UnsupportedError
from ilc.targets.codegen.isa import ISAS, Isa, best_here, runs_here
from ilc.targets.cpu.hosts import HOSTS, Host, this_host

_OTHER_NAMES = {"aarch64": "neon", "arm64": "neon", "linux-arm64": "linux-aarch64", "macos-aarch64": "macos-arm64"}
_OTHER_NAMES |= {f"{system}-amd64": f"{system}-x86_64" for system in ("linux", "windows")}


@dataclass(frozen=True)
class Machine:
    host: Host
    isa: Isa
    is_given: bool = False  # the user named its instruction set

    @property
    def name(self) -> str:
        return f"{self.host.name} {self.isa.name}"

    @property
    def runs_here(self) -> bool:
        return not machine.shortfall(self.host.requirements(self.isa))


def read_fleet(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that `machines_of` takes."""
    isas = _names(given.get("cpu"), ISAS, "instruction set")
    platforms = _names(given.get("platform"), HOSTS, "platform") or _usual_platforms([ISAS[name] for name in isas])
    for name in (name for name in isas if not any(HOSTS[each].takes(ISAS[name]) for each in platforms)):
        fitting = ", ".join(each.name for each in HOSTS.values() if each.takes(ISAS[name]))
        raise OptionError(
            f"the instruction set {name} fits none of {', '.join(platforms)}. Add a --platform of {fitting}, or give a "
            "--cpu that fits, which also overrides any in [tool.ilc]."
        )
    settings = {"cpus": isas, "platform": platforms}
    return {"cpu": machines_of(settings)[0].isa.name, **settings}


def _names(given: Any, known: Collection[str], kind: str) -> list[str]:
    """In the table's order, so that the order of the flags changes nothing."""
    names = given if isinstance(given, list | tuple) else [given] * bool(given)
    names = [canonical(name) if isinstance(name, str) else name for name in names]
    for name in (name for name in names if not isinstance(name, str) or name not in known):
        raise OptionError(f"there is no {kind} {name!r}; choose from {', '.join(known)}, each with a flag of its own")
    return [name for name in known if name in names]


def _usual_platforms(isas: Sequence[Isa]) -> list[str]:
    """This one, or this system on the architectures of those instruction sets."""
    here = machine.host()
    wanted = {isa.architecture or here["architecture"] for isa in isas} or {here["architecture"]}
    found = [host.name for host in HOSTS.values() if host.os == here["os"] and host.architecture in wanted]
    if not found:
        raise UnsupportedError(
            f"the cpu targets have no code for {here['os']} on {min(wanted)}. "
            f"Give a --platform of {', '.join(HOSTS)}, or use --target ort-cpu or wasm."
        )
    return found


def machines_of(settings: Mapping[str, Any]) -> list[Machine]:
    """The best first. Its weights are stored as it reads them, and the others derive theirs where they must."""
    found = []
    for host in map(HOSTS.__getitem__, settings["platform"]):
        given = [name for name in settings["cpus"] if host.takes(ISAS[name])]
        found += [Machine(host, ISAS[name], bool(given)) for name in given or _usual_isas(host)]
    return sorted(found, key=lambda each: list(ISAS).index(each.isa.name))


def _usual_isas(host: Host) -> set[str]:
    is_like_this = host.architecture == machine.host()["architecture"]
    return {(best_here() if is_like_this else next(filter(host.takes, ISAS.values()))).name, host.baseline}


def stand_in_for(machines: Sequence[Machine], may_round: bool) -> Machine | None:
    """What can be checked here in place of them, unless one of them can. It must round as the coarsest does."""
    rounds = may_round and any(each.isa.multiplies_int16 for each in machines)
    if any(each.runs_here and each.isa.multiplies_int16 >= rounds for each in machines) or not (host := this_host()):
        return None
    if (isa := best_here()).multiplies_int16 < rounds:
        isa = replace(next(x for x in ISAS.values() if x.dot == "shifts" and runs_here(x)), emulates_int16=True)
    return Machine(host, isa)


def canonical(name: str) -> str:
    return _OTHER_NAMES.get(name.lower(), name.lower())
