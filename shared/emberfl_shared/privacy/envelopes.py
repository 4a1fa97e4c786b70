"""Seals each mask's seed to its key holder, bound to the work, and signs the lot."""

import hashlib
import hmac
import json
from collections.abc import Mapping, Sequence

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from emberfl_shared.wire.evaluation import Reason
from emberfl_shared.wire.masking import Envelope, Member, Section, Terms
from emberfl_shared.wire.protocol import Assignment

PROTOCOL = "emberfl secure aggregation 1"
SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
# These may differ between a round's devices, and none can make an update predictable: another
# kind has other sections, and `turns` sets secret noise. Any field that is not listed is the work.
_NOT_THE_WORK = {
    "id",
    "kind",
    "attempt",
    "plan",
    "seconds_left",
    "bases",
    "seeded",
    "checkpoint",
    "provided",
    "turns",
    "rival_local",
    "handover",
}


def digest_of(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps([PROTOCOL, *parts], sort_keys=True).encode()).digest()


def work_digest(assignment: Assignment) -> str:
    """A key holder sums only uploads that agree in this."""
    work = assignment.model_dump(mode="json", exclude=_NOT_THE_WORK, exclude_defaults=True)
    return digest_of("work", work).hex()


def terms_digest(terms: Terms) -> str:
    return digest_of("terms", terms.model_dump(mode="json", exclude_defaults=True)).hex()


def device_key(secret: bytes) -> str:
    """What a key holder's owner admits."""
    return signing_key(secret).public_key().public_bytes_raw().hex()


def holder_key(private: X25519PrivateKey) -> str:
    """What a device's owner pins."""
    return private.public_key().public_bytes_raw().hex()


def seal(
    assignment: Assignment,
    secret: bytes,
    sections: Sequence[Section],
    content_digest: bytes,
    withheld: Mapping[str, Reason],
) -> tuple[list[bytes], Envelope]:
    """A seed for each key holder, and the envelope.

    The same content gets the same seeds, so a cut changes no byte of the upload. Any other content
    gets others, or the difference of two uploads would be bare.
    """
    assert assignment.terms
    holders, key, work = assignment.terms.holders, device_key(secret), work_digest(assignment)
    context = _context(terms_digest(assignment.terms), work, assignment.id, key, sections)
    seeds = [
        hmac.digest(secret, digest_of("seed", context.hex(), h.key, content_digest.hex()), "sha256")
        for h in holders
    ]
    seals = [
        SUITE.encrypt(seed, X25519PublicKey.from_public_bytes(bytes.fromhex(h.key)), context).hex()
        for seed, h in zip(seeds, holders, strict=True)
    ]
    signature = signing_key(secret).sign(_statement(context, seals))
    return seeds, Envelope(
        work=work,
        sections=list(sections),
        seals=seals,
        key=key,
        signature=signature.hex(),
        withheld=dict(withheld),
    )


def signed_context(terms_sha256: str, assignment: str, envelope: Envelope) -> bytes | None:
    """What the seeds are bound to. None unless the envelope's key has signed just that."""
    context = _context(terms_sha256, envelope.work, assignment, envelope.key, envelope.sections)
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(envelope.key))
        key.verify(bytes.fromhex(envelope.signature), _statement(context, envelope.seals))
    except (InvalidSignature, ValueError):
        return None
    return context


def unseal(
    terms_sha256: str, member: Member, place: int, private: X25519PrivateKey
) -> bytes | None:
    """The seed for the key holder at that place in the terms, if the envelope is sound."""
    context = signed_context(terms_sha256, member.assignment, member.envelope)
    try:
        sealed = bytes.fromhex(member.envelope.seals[place])
        return context and SUITE.decrypt(sealed, private, context)
    except (InvalidTag, IndexError, ValueError):
        return None


def signing_key(secret: bytes) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(hmac.digest(secret, digest_of("key"), "sha256"))


def _context(
    terms_sha256: str, work: str, assignment: str, key: str, sections: Sequence[Section]
) -> bytes:
    """With the device's key, so that no invented device can sign a copy of a seal."""
    listed = [(section.name, section.width, section.count) for section in sections]
    return digest_of("context", terms_sha256, work, assignment, key, listed)


def _statement(context: bytes, seals: Sequence[str]) -> bytes:
    return digest_of("statement", context.hex(), seals)
