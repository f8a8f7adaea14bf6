"""What a back end is. A target lists its back ends under `formats`, and each adds to one Draft in that order."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol, TypeVar

from edgequant._build.calls import Runner
from edgequant._report import Placement
from edgequant._targets import Target

from .job import Draft, Job

Emitted = TypeVar("Emitted")


class Host(NamedTuple):
    """How to measure a file's accuracy, in at most so many `calls`. A `runtime` of None is our model of the kernels."""

    runner: Runner
    runtime: str | None
    calls: int


class Backend(Protocol[Emitted]):
    """Its module must import without the packages that it needs."""

    follows: Collection[str] = ()  # The formats whose files it reads, which must come before it.
    fields: Collection[str] = ()  # The fields that the target must set.
    options: Collection[str] = ()  # Those that it takes, of the options that only some back ends do.
    files: Collection[
        str
    ] = ()  # Those that it always writes, so that one in the way is found early. {name} is the job's.

    def needs(self, target: Target) -> Mapping[str, str]:
        """The optional packages to import, each with the extra that installs it."""
        return {}

    def check(self, target: Target) -> None:
        """Refuse, before any work, settings that are sure to fail."""
        return

    def costs(self, target: Target) -> Collection[str]:
        """What it puts in `Draft.costs`. A budget may limit these, and the first file's size in any case."""
        return ()

    def place(self, job: Job) -> tuple[Placement, ...]:
        """Where each operator would run, by the target's data alone. It is asked of a target's first format."""
        return tuple(
            Placement(step.module, step.operator, "cpu", "" if step.precision else f"it is in float: {step.reason}")
            for step in job.plan or ()
        )

    def emit(self, job: Job, draft: Draft) -> Emitted:
        """Add its files to the draft, and return whatever else `verify` needs."""

    def verify(self, job: Job, draft: Draft, emitted: Emitted) -> Host | None:
        """Add checks of its files against the simulation to the draft, or a note of what was not run."""

    def package(self, job: Job, draft: Draft) -> None:
        """Add the files that are made from other formats' too, once all are verified."""
        return
