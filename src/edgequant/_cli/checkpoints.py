"""--weights: a checkpoint's tensors, wherever in it they lie. Nothing else is unpickled."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from edgequant._build.manifest import leaves
from edgequant._errors import Error

from .console import note


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its tensors, by the keys that lead to each, joined with dots."""
    import torch
    from safetensors.torch import load_file

    if not path.is_file():
        raise Error(f"{path} does not exist. Check the path.")
    try:
        is_pickle = path.suffix.lower() != ".safetensors"
        content = torch.load(path, map_location="cpu", weights_only=True) if is_pickle else load_file(path)
    except Exception as error:  # The unpickler and the parsers raise many types.
        foreign = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"holds a pickled {foreign[1]}, which could run code" if foreign else "is damaged or is not a checkpoint"
        )
        raise Error(f"{path} {cause}. Save the weights alone: torch.save(model.state_dict(), path).") from error
    named = {".".join(map(str, keys)): leaf for keys, leaf in leaves(content) if isinstance(leaf, torch.Tensor)}
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in named.items()}  # torch.compile adds it.


def weights_for(model: Any, tensors: dict[str, Any], path: Path) -> dict[str, Any]:
    """Those under the prefix, such as "state_dict.module.", that gives most of the model's own names."""
    wanted = model.state_dict()
    starts = ((name, start) for name in tensors for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))))
    matches = Counter(name[:start] for name, start in starts if name[start:] in wanted)
    if not matches:
        raise Error(f"{path} has none of the model's weights: it has {list(tensors)[:3]}, for {list(wanted)[:3]}.")
    most = max(matches.values())
    prefix, *others = sorted(
        (p for p, count in matches.items() if count == most), key=lambda p: ("ema" in p.lower(), len(p))
    )
    if others:
        note(f"{path} holds several sets of weights. {prefix!r} was taken, and not {', '.join(map(repr, others))}.")
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def load_weights(model: Any, weights: dict[str, Any], path: Path) -> None:
    """Every tensor of the model must be given, though one that is shared needs only one of its names."""
    own = model.state_dict(keep_vars=True)
    try:
        missing, spare = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise Error(f"{path} does not fit the model: {str(error).splitlines()[1].strip()}") from error
    given = {id(own[name]) for name in weights if name in own}
    if missing := [name for name in missing if id(own[name]) not in given]:
        raise Error(
            f"{path} lacks {len(missing)} of the model's tensors, such as {missing[:3]}. Check that it is this model's."
        )
    if spare:
        note(f"{len(spare)} tensor(s) of {path} are not the model's, and were passed over, such as {spare[:3]}.")
