"""Authenticated encryption of checkpoints, so that only the device can read or alter its own.

ChaCha20-Poly1305 is used because a Raspberry Pi 4 has no AES instructions. Each blob has its own
key, so a chunk's number is a safe nonce. docs/formats.md describes the bytes.
"""

import itertools
import secrets
from collections.abc import Iterable, Iterator

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from emberfl_agent.pieces import pieces_of
from emberfl_shared.errors import BadBlobError

MAGIC = b"EMBS"
VERSION = 1
CHUNK_BYTES = 64 << 10

_PREFIX = MAGIC + bytes([VERSION])
_SALT_BYTES = 32
_TAG_BYTES = 16


def seal(chunks: Iterable[bytes], secret: bytes, context: bytes) -> Iterator[bytes]:
    """Encrypt a stream. `context` is not stored; `unseal` must be given the same."""
    salt = secrets.token_bytes(_SALT_BYTES)
    cipher = _cipher(secret, salt)
    yield _PREFIX + salt
    for number, piece in enumerate(pieces_of(chunks, itertools.repeat(CHUNK_BYTES))):
        yield cipher.encrypt(_nonce(number, last=len(piece) < CHUNK_BYTES), piece, context)


def unseal(chunks: Iterable[bytes], secret: bytes, context: bytes) -> Iterator[bytes]:
    """Yield only verified bytes. The blob is known to be whole once the iterator has ended."""
    full = CHUNK_BYTES + _TAG_BYTES
    pieces = pieces_of(
        chunks, itertools.chain([len(_PREFIX) + _SALT_BYTES], itertools.repeat(full))
    )
    cipher = _cipher(secret, _salt_in(next(pieces)))
    for number, piece in enumerate(pieces):
        try:
            yield cipher.decrypt(_nonce(number, last=len(piece) < full), piece, context)
        except InvalidTag:
            raise BadBlobError(
                "the sealed data is damaged or cut short, or belongs to another device or "
                "other work"
            ) from None


def _salt_in(header: bytes) -> bytes:
    if len(header) < len(_PREFIX) + _SALT_BYTES:
        raise BadBlobError("the sealed data is cut short")
    if not header.startswith(MAGIC):
        raise BadBlobError("these bytes were not sealed by emberfl")
    if (version := header[len(MAGIC)]) != VERSION:
        raise BadBlobError(
            f"the sealed data has format version {version}; this emberfl reads {VERSION}"
        )
    return header[len(_PREFIX) :]


def _cipher(secret: bytes, salt: bytes) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(HKDF(SHA256(), length=32, salt=salt, info=_PREFIX).derive(secret))


def _nonce(number: int, *, last: bool) -> bytes:
    return number.to_bytes(11, "big") + bytes([last])
