"""Keys and signed code, made as `emberfl task publish` makes them."""

import base64
import hashlib

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from emberfl_shared.publishing import archives, signatures
from emberfl_shared.wire.publications import Statement

OWNER = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
STRANGER = Ed25519PrivateKey.from_private_bytes(bytes(range(1, 33)))


def public(key):
    openssh = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    return key.public_key().public_bytes(*openssh).decode()


def write_key(path, key=OWNER):
    """Returns the path of the .pub file beside it."""
    form = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
    path.write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    path.with_suffix(".pub").write_text(f"{public(key)} a comment\n")
    return path.with_suffix(".pub")


def signed(version, files=None, *, key=OWNER, task="task", packed=None):
    """The publication and its archive."""
    packed = packed or archives.pack(files or {"task.py": f"version = {version!r}".encode()})
    sha256 = hashlib.sha256(packed).hexdigest()
    statement = Statement(task=task, entry="task.py:Mine", version=version, sha256=sha256)
    return signatures.sign(statement, key), packed


def request(publication, packed, **more):
    archive = base64.b64encode(packed).decode()
    return {"publication": publication.model_dump(), "archive": archive, **more}
