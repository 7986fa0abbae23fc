"""Content digests of files, cached in the zoo's state directory so that an idle run reads no file's content."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

STATE_DIRECTORY = Path(".snakemake/zooquant")
DIGEST_CACHE = STATE_DIRECTORY / "digests.txt"
DIGEST_LENGTH = 16
TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # of the coarsest file system


def hash_strings(strings: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(strings).encode(errors="replace")).hexdigest()[:DIGEST_LENGTH]


def hash_files(paths: Iterable[str]) -> str:
    """A digest of the paths and contents. A directory counts only through those of its files that are listed."""
    return hash_strings(f"{path} {hash_file(path)}" for path in paths)


def hash_file(path: str) -> str:
    """The digest of the content, or the reason why there is none.

    The cache key includes the inode and ctime, which a copy that preserves size and mtime still changes.
    """
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return "not a regular file"
        key = hash_strings([path, f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"])
        digests = _load_digests(os.getcwd())
        if key in digests:
            return digests[key]
        # A second write within the timestamp resolution could leave the key unchanged.
        is_cacheable = abs(time.time_ns() - status.st_ctime_ns) > TIMESTAMP_RESOLUTION_NS
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
    except (OSError, ValueError) as error:
        return type(error).__name__
    if is_cacheable:
        digests[key] = digest
        with suppress(OSError), open(DIGEST_CACHE, "a", encoding="ascii") as log:
            log.write(f"{key} {digest}\n")
    return digest


@cache
def _load_digests(zoo_directory: str) -> dict[str, str]:
    """The cache is append-only, so that processes can share it. A partly written line is skipped."""
    with suppress(OSError):
        lines = Path(zoo_directory, DIGEST_CACHE).read_text(encoding="ascii", errors="replace").splitlines()
        return {line[:DIGEST_LENGTH]: line[-DIGEST_LENGTH:] for line in lines if len(line) == 2 * DIGEST_LENGTH + 1}
    return {}
