"""The disk cache: plain bytes under a digest of everything that they depend on.

It can only save time. An entry carries a checksum of its key and contents, so a damaged one is a
miss; it appears by renaming, so processes may share the folder; and a failed write is ignored.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import tempfile
import zlib
from pathlib import Path

import platformdirs

from tilec.codegen import toolkit

MAX_BYTES = 2**30
KINDS = ("program", "cubin", "tuning")
_OUR_FILE = re.compile(rf"[0-9a-f]{{64}}\.({'|'.join(KINDS)})(\.\w+\.part)?")
_WRITES_PER_PRUNE = 128
_writes = itertools.count()


def folder() -> Path | None:
    """Where entries live, or None if the cache is off."""
    setting = os.environ.get("TILEC_CACHE_DIR")
    if setting == "off":
        return None
    return Path(setting) if setting else platformdirs.user_cache_path("tilec")


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def file_stamp(path: Path | None) -> tuple[str, int, int] | None:
    """Changes whenever the file is replaced."""
    return (str(path), path.stat().st_size, path.stat().st_mtime_ns) if path else None


@functools.cache
def compiler_digest() -> str:
    """Identifies everything between tile IR and PTX."""
    import llvmlite  # The top-level package alone does not load LLVM.

    package = Path(toolkit.__file__).parent.parent
    sources = sorted(path for part in ("ir", "codegen") for path in (package / part).rglob("*.py"))
    text = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
    return digest(text, llvmlite.__version__, file_stamp(toolkit.find_libdevice()))


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()


def read(kind: str, key: str) -> bytes | None:
    if (root := folder()) is None:
        return None
    path = root / f"{key}.{kind}"
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    if entry[:32] != _checksum(key, entry[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Pruning drops what was used longest ago.
    return zlib.decompress(entry[32:])


def write(kind: str, key: str, data: bytes) -> None:
    if (root := folder()) is None:
        return
    packed = zlib.compress(data, 1)
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        if next(_writes) % _WRITES_PER_PRUNE == 0:
            prune(MAX_BYTES)
        handle, partial = tempfile.mkstemp(".part", f"{key}.{kind}.", root)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, packed) + packed)
            os.replace(partial, root / f"{key}.{kind}")
        finally:
            Path(partial).unlink(missing_ok=True)


def entries() -> dict[Path, os.stat_result]:
    """The cache's own files. Anything else in the folder is the user's, and is never touched."""
    root, found = folder(), {}
    for path in root.glob("*") if root else ():
        if _OUR_FILE.fullmatch(path.name):
            with contextlib.suppress(OSError):  # Another process may have just removed it.
                found[path] = path.stat()
    return found


def prune(max_bytes: int) -> None:
    """Keep the most recently used entries that fit in `max_bytes`."""
    total = 0
    for path, status in sorted(entries().items(), key=lambda entry: -entry[1].st_mtime_ns):
        total += max(status.st_size, 1)
        if total > max_bytes:
            path.unlink(missing_ok=True)
