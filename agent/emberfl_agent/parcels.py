"""The files in which a front's outputs travel to a helper, and the signature that vouches for them.

Anybody can seal a parcel to a helper's key. So a helper opens only those whose hashes the device
has signed, along with the work that they are for.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import Field

from emberfl_agent import sealing
from emberfl_agent.storage.spool import named_hash
from emberfl_shared.errors import BadBlobError
from emberfl_shared.fields import Message
from emberfl_shared.privacy.envelopes import SUITE, digest_of, signing_key, work_digest
from emberfl_shared.system.durable import sha256_of, write_by_hash
from emberfl_shared.wire.protocol import Assignment
from emberfl_shared.wire.split import Handover, Unsplit

PACKING_LIST = "packing-list.json"
_CONTEXT = b"emberfl parcel 1"
_SEALED_KEY_BYTES = 80


class PackingList(Message):
    """What the trainer has made of a device's data, for one job."""

    parcels: list[str] = Field(default_factory=list)
    unsplit: Unsplit | None = None  # why there are none
    made_from: str = ""  # a digest of the task's set-up and of the data folder's listing
    only_round: int | None = None  # if the task may choose its samples by the round


def folder_for(spool: Path, device: str, job: str) -> Path:
    return spool / "parcels" / device / job


def digest_of_listing(data: Path, set_up: str) -> str:
    """It changes when any file does. Links are followed, to each folder once."""
    digest, seen = hashlib.sha256(os.fsencode(set_up)), set()
    alone = [(str(data.parent), list[str](), [data.name])] if data.is_file() else None
    for folder, below, files in alone or os.walk(data, followlinks=True):
        real = os.path.realpath(folder)
        below[:] = () if real in seen else sorted(below)
        seen.add(real)
        for name in sorted(files):
            with suppress(OSError):
                stat = Path(folder, name).stat()
                facts = (folder, name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                digest.update(ascii(facts).encode())
    return digest.hexdigest()


def helper_key(secret: bytes) -> str:
    """What a device's owner names."""
    return _private_key(secret).public_key().public_bytes_raw().hex()


def write(folder: Path, chunks: Iterable[bytes], key: str) -> str:
    """Returns its hash, which is its name."""

    def sealed() -> Iterator[bytes]:
        own = secrets.token_bytes(32)
        yield SUITE.encrypt(own, X25519PublicKey.from_public_bytes(bytes.fromhex(key)), _CONTEXT)
        yield from sealing.seal(chunks, own, _CONTEXT)

    return named_hash(write_by_hash(folder, "", sealed()))


def read(path: Path, secret: bytes) -> Iterator[bytes]:
    content = path.read_bytes()
    if sha256_of([content]) != named_hash(path):
        raise BadBlobError("its content has another hash")
    try:
        own = SUITE.decrypt(content[:_SEALED_KEY_BYTES], _private_key(secret), _CONTEXT)
    except InvalidTag:
        raise BadBlobError("it is sealed to another helper") from None
    return sealing.unseal([content[_SEALED_KEY_BYTES:]], own, _CONTEXT)


def keep_only(folder: Path, hashes: Iterable[str]) -> None:
    kept = set(hashes)
    for path in folder.glob("[0-9a-f]*"):
        if path.name[:64] not in kept:
            path.unlink(missing_ok=True)


def signed(handover: Handover, assignment: Assignment, secret: bytes) -> Handover:
    signature = signing_key(secret).sign(_statement(handover, assignment))
    return handover.model_copy(update={"signature": signature.hex()})


def is_signed(handover: Handover, assignment: Assignment, device_key: str) -> bool:
    key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(device_key))
    try:
        key.verify(bytes.fromhex(handover.signature), _statement(handover, assignment))
    except InvalidSignature:
        return False
    return True


def _statement(handover: Handover, assignment: Assignment) -> bytes:
    terms = handover.model_dump(exclude={"signature", "wanted"}, exclude_defaults=True)
    return digest_of("handover", terms, assignment.id, assignment.kind, work_digest(assignment))


def _private_key(secret: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(hmac.digest(secret, digest_of("helper"), "sha256"))
