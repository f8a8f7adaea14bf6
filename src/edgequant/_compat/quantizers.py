"""The named quantizers. They differ only in their target."""

from edgequant._errors import Error, suggest
from edgequant._quantize.pt2e.quantizer import PlanQuantizer
from edgequant._targets import builtin_targets
from edgequant._targets.tosa_spec import TosaSpecification


class NeutronQuantizer(PlanQuantizer):
    """For NXP's eIQ Neutron NPU. It needs no SDK."""

    def __init__(self, target: str = "imxrt700", is_qat: bool = False) -> None:
        chips = {each.neutron: each.name for each in builtin_targets() if each.neutron}
        if not isinstance(target, str) or target not in chips:
            raise Error(f"{target!r} is not a Neutron chip.{suggest(str(target), chips)} Use one of {list(chips)}.")
        super().__init__(chips[target], is_qat)


class TOSAQuantizer(PlanQuantizer):
    """For Arm's TOSA and Ethos-U, from a string such as "TOSA-1.0+INT" or a TosaSpecification."""

    def __init__(self, spec: str | TosaSpecification) -> None:
        self.tosa_spec = TosaSpecification.create_from_string(str(spec))
        super().__init__(str(self.tosa_spec), quantizes_the_rest=False)
        self._runs = "tosa"  # As in ExecuTorch, only lowering asks for the int16 extension.


class XNNPACKQuantizer(PlanQuantizer):
    """For ExecuTorch's XNNPACK delegate."""

    def __init__(self) -> None:
        super().__init__("xnnpack", quantizes_the_rest=False)


class CadenceQuantizer(PlanQuantizer):
    """For ExecuTorch's kernels on Cadence's DSPs."""

    def __init__(self, is_qat: bool = False) -> None:
        super().__init__("cadence", is_qat)
