"""The disk cache: plain bytes under a digest of everything that they depend on.

It can only save time. An entry carries a checksum of its key and contents, so a damaged one is a
miss; it appears by renaming, so processes may share the folder; and a failed write is ignored.

Tuning results lie in the same folder, but took a GPU's time to make. Only the user removes them,
and their names and layout are a stored format.
"""

import contextlib
import functools
import hashlib
import os
import re
import secrets
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from tilec.codegen import toolkit
from tilec.version import __version__

MAX_BYTES = 2**30  # Of the disposable entries.
# A choice is the tile of a graph's kernel, and ends with that kernel. A part is being written.
DISPOSABLE = ("program", "cubin", "sass", "estimate", "launcher", "choice", "part")
KINDS = (*DISPOSABLE, "tuning")
_OUR_FILE = re.compile(rf"[0-9a-f]{{64}}\.({'|'.join(KINDS)})(\.\w+\.part)?")
_BLOCK_BYTES = 4096  # The least that a file takes on a disk.


def folder() -> Path | None:
    """Where entries live, or None if the cache is off."""
    setting = os.environ.get("TILEC_CACHE_DIR", "")
    if setting.lower() == "off":
        return None
    if setting:
        return Path(os.path.expanduser(setting))
    import platformdirs  # Late, so that a checkout runs without it where the variable is set.

    try:
        return platformdirs.user_cache_path("tilec")
    except RuntimeError:  # A container's user may have no home.
        return None


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def file_stamp(path: Path | None) -> tuple[str, int, int] | None:
    """Changes whenever the file is replaced."""
    return (str(path), path.stat().st_size, path.stat().st_mtime_ns) if path else None


@functools.cache
def compiler_digest() -> str:
    """Identifies everything between tile IR and PTX, where NumPy folds the constants."""
    import llvmlite  # The top-level package alone does not load LLVM.
    import ml_dtypes

    package = Path(toolkit.__file__).parent.parent
    sources = sorted(path for part in ("ir", "codegen") for path in (package / part).rglob("*.py"))
    sources.append(Path(__file__).with_name("variants.py"))  # It drives the code generator.
    text = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
    libraries = [library.__version__ for library in (llvmlite, np, ml_dtypes)]
    return digest(text, __version__, libraries, file_stamp(toolkit.find_libdevice()))


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()


def read(kind: str, key: str) -> bytes | None:
    if (root := folder()) is None:
        return None
    path = root / f"{key}.{kind}"
    try:
        with path.open("rb") as file:
            entry, status = file.read(), os.fstat(file.fileno())
    except OSError:
        return None
    if kind == "launcher" and not _is_private(status):  # It is code that this process will run.
        return None
    if entry[:32] != _checksum(key, entry[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Pruning drops what was used longest ago.
    return zlib.decompress(entry[32:])


def _is_private(status: os.stat_result) -> bool:
    """Whether no other user can have written a file."""
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def write(kind: str, key: str, data: bytes) -> None:
    assert kind in KINDS  # Any other would never be pruned or cleared.
    if (root := folder()) is None:
        return
    packed = zlib.compress(data, 1)
    partial = root / f"{key}.{kind}.{secrets.token_hex(8)}.part"
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        # Listing a full folder takes seconds, so the key draws lots for it, once in MAX_BYTES / 64
        # on average. The odds that the quarter left free fills up with no draw are 1 in 10^7.
        if int(key, 16) % (MAX_BYTES // 64) < max(len(packed), _BLOCK_BYTES):
            prune(MAX_BYTES * 3 // 4)
        try:
            partial.write_bytes(_checksum(key, packed) + packed)
            partial.chmod(partial.stat().st_mode & ~0o022)
            partial.replace(root / f"{key}.{kind}")
        finally:
            partial.unlink(missing_ok=True)


def entries(kinds: Collection[str]) -> dict[Path, os.stat_result]:
    """The cache's own files. Anything else in the folder is the user's, and is never touched."""
    root, found = folder(), {}
    for path in root.glob("*") if root else ():
        if path.suffix[1:] in kinds and _OUR_FILE.fullmatch(path.name):
            with contextlib.suppress(OSError):  # Another process may have just removed it.
                found[path] = path.stat()
    return found


def prune(max_bytes: int) -> None:
    """Keep the most recently used of the disposable entries that fit in `max_bytes`."""
    total = 0
    for path, status in sorted(entries(DISPOSABLE).items(), key=lambda item: -item[1].st_mtime_ns):
        total += max(status.st_size, _BLOCK_BYTES)
        if total > max_bytes:
            with contextlib.suppress(OSError):  # In a shared folder, it may be another user's.
                path.unlink()


def clear(kinds: Collection[str]) -> None:
    for path in entries(kinds):
        path.unlink(missing_ok=True)
