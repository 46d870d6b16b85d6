"""Run a sample, or save a copy to start from. With no name, list the samples."""

import argparse
import ast
import contextlib
from pathlib import Path

from tilec.cli.scripts import executed
from tilec.runtime import TileArgumentError, current_device, profile


def folder() -> Path:
    """A wheel holds the samples inside the package, and a checkout beside it."""
    package = Path(__file__).resolve().parent.parent
    return package / "samples" if (package / "samples").is_dir() else package.parent / "samples"


def samples() -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder().glob("*.py"))}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a sample, or 'all'")
    parser.add_argument(
        "--profile", action="store_true", help="simulate it, and show memory traffic by line"
    )
    parser.add_argument("--save", metavar="FILE", type=Path, help="write it here; do not run it")
    parser.add_argument("--check", action="store_true", help="fail if FILE is out of date")
    parser.add_argument("--force", action="store_true", help="replace a FILE that differs")


def run(options: argparse.Namespace) -> None:
    known = samples()
    if (options.check or options.force) and not options.save:
        raise TileArgumentError("--check and --force need --save FILE")
    if options.name is None and not options.save:
        for name, path in known.items():
            summary = (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
            print(f"{name:19}{summary}")
    elif options.name not in known and (options.save or options.name != "all"):
        hint = f"choose one of {', '.join(known)}"
        raise TileArgumentError(f"there is no sample named {options.name or ''!r}", hint=hint)
    elif options.save:
        _save(known[options.name], options)
    else:
        for path in known.values() if options.name == "all" else [known[options.name]]:
            simulator = _simulator() if options.profile else None
            with simulator or contextlib.nullcontext(), executed(path, "__main__"):
                if simulator:
                    print(simulator.report())


def _simulator() -> profile:
    device = current_device()
    return profile(device.name if device.kind == "sim" else "sim")


def _save(sample: Path, options: argparse.Namespace) -> None:
    text, file = sample.read_text("utf-8"), options.save
    present = file.read_text("utf-8", "replace") if file.exists() else None
    if present == text:
        print(f"{file} is up to date")
    elif options.check:
        problem = "does not exist" if present is None else "is out of date"
        raise TileArgumentError(f"{file} {problem}", hint="use --force in place of --check")
    elif present and not options.force:
        raise TileArgumentError(f"{file} exists and differs", hint="--force replaces it")
    else:
        file.write_text(text, "utf-8")
        print(f"wrote {file}")
