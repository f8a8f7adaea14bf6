"""What a call asks for, checked once and before any work."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from edgequant._backends.table import BACKENDS, backend
from edgequant._backends.vendor import require_package
from edgequant._build.pixels import Pixels
from edgequant._errors import Error, suggest
from edgequant._lower import check_rewrites
from edgequant._lower.placement import check_limits
from edgequant._quantize.selection import Selection
from edgequant._recover import Thinning
from edgequant._targets import Target, load_target

from .arguments import one_of, selection_for, usable_device, whole_number
from .budget import Budget, require_measurable
from .recipe import Recipe, read_recipe
from .training import Training

Location = str | os.PathLike[str]
# A build's header must not hide one that firmware includes.
_C_HEADERS = ("assert", "complex", "errno", "float", "limits", "math", "signal", "string", "threads", "time")


@dataclass(frozen=True)
class Options:
    """For a graph that is already quantized there is no `effort`, and an `io` of None is left to its precisions."""

    target: Target
    selection: Selection
    effort: str | None
    io: str | None
    layout: str
    name: str
    device: torch.device
    seed: int
    group_size: int
    dynamic_shapes: Any
    budget: Budget | None
    recipe: Recipe | None
    pixels: Pixels | None
    state: Mapping[str | int, str | int]
    context: int | None
    split_outputs: bool
    training: Training | None
    thinning: Thinning

    @classmethod
    def checked(
        cls,
        target: Location,
        *,
        is_quantized: bool = False,
        precision: str | None = None,
        overrides: Mapping[Any, str | None] | None = None,
        effort: str = "default",
        budget: Budget | None = None,
        recipe: Location | None = None,
        io: str | None = None,
        layout: str = "auto",
        name: str | None = None,
        device: str | torch.device = "cpu",
        seed: int = 0,
        group_size: int | None = None,
        dynamic_shapes: Any = None,
        pixels: Pixels | None = None,
        state: Mapping[str | int, str | int] | None = None,
        context: int | None = None,
        split_outputs: bool = False,
        training: Training | None = None,
        **vela: Any,
    ) -> "Options":
        chosen, replayed = load_target(target), None
        _check_formats(chosen)
        _refuse_untaken(chosen, name=name, context=context, **vela)
        chosen = _with_vela(chosen, **vela)
        if is_quantized:
            selection = Selection(None)
        elif recipe is None:
            precision = ("a8w8" if context is None else "dynamic") if precision is None else precision
            is_searched = budget is not None and precision == "dynamic"
            selection = selection_for(chosen, precision, overrides, group_size, lenient=is_searched)
        else:
            beside = {"precision": precision, "overrides": overrides, "group_size": group_size, "budget": budget}
            if given := [key for key, value in beside.items() if value is not None]:
                raise Error(f"A recipe sets every precision, so leave out {' and '.join(given)}, or edit the recipe.")
            replayed = read_recipe(recipe, chosen)
            chosen, selection = replayed.target, replayed.selection
        if budget is not None:
            require_measurable(budget, chosen)
            chosen = chosen.with_sram(int(budget.sram_kib * 1024)) if budget.sram_kib else chosen
        if dynamic_shapes is not None and not chosen.dynamic_shapes:
            raise Error(f"Target {chosen.name} runs static shapes only, so leave out dynamic_shapes or use 'xnnpack'.")
        if not isinstance(pixels, Pixels | None):
            raise Error(f"pixels must be an edgequant.Pixels, such as Pixels(mean, std, raw=True), not {pixels!r:.80}.")
        if not isinstance(state, Mapping | None):
            raise Error(f"state maps each input to the output that feeds it, as in {{'h': 1}}, not {state!r:.80}.")
        if not isinstance(split_outputs, bool):
            raise Error(f"split_outputs must be True or False, not {split_outputs!r:.80}.")
        if not isinstance(training, Training | None):
            raise Error(
                f"training must be an edgequant.Training, such as Training(data, steps=500), not {training!r:.80}."
            )
        whole_number("seed", seed, 0)
        if context is not None:
            _check_context(context, selection, dynamic_shapes=dynamic_shapes, pixels=pixels, state=state or None)
        io = _io_for(selection, io)
        if io == "float" or (io == "uint8" and selection.default and selection.default.activation_bits == 8):
            selection = replace(selection, io=None if io == "float" else selection.default)
        return cls(
            chosen,
            selection,
            None if is_quantized else one_of("effort", effort, ("fast", "default", "best")),
            io,
            one_of("layout", layout, ("auto", "model")),
            "model" if name is None else _c_name(name),
            usable_device(device),
            seed,
            group_size or 32,
            dynamic_shapes,
            budget,
            replayed,
            pixels,
            dict(state or {}),
            context,
            split_outputs,
            training,
            replayed.thinning if replayed else Thinning(),
        )

    @property
    def any_shape(self) -> bool:
        return self.dynamic_shapes is not None or self.context is not None

    def require_packages(self) -> None:
        """Those that writing the files needs. Placing operators needs none."""
        for name in self.target.formats:
            for package, extra in backend(name).needs(self.target).items():
                require_package(package, extra, f"Target {self.target.name}")
            backend(name).check(self.target)


def _check_formats(target: Target) -> None:
    check_rewrites(target)
    check_limits(target)
    for index, name in enumerate(target.formats):
        if name not in BACKENDS:
            raise Error(f"Target {target.name}: formats cannot hold {name!r}.{suggest(name, BACKENDS)}")
        lacking = [f"{other} before it" for other in backend(name).follows if other not in target.formats[:index]]
        lacking += [f"the field {field!r}" for field in backend(name).fields if getattr(target, field) is None]
        if lacking:
            raise Error(f"Target {target.name}: the {name} format needs {' and '.join(lacking)}.")
    runs = {runtime: name for name, row in BACKENDS.items() for runtime in row.runtimes}
    if not target.formats or (target.runtime is not None and runs.get(target.runtime) not in target.formats):
        raise Error(
            f"Target {target.name}: the runtime {target.runtime!r} runs none of its formats, {list(target.formats)}. "
            f"The runtimes are {', '.join(f'{runtime} for {name}' for runtime, name in runs.items())}."
        )


def _refuse_untaken(target: Target, **options: object) -> None:
    taken = {option for name in target.formats for option in backend(name).options}
    if idle := [option for option, value in options.items() if value is not None and option not in taken]:
        lacks = {"name": "writes no C files", "context": "keeps no cache, as 'xnnpack' does"}
        lack = lacks.get(idle[0], "does not use Vela")
        raise Error(f"Target {target.name} {lack}, so {' and '.join(idle)} would do nothing.")


def _check_context(context: int, selection: Selection, **others: object) -> None:
    whole_number("context", context, 2)
    if given := [key for key, value in others.items() if value is not None]:
        raise Error(f"context= sets a decoder's inputs and its state, so leave out {' and '.join(given)}.")
    if static := sorted(str(each) for each in selection.precisions() if not each.dynamic):
        raise Error(f"A decoder's activations take no fixed range, so use 'dynamic' or '8da4w', not {static[0]!r}.")


def _with_vela(
    target: Target,
    system_config: str | None = None,
    memory_mode: str | None = None,
    vela_config: Location | None = None,
    vela_flags: Sequence[str] | None = None,
) -> Target:
    """With the user's settings in place of its own."""
    if isinstance(vela_flags, str):
        raise Error(f"vela_flags must be a list of words, such as {vela_flags.split()!r}, not one string.")
    settings: dict[str, Any] = {
        "system_config": system_config,
        "memory_mode": memory_mode,
        "config_file": None if vela_config is None else os.fspath(vela_config),
        "flags": None if vela_flags is None else tuple(vela_flags),
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    return replace(target, vela=replace(target.vela, **settings)) if target.vela else target


def _io_for(selection: Selection, io: str | None) -> str | None:
    default = selection.default
    if io is None:
        return None if default is None else "float" if default.dynamic else "integer"
    if one_of("io", io, ("integer", "uint8", "float")) != "float" and default and default.dynamic:
        raise Error(f"Precision {default} keeps activations in float, so io must be 'float', not {io!r}.")
    return io


def _c_name(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII)):
        raise Error(f"name starts C symbols, so give a letter and up to 39 letters, digits or _, not {name!r:.80}.")
    if name.lower() in _C_HEADERS or re.fullmatch("std(int|def|io|lib|bool|arg)", name.lower()):
        raise Error(f"{name}.h would hide a standard C header. Give another name, such as {name}_model.")
    return name
