"""Compares the PTX that two commits make of the same kernels, and lists those that differ.

The kernels are the working tree's samples, workloads, `tilec.ops` with its gradients, and random
kernels. What each commit made is kept in build/ptx, so a second comparison is quick.
"""

import argparse
import difflib
import hashlib
import io
import os
import re
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CORPUS = ("samples", "benchmarks/workloads", "tests/random_kernels", "tools/corpus.py")
NUMBERED = re.compile(r"%[a-z]+\d+\b|\$L__\w+")


def instructions(ptx):
    """The lines that reach the assembler, without source locations and declared registers."""
    lines = (" ".join(line.partition("//")[0].split()) for line in ptx.splitlines())
    return [line for line in lines if line and not line.startswith((".loc ", ".file ", ".reg "))]


def renumbered(lines):
    """With registers and labels numbered as they first appear."""
    names = {}
    return [NUMBERED.sub(lambda x: names.setdefault(x[0], f"%{len(names)}"), x) for x in lines]


def shapes(lines):
    return Counter(NUMBERED.sub("%", line) for line in lines)


def verdict(old, new):
    """None if two programs are the same, or else how they differ."""
    old, new = instructions(old), instructions(new)
    if renumbered(old) == renumbered(new):
        return None
    if shapes(old) == shapes(new):
        return "reordered"
    fewer, more = shapes(old) - shapes(new), shapes(new) - shapes(old)
    return f"changed: -{fewer.total()} +{more.total()} of {len(old)} lines"


def _digest(paths):
    files = sorted(file for path in paths for file in (path, *path.rglob("*.py")) if file.is_file())
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def _package(commit):
    """The folder that holds a commit's tilec; with None, the working tree's."""
    if commit is None:
        return ROOT
    folder = ROOT / "build" / "ptx" / _git("rev-parse", f"{commit}:tilec").decode()[:12]
    if not folder.exists():
        zipped = _git("archive", "--format=zip", commit, "tilec")
        zipfile.ZipFile(io.BytesIO(zipped)).extractall(folder)
    return folder


def start(commit, options):
    """The process that compiles the kernels with this commit, and the folder that it fills."""
    package = _package(commit)
    key = _digest([package / "tilec"]) + "-" + _digest([ROOT / name for name in CORPUS])
    (folder := ROOT / "build" / "ptx" / key).mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "tools.corpus", folder, str(options.random), options.only]
    settings = {"PYTHONPATH": str(ROOT), "TILEC_CACHE_DIR": "off"}
    return subprocess.Popen(command, cwd=package, env=os.environ | settings), folder


def main():
    parser = argparse.ArgumentParser("python -m tools.ptx_diff", description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit (default: HEAD)")
    parser.add_argument("new", nargs="?", help="a commit (default: the working tree)")
    parser.add_argument("--random", type=int, default=300, help="random kernels (default: 300)")
    parser.add_argument("--only", default="", metavar="TEXT", help="kernels with this in the name")
    parser.add_argument("--show", action="store_true", help="print the lines that differ")
    options = parser.parse_args()
    processes, folders = zip(*(start(x, options) for x in (options.old, options.new)), strict=True)
    if {process.wait() for process in processes} != {0}:
        sys.exit("the kernels could not all be compiled")

    def is_asked_for(name):
        number = re.match(r"random (\d+)", name)
        return options.only in name and not (number and int(number[1]) >= options.random)

    found = {path.name for folder in folders for path in folder.glob("*.ptx")}
    counts = Counter()
    for name in sorted(filter(is_asked_for, found)):
        old, new = ((x / name).read_text() if (x / name).exists() else "" for x in folders)
        difference = verdict(old, new)
        counts[(difference or "the same").partition(":")[0]] += 1
        if difference:
            print(f"{name.removesuffix('.ptx'):50} {difference}")
        if difference and options.show:
            sides = ([NUMBERED.sub("%", line) for line in instructions(x)] for x in (old, new))
            print(*list(difflib.unified_diff(*sides, n=2, lineterm=""))[2:], sep="\n")
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()) or "no kernels")
    return int(set(counts) != {"the same"})


if __name__ == "__main__":
    sys.exit(main())
