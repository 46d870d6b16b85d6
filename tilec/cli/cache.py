"""Show or clear the compiled kernels and tuning results that are kept on disk."""

import argparse

from tilec.runtime import cache

_LABELS = {"program": "compiled kernels", "cubin": "cubins", "tuning": "tuning results"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete every entry")


def run(options: argparse.Namespace) -> None:
    if cache.folder() is None:
        print("The cache is off, as TILEC_CACHE_DIR is 'off'.")
        return
    if options.clear:
        cache.prune(0)
    print(f"{cache.folder()} (limit {cache.MAX_BYTES // 2**20} MiB)")
    entries = cache.entries()
    for kind in cache.KINDS:
        sizes = [status.st_size for path, status in entries.items() if path.suffix == f".{kind}"]
        print(f"  {_LABELS[kind]}: {len(sizes)}, in {sum(sizes) / 2**20:.1f} MiB")
