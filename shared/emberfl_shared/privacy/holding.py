"""A key holder's checks of a frozen set, and its sum of the masks. The ledger is the caller's."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from emberfl_shared.privacy import envelopes
from emberfl_shared.privacy.sections import KeyStream, add_masks, block_sizes, summed_sections
from emberfl_shared.wire.masking import FrozenSet, RefusedSetError, Section


@dataclass(frozen=True)
class OpenedSet:
    digest: bytes  # Sets that agree in this have the same answer.
    spends: list[bytes]  # for each member; it may be in no other set
    seeds: list[bytes]
    sections: dict[Section, list[tuple[int, int]]]

    def chunks(self) -> Iterator[bytes]:
        """A block at a time, so that memory grows with neither the model nor much the cohort."""
        for section, places in self.sections.items():
            streams = [KeyStream(self.seeds[member], place) for member, place in places]
            for size in block_sizes(section):
                block = np.zeros(size, np.uint8)
                add_masks(section, block, streams)
                yield block.tobytes()


def open_set(
    frozen: FrozenSet, private: X25519PrivateKey, admitted: Collection[str] | None = None
) -> OpenedSet:
    """Raises RefusedSetError. With `admitted`, only those keys count towards the least count."""
    terms, members = frozen.terms, frozen.members
    keys, own = [holder.key for holder in terms.holders], envelopes.holder_key(private)
    if own not in keys:
        raise RefusedSetError("other_key")
    _check_members(frozen)
    sections = summed_sections(frozen)
    if admitted is not None:
        strangers = {n for n, member in enumerate(members) if member.envelope.key not in admitted}
        groups = [range(len(members)), *([n for n, _ in places] for places in sections.values())]
        if any(len(set(group) - strangers) < terms.least for group in groups):
            raise RefusedSetError("not_admitted", (members[n] for n in strangers))
    terms_sha256 = envelopes.terms_digest(terms)
    seeds = [envelopes.unseal(terms_sha256, member, keys.index(own), private) for member in members]
    if not all(seeds):
        unsound = (member for member, seed in zip(members, seeds, strict=True) if not seed)
        raise RefusedSetError("bad_seal", unsound)
    # Not by the seal, since one seed can be sealed again.
    spends = [
        envelopes.digest_of("spend", m.envelope.key, m.assignment, m.envelope.work) for m in members
    ]
    opened = list(filter(None, seeds))
    digest = envelopes.digest_of("set", sorted(seed.hex() for seed in opened))
    return OpenedSet(digest, spends, opened, sections)


def _check_members(frozen: FrozenSet) -> None:
    members = frozen.members
    keys = Counter(member.envelope.key for member in members)
    if len(keys) < len(members):
        raise RefusedSetError("repeated_device", (m for m in members if keys[m.envelope.key] > 1))
    if len(members) < frozen.terms.least:
        raise RefusedSetError("too_few")
    if len(members) > frozen.terms.most:
        raise RefusedSetError("too_many")
    ((usual, _), *others) = Counter(member.envelope.work for member in members).most_common()
    if others:
        raise RefusedSetError("mixed_work", (m for m in members if m.envelope.work != usual))
