"""The one table of back ends. Nothing that it names is imported until it is used."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from edgequant._build.calls import Runner
from edgequant._build.manifest import Manifest
from edgequant._errors import Error
from edgequant._targets import Target

if TYPE_CHECKING:
    from .protocol import Backend


class Row(NamedTuple):
    """Places, as `module:name`, of a Backend and of the runtimes that run its files on a host.

    A runtime is a function from a manifest and the files by role to a Runner. It stands apart from the Backend, so that
    a saved build runs without torch.
    """

    backend: str
    runtimes: Mapping[str, str] = {}


_HERE = "edgequant._backends"

# By the names that a target lists under `formats`.
BACKENDS = {
    "tflite": Row(
        f"{_HERE}.tflite.backend:TFLite",
        {"litert": f"{_HERE}.tflite.runtimes:litert", "micro": f"{_HERE}.tflite.runtimes:micro"},
    ),
    "tosa": Row(f"{_HERE}.tosa.backend:Tosa", {"tosa": f"{_HERE}.tosa.runtime:tosa"}),
    "vela": Row(f"{_HERE}.ethos_u.backend:EthosU"),
    "ethos_u_pte": Row(f"{_HERE}.ethos_u.program:EthosUProgram"),
    "neutron": Row(f"{_HERE}.neutron.backend:Neutron"),
    "xnnpack": Row(f"{_HERE}.xnnpack.backend:Xnnpack", {"executorch": f"{_HERE}.executorch.runtime:executorch"}),
    "cadence": Row(f"{_HERE}.cadence.backend:Cadence"),
    "c": Row(f"{_HERE}.c.backend:PlainC", {"c": f"{_HERE}.c.host:host"}),
}


def backend(name: str) -> "Backend":
    return resolve_name(BACKENDS[name].backend)()


def file_names(target: Target, name: str) -> list[str]:
    """Those that every build for the target has, where `name` starts the names of C files."""
    return [file.format(name=name) for each in target.formats if each in BACKENDS for file in backend(each).files]


def open_runtime(manifest: Manifest, files: Mapping[str, bytes]) -> Runner:
    places = {name: place for row in BACKENDS.values() for name, place in row.runtimes.items()}
    try:
        return resolve_name(places[manifest.runtime or ""])(manifest, files)
    except KeyError:
        raise Error(
            f"This release cannot run a build in the runtime {manifest.runtime!r}, or the build lacks the file for it."
        ) from None
