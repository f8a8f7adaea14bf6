"""Writes the docs' operator and target tables from the code. Run `python docs/tables.py` after changing either."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from edgequant._capture.decompositions import FORMS, registry
from edgequant._lower.placement.legality import MEASURES, either
from edgequant._lower.rewrites import REWRITES
from edgequant._ops import Range, record
from edgequant._targets import builtin_targets, load_target

_BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _names(overloads):
    names = {overload.overloadpacket.__name__.replace("_to_copy", "to") for overload in overloads}
    return sorted(name for name in names if name[0] != "_")


def operators():
    spellings = defaultdict(list)
    for overload, entries in record._SPELLINGS.items():
        for entry in entries:
            spellings[entry.op].append(overload)
    plain = sorted(op.name for op, overloads in spellings.items() if _names(overloads) == [op.name])
    rows = [
        [f"`{op.name}`", _code(_names(overloads)), "its input's" if op.range is Range.SHARED else "its own"]
        for op, overloads in sorted(spellings.items(), key=lambda entry: entry[0].name)
        if op.name not in plain
    ]
    return _table(["Operator", "ATen spellings", "Scale"], rows) + f"\nUnder their ATen names: {_code(plain)}.\n"


def composites():
    wide = _names(overload for overload, rules in registry._RULES.items() if all(rule.wide for rule in rules))
    rest = set(_names(registry._RULES)) - set(wide) - set(_names(record._SPELLINGS))
    return _table(["Precision", "Operators"], [["16 bits inside", _code(wide)], ["As selected", _code(sorted(rest))]])


def targets():
    families = defaultdict(list)
    for target in builtin_targets():
        families[target.summary].append(target)
    rows = []
    for summary, members in families.items():
        first = members[0]
        precisions = [
            re.sub(r"w8$", "w2 to w8", name) for name in first.precisions if not re.fullmatch(r"a\d+w[2-7]", name)
        ]
        rows.append([_code(t.name for t in members), summary, ", ".join(precisions), _code(first.formats)])
    return _table(["Target", "For", "Precisions", "Formats"], rows)


def choices():
    return _table(
        ["Field", "May hold"], [["`decompose`", _code(sorted(FORMS))], ["`rewrites`", _code(sorted(REWRITES))]]
    )


def _bounds(limits):
    most = [f"{MEASURES[key].words} ≤ {most:,}" for key, most in limits.most.items()]
    return "; ".join(most + [f"{MEASURES[key].words} {either(choices)}" for key, choices in limits.among.items()])


def _npu(target):
    """Operators with the same limits share a row."""
    npu, rows = load_target(target).npu, defaultdict(list)
    for name, limits in npu.operators.items():
        rows[", ".join(limits.types or npu.types), _bounds(limits)].append(name)
    return _table(["Operator", "Types", "Limits"], [[_code(names), *key] for key, names in rows.items()])


def _kernels(table, *header):
    rows = [
        [
            f"{_code(limit.operators)} in {either(limit.types)}",
            _bounds(limit) or "never",
            limit.effect,
            f"`{limit.form}`" if limit.form else "none",
            _code(limit.source.split(", ")),
        ]
        for limit in getattr(load_target("tflite-micro").kernels, table).values()
    ]
    return _table(["Operator", *header, "Form", "Source"], rows)


u55, u85, neutron = (partial(_npu, name) for name in ("ethos-u55-128", "ethos-u85-256", "neutron"))
kernel_limits = partial(_kernels, "limits", "Right for", "Otherwise")
slow_kernels = partial(_kernels, "slow", "Tuned for", "Otherwise")


def filled(text):
    return _BLOCK.sub(lambda block: block[1] + globals()[block[2]]() + block[3], text)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        if (text := page.read_text()) != filled(text):
            page.write_text(filled(text))
