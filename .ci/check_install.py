"""Install the package as a user would, in a new environment outside the checkout, and try every back end."""

import argparse
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]


def lowest_versions() -> str:
    """A constraints file that holds each dependency at its lower bound."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [
        *project["dependencies"],
        *(r for extra in project["optional-dependencies"].values() for r in extra),
    ]
    return "".join(f"{found[1]}=={found[2]}\n" for r in requirements if (found := re.match(r"([\w-]+)>=([\w.]+)", r)))


def check(versions: str, source: str | None, folder: Path) -> None:
    def python(*words: str | Path) -> None:
        interpreter = folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
        subprocess.run([interpreter, "-I", *words], cwd=folder, check=True)

    venv.create(folder / "venv", with_pip=True)
    if source is None:
        python("-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        source = next(folder.glob("*.whl")).as_uri()
    (pins := folder / "pins.txt").write_text(lowest_versions() if versions == "lowest" else "")
    python("-m", "pip", "install", "--quiet", "--no-compile", "--constraint", pins, f"edgequant[all] @ {source}")
    python(ROOT / ".ci" / "try_install.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="?", choices=["newest", "lowest"], help="of the dependencies (default: both)")
    parser.add_argument(
        "--source", help="a URL for pip, such as git+file://localhost/path (default: a wheel of this checkout)"
    )
    arguments = parser.parse_args()
    for versions in [arguments.versions] if arguments.versions else ["newest", "lowest"]:
        print(f"== With the {versions} dependencies", flush=True)
        with TemporaryDirectory(prefix="edgequant-install-") as folder:
            check(versions, arguments.source, Path(folder))
