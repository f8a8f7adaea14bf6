"""A gather at stored indices, for a target that has no kernel for it."""

from edgequant._ir import Builder, Node, Tensor


def gather_by_slices(builder: Builder, node: Node) -> Tensor:
    (x, indices), axis = node.inputs, node.attrs["axis"]
    runs = _runs((indices.values % x.shape[axis]).tolist())
    return builder.concat([_span(builder, x, axis, run) for run in runs], axis, node.output)


def _runs(indices: list[int]) -> list[list[int]]:
    """Each goes up or down in steps of one."""
    runs = [indices[:1]]
    for index in indices[1:]:
        run = runs[-1]
        goes_on = index - run[-1] in ((run[1] - run[0],) if run[1:] else (1, -1))
        runs[-1:] = [[*run, index]] if goes_on else [run, [index]]
    return runs


def _span(builder: Builder, x: Tensor, axis: int, run: list[int]) -> Tensor:
    part = builder.slice(x, {axis: range(min(run), max(run) + 1)})
    return builder.add("reverse", [part], part.like(), axes=(axis,)) if run[0] > run[-1] else part
