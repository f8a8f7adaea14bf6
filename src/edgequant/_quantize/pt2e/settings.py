"""A quantizer's setters, and the Selection that they add up to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

from torch import fx, nn
from torchao.quantization.pt2e.quantizer import QuantizationConfig, Quantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from edgequant._errors import Error, suggest
from edgequant._ops import OPS
from edgequant._quantize.plan import Configured
from edgequant._quantize.selection import Selection
from edgequant._targets import load_target
from edgequant._torch import OpOverload, OpOverloadPacket

from .configs import fake_quantizes, get_symmetric_quantization_config, precision_of
from .node_rules import NodeRule, NodeSelection

Config: TypeAlias = QuantizationConfig | None


@dataclass(frozen=True)
class OperatorQuantizer:
    """An entry of `quantizers`. An operator without one stays float. Their order means nothing."""

    operator: str


class Settings:
    """Each setter takes a config, or None for float. The most specific wins, whatever the order of the calls."""

    def __init__(self, target: str, is_qat: bool = False, *, quantizes_the_rest: bool = True) -> None:
        super().__init__()
        load_target(target)
        self.target_name, self.is_qat = target, is_qat
        self.module_name_config: dict[str, Config] = {}
        self.module_type_config: dict[type[nn.Module], Config] = {}
        self.operator_type_config: dict[Any, Config] = {}
        self.filter_fn: Callable[[fx.Node], bool] | None = None
        self.quantizers: list[Quantizer | OperatorQuantizer] = [OperatorQuantizer(name) for name in OPS]
        self._runs = target  # Whose precisions a config may ask for.
        self._given: dict[str, Config] = {}  # The global config and the IO's, where None is not the same as unset.
        self._node_rules: list[NodeRule] = []
        self._quantizes_the_rest = quantizes_the_rest

    def set_global(self, quantization_config: Config) -> Self:
        self._read(quantization_config)
        self._given["global"] = quantization_config
        return self

    def set_module_type(self, module_type: type[nn.Module], quantization_config: Config) -> Self:
        """For every module of the class or a subclass, and all that is inside it."""
        Selection(None).override(module_type, self._read(quantization_config))
        self.module_type_config[module_type] = quantization_config
        return self

    def set_module_name(self, module_name: str, quantization_config: Config) -> Self:
        """For the module with this name or glob, and all that is inside it."""
        Selection(None).override(module_name, self._read(quantization_config))
        self.module_name_config[module_name] = quantization_config
        return self

    def set_io(self, quantization_config: Config) -> Self:
        """For the model's inputs and outputs, which otherwise follow the operators next to them."""
        if (precision := self._read(quantization_config)) and precision.dynamic:
            raise Error("Inputs and outputs cannot be quantized dynamically. Give set_io a static config, or None.")
        self._given["io"] = quantization_config
        return self

    def set_operator_type(self, operator_type: Any, quantization_config: Config) -> Self:
        """For every call of an ATen operator, or of one of its overloads, that no module's setting covers."""
        if not isinstance(operator_type, OpOverload | OpOverloadPacket):
            raise Error(f"{operator_type!r} is not an operator. Give one such as torch.ops.aten.linear.default.")
        self._read(quantization_config)
        self.operator_type_config[operator_type] = quantization_config
        return self

    def set_node_target(self, node_target: Any, quantization_config: Config) -> Self:
        """`set_operator_type`, under Arm's name."""
        return self.set_operator_type(node_target, quantization_config)

    def set_node_name(self, node_name: str, quantization_config: Config) -> Self:
        """For one node of the exported graph."""
        self._node_rules.append(NodeRule(partial(_named, node_name), self._read(quantization_config), "node name"))
        return self

    def set_node_finder(self, quantization_config: Config, node_finder: Any) -> Self:
        """For the nodes of the exported graph that `node_finder.find_nodes(module)` gives."""
        self._node_rules.append(NodeRule(node_finder.find_nodes, self._read(quantization_config), "node finder"))
        return self

    def set_filter_function(self, filter_fn: Callable[[fx.Node], bool]) -> Self:
        """An operator of the exported graph for which the function is false stays float."""
        self.filter_fn = filter_fn
        return self

    def add_quantizer(self, quantizer: Quantizer) -> Self:
        """Another quantizer annotates first, and the nodes that it takes are left to it."""
        self.quantizers.insert(0, quantizer)
        return self

    @property
    def global_config(self) -> Config:
        return self._given.get("global")

    @global_config.setter
    def global_config(self, config: Config) -> None:
        self.set_global(config)

    @property
    def io_config(self) -> Config:
        return self._given.get("io")

    @io_config.setter
    def io_config(self, config: Config) -> None:
        self.set_io(config)

    @property
    def selection(self) -> Selection:
        """Made anew, so that a later call of a setter does not reach a model that is already prepared."""
        choices = [((rule.precision, rule.reason), rule.outranks_modules) for rule in self._rules()]
        kept = {each.operator for each in self.quantizers if isinstance(each, OperatorQuantizer)}
        chosen = NodeSelection(self._read(self.global_config), choices=choices, left_out=frozenset(OPS) - kept)
        for key, config in (*self.module_type_config.items(), *self.module_name_config.items()):
            chosen.override(key, self._read(config))  # type: ignore[arg-type]
        if "io" in self._given:
            chosen.io = self._read(self.io_config)
        if "global" not in self._given and (self._quantizes_the_rest or not chosen.precisions()):
            chosen.default = precision_of(get_symmetric_quantization_config(is_qat=self.is_qat))
        return chosen

    def _rules(self) -> list[NodeRule]:
        by_operator = [
            NodeRule(partial(_calls, op), self._read(config), f"operator {op}", outranks_modules=False)
            for op, config in self.operator_type_config.items()
        ]
        refused = NodeRule(self._filtered_out, None, "filter function", expects_a_match=False)
        taken = NodeRule(self._taken_by_others, None, "another quantizer", expects_a_match=False)
        return [*by_operator, *self._node_rules, refused, taken]

    def _filtered_out(self, module: fx.GraphModule) -> list[fx.Node]:
        wanted = self.filter_fn
        return [node for node in module.graph.nodes if wanted and node.op == "call_function" and not wanted(node)]

    def _taken_by_others(self, module: fx.GraphModule) -> list[fx.Node]:
        """A trial. Annotations name operands, so those that last are made once the graph has been rewritten."""
        self._let_others_annotate(module)
        return [node for node in module.graph.nodes if node.meta.pop(Q_ANNOTATION_KEY, None)]

    def _let_others_annotate(self, module: fx.GraphModule) -> None:
        for other in self.quantizers:
            if not isinstance(other, OperatorQuantizer):
                other.annotate(module)

    @property
    def trains(self) -> bool:
        configs = [p.config for p in self.selection.precisions() if isinstance(p, Configured)]
        return self.is_qat or any(getattr(c, "is_qat", False) or fake_quantizes(c.input_activation) for c in configs)

    def _read(self, config: Config) -> Configured | None:
        if precision := precision_of(config):
            load_target(self._runs).require(precision)
        return precision


def _calls(operator: Any, module: fx.GraphModule) -> list[fx.Node]:
    return [n for n in module.graph.nodes if operator in (n.target, getattr(n.target, "overloadpacket", None))]


def _named(name: str, module: fx.GraphModule) -> list[fx.Node]:
    nodes = {node.name: node for node in module.graph.nodes if node.op == "call_function"}
    if name not in nodes:
        raise Error(f"The exported graph has no operator's node named {name!r}.{suggest(name, nodes)}")
    return [nodes[name]]
