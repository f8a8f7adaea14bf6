"""What the report says of a model's state."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from edgequant._build.manifest import PortSpec
from edgequant._capture import Captured
from edgequant._capture.state import accumulating
from edgequant._report import State
from edgequant._verify.quality import Run
from edgequant._verify.streams import Stretch, quarters

_STILL_GROWING = 1.1  # In every quarter. A random walk gains 1.15 in its last, and a state that has settled nothing.


def states_of(captured: Captured, ports: Sequence[PortSpec]) -> tuple[State, ...]:
    graph = captured.module.graph
    inputs = graph.find_nodes(op="placeholder")
    return tuple(
        State(
            ports[pair.input].name,
            captured.output_names[pair.output],
            ports[pair.input].dtype,
            accumulates=bool(accumulating(graph, inputs[pair.input])),
        )
        for pair in captured.state
    )


def without_state(captured: Captured, runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """The runs with only the inputs that the user gave, and the names of those."""
    given = [i for i in range(len(captured.input_names)) if all(i != pair.input for pair in captured.state)]
    runs = [replace(run, inputs=tuple(run.inputs[index] for index in given)) for run in runs]
    return runs, [captured.input_names[index] for index in given]


def growth_warnings(captured: Captured, stretches: Sequence[Stretch]) -> Iterator[str]:
    streams = [stream.peaks for stream in dict.fromkeys(each.stream for each in stretches) if len(stream) >= 4]
    sizes = np.array([part.max(0) for part in quarters(streams)] if streams else np.zeros((2, 0)))
    for pair, size in zip(captured.state, sizes.T, strict=False):
        if (size[1:] > _STILL_GROWING * size[:-1]).all() and captured.state[pair].is_floating_point():
            yield (
                f"The state {captured.input_names[pair.input]!r} is still growing when the calibration streams end, "
                f"at {size[-1]:.3g} after {max(map(len, streams)):,} steps, so it will be clipped in longer ones. "
                "Calibrate on streams as long as those between resets, or let it decay in the model."
            )
