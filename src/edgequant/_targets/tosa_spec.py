"""Which TOSA a consumer accepts, as strings such as TOSA-1.0+INT+int16 say it."""

import re
from dataclasses import dataclass

from edgequant._errors import Error, suggest

_VERSIONS = ((1, 0), (1, 1))
_PROFILES = ("INT", "FP")
_LEVEL = "8k"
# Each extension, with the profiles that it can extend. u55 is no standard one, but the subset that Ethos-U55 runs.
_EXTENSIONS = {
    **dict.fromkeys(("int16", "int4", "doubleround", "inexactround", "u55"), ("INT",)),
    **dict.fromkeys(("bf16", "fp8e4m3", "fp8e5m2", "fft"), ("FP",)),
    **dict.fromkeys(("var", "cf", "dynamic"), _PROFILES),
}


@dataclass(frozen=True)
class TosaSpecification:
    """A version of TOSA with its profiles, extensions and level. `level` is "8k", or None for no limits."""

    version: tuple[int, int]
    profiles: frozenset[str]
    extensions: frozenset[str] = frozenset()
    level: str | None = None

    @classmethod
    def create_from_string(cls, text: str) -> "TosaSpecification":
        """Read `TOSA-<version>`, then profiles, extensions and a level, each after a `+`, in any order or case."""

        def refuse(cause: str) -> Error:
            return Error(f"{text!r} is not a TOSA specification: {cause} An example is 'TOSA-1.0+INT+int16'.")

        if not isinstance(text, str):
            raise refuse("it is not a string.")
        head, *words = text.strip().lower().split("+")
        if not (match := re.fullmatch(r"tosa-([0-9])\.([0-9]{1,2})(\.0)?", head)):
            raise refuse("it must start with TOSA-1.0 or TOSA-1.1.")
        if (version := (int(match[1]), int(match[2]))) not in _VERSIONS:
            raise refuse("the version must be 1.0 or 1.1.")
        known = {word.lower(): word for word in (*_PROFILES, *_EXTENSIONS, _LEVEL)}
        for word in words:
            if word not in known:
                raise refuse(f"{word!r} is no profile, extension or level.{suggest(word, known.values())}")
            if words.count(word) > 1:
                raise refuse(f"it has {known[word]} twice.")
        profiles = frozenset(profile for profile in _PROFILES if profile.lower() in words)
        if not profiles:
            raise refuse("it needs a profile, INT or FP.")
        extensions = [word for word in words if word in _EXTENSIONS]
        for extension in extensions:
            if profiles.isdisjoint(_EXTENSIONS[extension]):
                raise refuse(f"the extension {extension} needs the profile {_EXTENSIONS[extension][0]}.")
        return cls(version, profiles, frozenset(extensions), _LEVEL if _LEVEL in words else None)

    def __str__(self) -> str:
        chosen = {*self.profiles, *self.extensions, self.level}
        words = [word for word in (*_PROFILES, *_EXTENSIONS, _LEVEL) if word in chosen]
        return "+".join(["TOSA-{}.{}".format(*self.version), *words])
