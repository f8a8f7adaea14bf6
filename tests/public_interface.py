"""The public interface as lines of text, one a promise. Run this file to print them."""

import dataclasses
import inspect

import typer

import edgequant
from edgequant._cli import app


def parameters(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {index}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({parameter.name}{default}) {parameter.kind.description}{place}"


def described(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("edgequant")]
        if name not in ("Build", "Report", "Error"):  # Users get these, and do not make them.
            yield from parameters(name, value)
        members = {member for base in ours for member in vars(base) if member == "__call__" or member[0] != "_"}
        members |= {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        for member in members:
            found = getattr(value, member, None)
            yield from described(f"{name}.{member}", getattr(found, "__func__", found))


def lines():
    from edgequant._report import Report

    public = {name: getattr(edgequant, name) for name in edgequant.__all__} | {"Report": Report}
    found = [line for name, value in public.items() for line in described(name, value)]
    found += [f"qdq.{name}" for name in edgequant.qdq.__all__]
    for command, definition in typer.main.get_command(app).commands.items():
        found += [
            f"edgequant {command} {flag}{' (required)' * parameter.required}"
            for parameter in definition.params
            for flag in parameter.opts
        ]
    return sorted(found)


if __name__ == "__main__":
    print("\n".join(lines()))
