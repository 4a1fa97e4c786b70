"""A signed version of a task's code. docs/publishing-tasks.md says how it travels."""

import base64
import hashlib
import json
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from emberfl_shared.fields import Label, Message, Name, Sha256

VERSION_PATTERN = r"^[0-9]{1,18}(\.[0-9]{1,18}){0,5}$"
KEY_PATTERN = r"^(ssh-ed25519|ssh-rsa|ecdsa-sha2-nistp(256|384|521)) [A-Za-z0-9+/]+={0,2}$"
MOST_TRUSTED, MOST_KEPT = 20, 10  # keys on a device, and its earlier versions of one task
TRUSTS = "trusts."  # With a key's id, this is one of an agent's capabilities.


def is_plain_path(path: str) -> bool:
    """Whether it stays within its folder, and names nothing hidden."""
    parts = path.split("/")
    return path.isprintable() and "\\" not in path and all(p and p[0] != "." for p in parts)


def _plain_entry(entry: str) -> str:
    where, _, class_name = entry.rpartition(":")
    if not (is_plain_path(where) and class_name.isidentifier()):
        raise ValueError("use file.py:Class or package.module:Class, within the archive")
    return entry


def _blob_of(key: str) -> bytes:
    return base64.b64decode(key.split()[1])


Version = Annotated[str, Field(pattern=VERSION_PATTERN)]
# As in a .pub file, without the comment.
SshKey = Annotated[
    str, Field(pattern=KEY_PATTERN, max_length=3000), AfterValidator(lambda k: _blob_of(k) and k)
]


def rank(version: str | None) -> tuple[int, ...]:
    """For comparing versions. One that is not made of numbers is below all others."""
    if version and re.fullmatch(VERSION_PATTERN, version):
        return tuple(map(int, version.split(".")))
    return ()


def key_id(key: str) -> str:
    return hashlib.sha256(_blob_of(key)).hexdigest()[:16]


def key_fingerprint(key: str) -> str:
    """As `ssh-keygen -l` prints it."""
    digest = hashlib.sha256(_blob_of(key)).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


class Statement(Message):
    """All that a signature covers."""

    task: Name
    entry: Annotated[Label, AfterValidator(_plain_entry)]
    version: Version
    sha256: Sha256  # of the archive

    def signed_bytes(self) -> bytes:
        """The first line keeps the signature from passing for any other use of the key."""
        fields = json.dumps([self.task, self.entry, self.version, self.sha256])
        return f"emberfl task code, format 1\n{fields}".encode()


class Publication(Statement):
    key: SshKey
    signature: Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$", max_length=4096)]
