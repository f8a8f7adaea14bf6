"""One walk through the graph with the float model and the quantized one side by side.

Each layer is fitted to give the float model's result from the quantized model's input, so it makes up for the errors
before it as far as it can.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx

from edgequant._capture import constant_value, run_node, run_stacked
from edgequant._errors import Error
from edgequant._numerics import QParams
from edgequant._ops import is_constant, shape_of
from edgequant._quantize.clipping import clippable, least_error_range, own_lattice
from edgequant._quantize.parameters import (
    Parameters,
    QuantizedWeight,
    activation_parameters,
    faint_addends,
    finest_step,
    nearest_weight,
)
from edgequant._quantize.plan import Group, Interval, Layer, Plan

from .evidence import Pool
from .layers import Rows, draw_rows, error_on, fit_layer, rows_wanted
from .simulation import Simulator, Values, varying
from .thinning import Cut
from .variations import first_to_vary, variations


class Sweep:
    """`exact` and `rounded` hold the live tensors of each chunk: first those to fit on, then those held out."""

    def __init__(
        self,
        module: fx.GraphModule,
        plan: Plan,
        range_of: Callable[[Group], Interval],
        pool: Pool,
        device: torch.device,
        seed: int,
        cuts: Mapping[fx.Node, Cut],
        varies: bool,
    ) -> None:
        self.module, self.plan, self.range_of, self.pool, self.device = module, plan, range_of, pool, device
        self.generator = torch.Generator().manual_seed(seed)
        self.activations: dict[Group, QParams] = activation_parameters(plan, range_of)
        self.weights: dict[fx.Node, QuantizedWeight] = {}
        self.cuts, self.masks = cuts, dict[fx.Node, torch.Tensor]()
        self.simulator = Simulator(plan, self.activations, self.weights, device)
        # The groups whose range is yet to be chosen.
        self.open = clippable(plan, module.graph.output_node()) - set(faint_addends(plan, self.activations))
        self.nodes = _worth_running(varying(module.graph), plan, self.open)
        self._last_use = {operand: node for node in self.nodes for operand in node.all_input_nodes}
        inputs = module.graph.find_nodes(op="placeholder")
        chunks = [[tensor.to(device) for tensor in chunk] for chunk in (*pool.fitted, *pool.validation)]
        self.exact: list[Values] = [dict(zip(inputs, chunk, strict=True)) for chunk in chunks]
        self.rounded: list[Values] = [dict(values) for values in self.exact]
        self.fitted_chunks = len(pool.fitted)
        self.runs = [len(chunk[0]) for chunk in chunks]
        self._first_varied = first_to_vary(self.nodes, plan, pool) if varies else None
        for node in inputs:
            self._keep_lattice(node)
        self._fit_shared_weights()

    def parameters(self) -> Parameters:
        weights = {s.node: self.weights.get(s.node) or self._nearest(s) for s in self.plan.weighted()}
        return Parameters(self.activations, weights)

    def advance(self, node: fx.Node) -> None:
        step, is_read = self.plan.steps.get(node), node in self._last_use
        if node is self._first_varied:
            self._add_variations(self.nodes[: self.nodes.index(node)])
        if isinstance(step, Layer) and node not in self.weights:
            self._fit(step, is_read)
        elif is_read and node.op != "placeholder":
            for values in self.exact:
                values[node] = run_node(node, values, self.device)
                self._release(node, values)
        if is_read or self.plan.results.get(node) in self.open:
            self._simulate(node)
        for values in (*self.exact, *self.rounded):
            self._release(node, values)
            if not is_read:
                values.pop(node, None)

    def _add_variations(self, done: Sequence[fx.Node]) -> None:
        inputs, live = self.module.graph.find_nodes(op="placeholder"), list(self.exact[0])
        walks = (Simulator(Plan(), {}, {}, self.device), self.exact), (self.simulator, self.rounded)
        for chunk in variations(self.pool, self.generator):
            given = {node: x.to(self.device) for node, x in zip(inputs, chunk, strict=True)}
            for simulator, chunks in walks:
                chunks.insert(0, simulator.run(done, [given], live)[0])
            self.runs.insert(0, len(chunk[0]))
            self.fitted_chunks += 1

    def _release(self, node: fx.Node, values: Values) -> None:
        for operand in node.all_input_nodes:
            if self._last_use[operand] is node:
                values.pop(operand, None)

    def _simulate(self, node: fx.Node) -> None:
        if node.op != "placeholder":
            bound = self.simulator.bind(node)
            for values in self.rounded:
                values[node] = self.simulator.compute(node, bound, values)
                self._release(node, values)
        if (group := self.plan.results.get(node)) in self.open:
            self._clip(node, group)
        for values in self.rounded:
            values[node] = self.simulator.finish(node, values[node])

    def _keep_lattice(self, node: fx.Node) -> None:
        if (group := self.plan.results.get(node)) and not group.fixed and self._is_only_source(node, group):
            chunks = [values[node] for values in self.exact[: self.fitted_chunks]]
            self.activations[group] = own_lattice(chunks, group.grid, self.range_of(group)) or self.activations[group]

    def _is_only_source(self, node: fx.Node, group: Group) -> bool:
        """Whether the group's other tensors all come from this one, by moving or pooling."""
        reached = {node}
        for member in sorted(other for other in group.members if other is not node):
            edges = {operand: self.plan.edges.get((operand, member)) for operand in member.all_input_nodes}
            operands = [operand for operand, edge in edges.items() if edge is group]
            if not operands or not reached.issuperset(operands) or self.plan.results.get(member) is not group:
                return False
            step = self.plan.steps[member]
            if step.call and step.call.brings_values:
                return False
            reached.add(member)
        return True

    def _clip(self, node: fx.Node, group: Group) -> None:
        self.open.remove(group)
        if not self._is_only_source(node, group):
            return
        real = self.rounded[self.fitted_chunks - len(self.pool.fitted) : self.fitted_chunks]  # No variations.
        chunks = [values[node] for values in real]
        if other := self._other_summand(node):
            # All values that take the sum below zero are as good as the nearest of them.
            chunks = [x.maximum(values[other].neg().clamp_(max=0)) for x, values in zip(chunks, real, strict=True)]
        chosen = group.grid.covering(*least_error_range(chunks, group.grid, self.range_of(group)))
        makers = [
            self.plan.steps[node],
            *(s for x in node.all_input_nodes if (s := self.plan.steps.get(x)) and s.fused_into),
        ]
        if all(chosen.scale >= finest_step(step, self.plan, self.activations) for step in makers):
            self.activations[group] = chosen

    def _other_summand(self, node: fx.Node) -> fx.Node | None:
        """If the node is only added to a known tensor and then rectified, as a residual branch is: that tensor."""
        step = self.plan.steps.get(next(iter(node.users))) if len(node.users) == 1 else None
        if not (step and step.call and step.op.signs == (1, 1) and self.plan.useful.get(step.node, (None,))[0] == 0):
            return None
        others = [x for x in step.call.inputs if x is not node and x in self.rounded[0]]
        return others[0] if others and str(shape_of(others[0])) == str(shape_of(node)) else None

    def _nearest(self, step: Layer) -> QuantizedWeight:
        return nearest_weight(step, self.plan, self.activations)

    def _fit(self, step: Layer, is_read: bool) -> None:
        node, operand, nearest = step.node, step.call.inputs[0], self._nearest(step)
        self.weights[node], parts, cut = nearest, [], self.cuts.get(node)
        for exact, rounded, count in zip(self.exact, self.rounded, self._shares(rows_wanted(step, cut)), strict=True):
            result = run_node(node, exact, self.device)
            self._release(node, exact)
            if is_read:
                exact[node] = result
            if not step.op.table:
                x = self.simulator.read(operand, node, rounded)
                parts.append(draw_rows(step.call, x, result, count, self.generator))
        if not parts:
            return
        rows, validation = self._split(step, parts)
        fitted = fit_layer([step], self.plan, self.activations, rows, validation, cut)
        if cut and not fitted:
            raise Error(f"The numbers in {step.module!r} are too extreme to refit it with fewer weights.")
        if fitted and (cut or error_on(validation, step, fitted.weight) < error_on(validation, step, nearest)):
            self.weights[node] = fitted.weight
            self.masks |= {} if fitted.mask is None else {node: fitted.mask}

    def _shares(self, rows: int) -> list[int]:
        """So many rows from the chunks to fit on, and a quarter as many from the others."""
        fitted, validation = self.runs[: self.fitted_chunks], self.runs[self.fitted_chunks :]
        return [math.ceil(rows * n / sum(fitted)) for n in fitted] + [
            math.ceil(rows / 4 * n / sum(validation)) for n in validation
        ]

    def _split(self, step: Layer, parts: list[tuple[torch.Tensor, torch.Tensor]], calls: int = 1) -> tuple[Rows, Rows]:
        cut = self.fitted_chunks * calls
        rows = Rows.joined(step.call, parts[:cut]), Rows.joined(step.call, parts[cut:])
        parts.clear()
        return rows

    def _fit_shared_weights(self) -> None:
        """Such a weight is first used before its later inputs exist, so it is fitted to the float model's."""
        families = [steps for steps in _families(self.plan) if len(steps) > 1]
        family_of = {step.node: (step, index) for index, steps in enumerate(families) for step in steps}
        parts: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in families]
        for index, chunk in enumerate(self.exact if families else ()):
            operands: Values = {}

            def visit(node: fx.Node, values: torch.Tensor, operands: Values = operands, index: int = index) -> None:
                if any(user in family_of for user in node.users):
                    operands[node] = values
                if node in family_of:
                    step, family = family_of[node]
                    count = self._shares(rows_wanted(step) // len(families[family]) + 1)[index]
                    parts[family].append(
                        draw_rows(step.call, operands[step.call.inputs[0]], values, count, self.generator)
                    )

            run_stacked(self.module, list(chunk.values()), visit)
        for steps, found in zip(families, parts, strict=True):
            rows, validation = self._split(steps[0], found, len(steps))
            fitted = fit_layer(steps, self.plan, self.activations, rows, validation)
            nearest = max(map(self._nearest, steps), key=lambda weight: float(weight.scales.sum()))
            helps = fitted and error_on(validation, steps[0], fitted.weight) < error_on(validation, steps[0], nearest)
            for step in steps:
                shared = replace(fitted.weight, bias=step.bias) if fitted and helps else None
                self.weights[step.node] = shared or self._nearest(step)
                # The bias must still fit at its input's scale.
                self.open.discard(self.plan.edges.get((step.call.inputs[0], step.node)))


def _families(plan: Plan) -> list[list[Layer]]:
    """The calls that use each stored weight in the same way."""
    families = defaultdict(list)
    for step in plan.weighted():
        if not step.op.table and not is_constant(step.call.inputs[0]):
            weight, value = step.call.weight, constant_value(step.call.weight)
            stored = (value.data_ptr(), value.shape, value.stride()) if weight.op == "get_attr" else weight
            use = step.operator, step.call.roles.channel_axis, step.call.groups, step.precision
            families[stored, use].append(step)
    return list(families.values())


def _worth_running(nodes: Sequence[fx.Node], plan: Plan, open_groups: set[Group]) -> list[fx.Node]:
    """Those that have something to fit, or lead to one that has."""
    wanted = {step.node for step in plan.weighted()}
    for node in reversed(nodes):
        if plan.results.get(node) in open_groups or any(user in wanted for user in node.users):
            wanted.add(node)
    return [node for node in nodes if node in wanted]
