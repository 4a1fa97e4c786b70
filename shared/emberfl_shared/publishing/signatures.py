"""Signs and verifies with keys as `ssh-keygen` makes them: Ed25519, ECDSA and RSA."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa

from emberfl_shared.errors import EmberError
from emberfl_shared.wire.publications import KEY_PATTERN, Publication, Statement

LEAST_RSA_BITS, MAX_KEY_BYTES = 2048, 1 << 16
_HASH = hashes.SHA256()
_PSS = padding.PSS(padding.MGF1(_HASH), padding.PSS.DIGEST_LENGTH)
_REMEDY = "make one with `ssh-keygen -t ed25519 -f KEY`"

PrivateKey = ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
_PublicKey = ed25519.Ed25519PublicKey | ec.EllipticCurvePublicKey | rsa.RSAPublicKey


def read_public_key(path: Path) -> str:
    content = _read(path)
    if b"PRIVATE KEY" in content:
        raise EmberError(f"{path} is a private key, which no device needs; give its .pub file")
    lines = content.decode(errors="replace").strip().splitlines()
    if len(lines) != 1:
        raise EmberError(f"{path} must hold one public key, on one line; {_REMEDY}")
    return _text_of(_load_public(" ".join(lines[0].split()[:2]), str(path)))


def read_private_key(path: Path, ask_passphrase: Callable[[], str]) -> PrivateKey:
    content = _read(path)
    if b"BEGIN OPENSSH PRIVATE KEY" not in content:
        if path.suffix == ".pub":
            raise EmberError(f"{path} is the public key; sign with {path.with_suffix('')}")
        raise EmberError(f"{path} is no private key in OpenSSH's format; {_REMEDY}")
    passphrase = None
    try:
        try:
            key = serialization.load_ssh_private_key(content, None)
        except TypeError:  # It is encrypted.
            passphrase = ask_passphrase().encode()
            key = serialization.load_ssh_private_key(content, passphrase)
    except UnsupportedAlgorithm as error:
        raise EmberError(f"cannot use {path} ({error}); {_REMEDY}") from None
    except (TypeError, ValueError):
        cause = "it is damaged" if passphrase is None else "the passphrase is wrong"
        raise EmberError(f"cannot read {path}: {cause}") from None
    if not isinstance(key, PrivateKey):
        raise EmberError(f"{path} is no Ed25519, ECDSA or RSA key; {_REMEDY}")
    _load_public(_text_of(key.public_key()), str(path))
    return key


def sign(statement: Statement, key: PrivateKey) -> Publication:
    message = statement.signed_bytes()
    if isinstance(key, rsa.RSAPrivateKey):
        signature = key.sign(message, _PSS, _HASH)
    elif isinstance(key, ec.EllipticCurvePrivateKey):
        signature = key.sign(message, ec.ECDSA(_HASH))
    else:
        signature = key.sign(message)
    return Publication(**dict(statement), key=_text_of(key.public_key()), signature=signature.hex())


def is_signed(publication: Publication) -> bool:
    """By the key that it names. Whether that one is trusted is for the caller to say."""
    signature, message = bytes.fromhex(publication.signature), publication.signed_bytes()
    try:
        key = _load_public(publication.key, "its key")
        if isinstance(key, rsa.RSAPublicKey):
            key.verify(signature, message, _PSS, _HASH)
        elif isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(signature, message, ec.ECDSA(_HASH))
        else:
            key.verify(signature, message)
    except (InvalidSignature, EmberError):
        return False
    return True


def _load_public(text: str, title: str) -> _PublicKey:
    key = None
    if re.fullmatch(KEY_PATTERN, text):
        with suppress(ValueError, NotImplementedError, UnsupportedAlgorithm):
            key = serialization.load_ssh_public_key(text.encode())
    if not isinstance(key, _PublicKey):
        raise EmberError(f"{title} is no Ed25519, ECDSA or RSA key of OpenSSH's; {_REMEDY}")
    if isinstance(key, rsa.RSAPublicKey) and key.key_size < LEAST_RSA_BITS:
        raise EmberError(f"{title} is an RSA key of under {LEAST_RSA_BITS} bits; {_REMEDY}")
    return key


def _text_of(key: _PublicKey) -> str:
    openssh = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    return key.public_bytes(*openssh).decode()


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_KEY_BYTES)
    except OSError as error:
        raise EmberError(f"cannot read the key {path}: {error.strerror}") from None
