"""Files that are slow to make and safe to lose: kernels here, and engines in the server."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import platformdirs

log = logging.getLogger(__name__)

_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_dir() -> Path:
    return Path(os.environ.get("DETECTD_CACHE_DIR") or platformdirs.user_cache_dir("detectd"))


def read(name: str) -> bytes | None:
    """An entry, unless it is missing, cut or corrupt."""
    with suppress(OSError):
        stored = (cache_dir() / name).read_bytes()
        content = stored[_DIGEST_SIZE:]
        if hashlib.sha256(content).digest() == stored[:_DIGEST_SIZE]:
            return content
    return None


def write(name: str, content: bytes) -> None:
    """Store an entry atomically. A cache that cannot be written costs time, and nothing else."""
    path = cache_dir() / name
    partial = path.with_name(f"{path.name}.{os.urandom(6).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        partial.replace(path)
    except OSError as error:
        log.warning(
            "cannot cache %s (%s), so the next start makes it again; "
            "set DETECTD_CACHE_DIR to a writable folder with free space",
            path,
            error.strerror,
        )
        with suppress(OSError):
            partial.unlink()


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """The entry, made if need be. Of several processes that miss at once, one makes it."""
    if (content := read(name)) is not None:
        return content
    with ExitStack() as stack:
        with suppress(OSError):  # `write` reports a folder that is not writable
            stack.enter_context(filelock.FileLock(cache_dir() / f"{name}.lock"))
        if (content := read(name)) is None:
            content = make()
            write(name, content)
        return content
