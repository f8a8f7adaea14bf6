"""From a Q/DQ graph to a verified build. Each format that a target lists adds its files and its findings."""

from importlib import import_module

from edgequant._build.build import Build
from edgequant._errors import Error, suggest
from edgequant._lower import check_rewrites
from edgequant._lower.placement import check_limits
from edgequant._targets import Target

from .job import Draft, Job
from .tflite.backend import add_firmware
from .vendor import python_command

__all__ = ["Job", "build_for", "require_formats"]

# Each is a module here, with a function `add(job, draft)`. They are imported when used, as their packages are.
_FORMATS = ("tflite", "vela", "tosa", "ethos_u_pte", "neutron", "xnnpack", "cadence")
_MODULES = {"vela": "ethos_u.backend", "ethos_u_pte": "ethos_u.program"}
_RUNS_ON = {"litert": "tflite", "micro": "tflite", "tosa": "tosa", "executorch": "xnnpack", None: ""}
# The extra and the package that a format or a runtime needs.
_NEEDS = {
    "vela": ("arm", "ethosu"),
    "tosa": ("arm", "tosa_serializer"),
    "micro": ("micro", "tflite_micro"),
    "xnnpack": ("executorch", "executorch"),
    "cadence": ("executorch", "executorch"),
}


def require_formats(target: Target) -> None:
    """Fail now, not after calibration, on a target that cannot be built here."""
    check_rewrites(target)
    check_limits(target)
    for name in target.formats:
        if name not in _FORMATS:
            raise Error(f"Target {target.name}: formats cannot hold {name!r}.{suggest(name, _FORMATS)}")
    if _RUNS_ON.get(target.runtime) not in (*target.formats, "") or not target.formats:
        raise Error(
            f"Target {target.name}: the runtime {target.runtime!r} runs none of its formats, {list(target.formats)}. "
            f"The runtimes are {', '.join(f'{name} for {file}' for name, file in _RUNS_ON.items() if name)}."
        )
    for name in (*target.formats, target.runtime or ""):
        if name in _NEEDS:
            python_command(_NEEDS[name][1], extra=_NEEDS[name][0], purpose=f"Target {target.name}")


def build_for(job: Job) -> Build:
    draft = Draft(job)
    for name in job.target.formats:
        import_module(f"{__package__}.{_MODULES.get(name, f'{name}.backend')}").add(job, draft)
    if "tflite" in job.target.formats:
        add_firmware(job, draft)
    return draft.finish()
