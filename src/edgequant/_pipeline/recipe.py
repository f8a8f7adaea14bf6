"""recipe.toml: a build's precisions, in a form that a person can edit and that compile can replay."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit
from torch import fx, nn

from edgequant._capture.marks import FOLDED
from edgequant._errors import Error, suggest
from edgequant._quantize.layered import Layered, free_layers
from edgequant._quantize.selection import Selection
from edgequant._recover import Thinning
from edgequant._targets import Precision, Target
from edgequant._targets.files import read_toml, require_version
from edgequant._targets.typed import typed

from .arguments import selection_for, whole_number

_FORMAT_VERSION = 1
_FLOAT = "float"
_TABLES = {
    "overrides": "Names and globs, with the modules inside them.",
    "types": "Module classes, with their subclasses.",
    "layers": "Each other module's own operators. \"\" is the model's forward.",
}


@dataclass(frozen=True)
class _Fields:
    format_version: int
    precision: str = "a8w8"
    group_size: int | None = None
    arena_cache_bytes: int | None = None
    overrides: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    layers: Mapping[str, str] = field(default_factory=dict)
    sparse: tuple[str, ...] = ()
    removed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """As in a search, the model is captured under `selection`, and `layers` come after: so both fold alike."""

    path: Path
    target: Target
    selection: Selection
    layers: Mapping[str, Precision | None]
    thinning: Thinning

    def applied_to(self, graph: fx.Graph, selection: Selection) -> Selection:
        free = free_layers(graph, selection)
        folded = {name for node in graph.find_nodes(op="placeholder") for name in node.meta.get(FOLDED, ())}
        for name in self.layers:
            if name not in free and name not in folded:
                raise Error(
                    f"{self.path}: [layers] has {name!r}, but the model runs no operator of such a module, or an "
                    f"override selects it. Correct or remove that line.{suggest(name, free)}"
                )
        return Layered.over(selection, self.layers, "the recipe")


def read_recipe(file: str | os.PathLike[str], target: Target) -> Recipe:
    if not isinstance(file, str | os.PathLike):
        raise Error(f"recipe must be the path of a recipe.toml or of a saved build, not {file!r:.80}.")
    path = Path(file, "recipe.toml") if Path(file).is_dir() else Path(file)
    table = read_toml(path, "recipe")
    require_version(path, table.get("format_version", _FORMAT_VERSION), _FORMAT_VERSION)
    for name in (*_TABLES, "removed"):
        if isinstance(table.get(name), dict) and any(isinstance(value, dict) for value in table[name].values()):
            raise Error(f'{path}: a name with dots in [{name}] needs quotes, as in "blocks.0.conv" = "a8w4".')
    given = typed(_Fields, table, str(path))
    try:
        return _checked(given, path, target)
    except Error as error:
        raise Error(f"{path}: {error}") from error


def _checked(given: _Fields, path: Path, target: Target) -> Recipe:
    def named(table: Mapping[str, str]) -> dict[str, str | None]:
        return {key: None if name == _FLOAT else name for key, name in table.items()}

    overrides = named(given.overrides) | {_class_named(key): name for key, name in named(given.types).items()}
    layers = selection_for(target, given.precision, named(given.layers), given.group_size, lenient=True).overrides
    selection = selection_for(target, given.precision, overrides, given.group_size, lenient=True)
    if given.group_size and not any(each and each.group_size for each in (*layers.values(), *selection.precisions())):
        raise Error("group_size applies only to the precision '8da4w', which nothing here has.")
    if given.arena_cache_bytes is not None:
        whole_number("arena_cache_bytes", given.arena_cache_bytes, 1)
        if target.vela is None:
            raise Error(f"arena_cache_bytes is for Vela, which target {target.name} does not use. Remove that line.")
        target = target.with_sram(given.arena_cache_bytes)
    thinning = Thinning(frozenset(given.sparse), {name: gone for name, gone in given.removed.items() if gone})
    if thinning and any(each and each.dynamic for each in (*layers.values(), *selection.precisions())):
        raise Error("sparse and [removed] are for static precisions. Remove them.")
    return Recipe(path, target, selection, {str(name): precision for name, precision in layers.items()}, thinning)


def _class_named(name: str) -> type:
    """Among the classes that are defined already: a recipe imports nothing."""
    # Libraries make subclasses that take their parent's name, and a parent is met first.
    classes = {_qualified(kind): kind for kind in reversed(list(_subclasses(nn.Module)))}
    if name not in classes:
        raise Error(f"[types] has {name!r}, which is no module class that is defined here.{suggest(name, classes)}")
    return classes[name]


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from _subclasses(subclass)


def _qualified(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def write_recipe(graph: fx.Graph, target: Target, selection: Selection, thinning: Thinning, how: str) -> str:
    """`how` says with what else the build was made."""
    chosen = selection.layers if isinstance(selection, Layered) else {}
    tables = {
        "overrides": {key: value for key, value in selection.overrides.items() if isinstance(key, str)},
        "types": {_qualified(key): value for key, value in selection.overrides.items() if isinstance(key, type)},
        "layers": {name: chosen.get(name, selection.default) for name in free_layers(graph, selection)},
    }
    fields = {
        "format_version": _FORMAT_VERSION,
        "precision": str(selection.default),
        "group_size": next((each.group_size for each in selection.precisions() if each.group_size), None),
        "arena_cache_bytes": target.vela and target.vela.arena_cache_bytes,
        "sparse": sorted(thinning.sparse),
    }
    document = tomlkit.document()
    document.add(tomlkit.comment(f"The precisions of a build for {target.name!a}, {how}."))
    document.add(tomlkit.comment("Replay them with eq.compile(..., recipe=PATH), or edgequant compile --recipe PATH."))
    document.update({name: value for name, value in fields.items() if value})
    for name, entries in tables.items():
        if entries:
            document[name] = tomlkit.table().comment(_TABLES[name])
            document[name].update({key: str(precision or _FLOAT) for key, precision in entries.items()})
    if thinning.removed:
        document["removed"] = tomlkit.table().comment("The output channels that each layer goes without.")
        document["removed"].update({name: list(channels) for name, channels in thinning.removed.items()})
    return document.as_string()
