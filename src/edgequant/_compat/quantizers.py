"""The named quantizers. They differ only in their target, and in the dialect of that target's partitioner."""

from collections.abc import Sequence
from typing import Any

from torchao.quantization.pt2e.quantizer import Quantizer

from edgequant._errors import Error, suggest
from edgequant._quantize.pt2e.quantizer import PlanQuantizer
from edgequant._targets import builtin_targets, load_target
from edgequant._targets.tosa_spec import TosaSpecification

from .arm import ArmDialect
from .keywords import also_called
from .xnnpack import XnnpackDialect


class NeutronQuantizer(PlanQuantizer):
    """For NXP's eIQ Neutron NPU, from a chip's name or ExecuTorch's NeutronTargetSpec. It needs no SDK."""

    @also_called("neutron_target_spec", "target")
    def __init__(self, target: Any = "imxrt700", is_qat: bool = False) -> None:
        self.neutron_target_spec = target
        chip = target.get_name() if hasattr(target, "get_name") else target
        chips = {each.neutron: each.name for each in builtin_targets() if each.neutron}
        if not isinstance(chip, str) or chip not in chips:
            raise Error(f"{chip!r} is not a Neutron chip.{suggest(str(chip), chips)} Use one of {list(chips)}.")
        super().__init__(chips[chip], is_qat)


class TOSAQuantizer(PlanQuantizer):
    """For Arm's TOSA, from a string such as "TOSA-1.0+INT", a TosaSpecification or ExecuTorch's compile spec.

    ExecuTorch has two implementations, between which `use_composable_quantizer` chooses. This one stands for both.
    """

    dialect = ArmDialect()

    @also_called("compile_spec_or_tosa_spec", "spec")
    def __init__(self, spec: Any, use_composable_quantizer: bool = True) -> None:
        self.use_composable_quantizer = use_composable_quantizer
        self.compile_spec = spec if hasattr(spec, "tosa_spec") else None
        given = getattr(spec, "tosa_spec", spec)
        ours = TosaSpecification.create_from_string(str(given))
        self.tosa_spec = ours if isinstance(given, str) else given
        super().__init__(str(ours), quantizes_the_rest=False)
        self._runs = "tosa"  # As in ExecuTorch, only lowering asks for the int16 extension.


class EthosUQuantizer(TOSAQuantizer):
    """For Ethos-U, from ExecuTorch's EthosUCompileSpec or a target's name such as "ethos-u55-128"."""

    def __init__(self, compile_spec: Any, use_composable_quantizer: bool = True) -> None:
        if isinstance(compile_spec, str):
            if not (target := load_target(compile_spec)).vela:
                raise Error(f"{compile_spec} is not an Ethos-U. Use a name such as 'ethos-u55-128'.")
            compile_spec = target.tosa
        super().__init__(compile_spec, use_composable_quantizer)


class XNNPACKQuantizer(PlanQuantizer):
    """For ExecuTorch's XNNPACK delegate."""

    dialect = XnnpackDialect()

    def __init__(self) -> None:
        super().__init__("xnnpack", quantizes_the_rest=False)


class CadenceQuantizer(PlanQuantizer):
    """For ExecuTorch's kernels on Cadence's DSPs."""

    def __init__(self, is_qat: bool = False) -> None:
        if not isinstance(is_qat, int):
            raise Error("CadenceQuantizer takes is_qat first. Give a list of quantizers to CadenceDefaultQuantizer.")
        super().__init__("cadence", is_qat)


class CadenceDefaultQuantizer(CadenceQuantizer):
    """CadenceQuantizer with ExecuTorch's arguments. `quantizers`, if given, take the place of its own."""

    def __init__(self, quantizers: Sequence[Quantizer] | None = None, is_qat: bool = False) -> None:
        super().__init__(is_qat)
        if quantizers is not None:
            self.quantizers = list(quantizers)
