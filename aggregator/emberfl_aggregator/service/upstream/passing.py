"""What passes through a site beside its rounds: promoted models, signed code, frozen tensors."""

import asyncio
import logging
from contextlib import suppress
from typing import BinaryIO

from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.models import promoting
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.service.upstream import arrivals
from emberfl_aggregator.service.upstream.context import Site
from emberfl_aggregator.service.upstream.following import ACTOR
from emberfl_aggregator.store.models import base_key, promoted_key
from emberfl_shared.client.transfers import Transfers
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.protocol import BaseRequest, CodeOffer, TrialVerdict
from emberfl_shared.wire.sites import PromotedModel

log = logging.getLogger(__name__)

BASE_SECONDS = 2.0  # between looks at whether a device lacks frozen tensors
STORING_SECONDS = 600.0  # for the upstream to check and copy gigabytes


def withdraw(aggregator: Aggregator, name: str) -> None:
    with suppress(ConflictError):
        promoting.steer(aggregator, ACTOR, name, "withdraw")


async def take_promoted(site: Site, model: PromotedModel) -> None:
    sha256 = model.promotion.sha256
    if await site.call(_holds, promoted_key(sha256)):
        await site.call(arrivals.keep_promoted, model, None)
    else:
        async with site.download("promoted", f"/device/promotions/{sha256}", sha256) as file:
            await site.call(arrivals.keep_promoted, model, file)


async def try_code(site: Site, offer: CodeOffer) -> None:
    signed, link, verdict = offer.publication, site.link, None
    if await site.call(arrivals.lacks_code, signed):
        path = f"/device/publications/{signed.sha256}"
        try:
            async with site.download("code", path, signed.sha256) as file:
                await site.call(arrivals.keep_code, signed, file)
        except EmberError as error:
            log.error("version %s of %s is refused: %s", signed.version, signed.task, error)
            kind = "old_version" if isinstance(error, ConflictError) else "bad_signature"
            about = signed.model_dump(include={"task", "version"})
            verdict = TrialVerdict(**about, trial=offer.trial, error=kind)
    while not (verdict := verdict or await site.call(arrivals.verdict_on, offer)):
        await site.next_tick()
    told = verdict
    await link.persist(lambda: link.tell("PUT", "/device/trial", told))


async def fetch_bases(site: Site) -> None:
    """Until it is cancelled."""
    while True:
        await asyncio.sleep(BASE_SECONDS)
        if not (wanted := await site.call(arrivals.wanted_base)):
            continue
        if await site.call(_holds, base_key(wanted.sha256)):
            await site.call(arrivals.keep_base, wanted, None)
            continue
        name = wanted.sha256 + ".packed" * wanted.is_packed
        async with site.download("base", wanted.path, name) as file:
            await site.call(arrivals.keep_base, wanted, file)


async def send_base(site: Site, request: BaseRequest) -> None:
    """As soon as one of the site's own devices has uploaded it."""
    link, key = site.link, base_key(request.sha256)
    while not await site.call(_holds, key) and await site.call(
        arrivals.may_get_base, request.sha256
    ):
        await site.next_tick()
    if is_here := await site.call(_holds, key):
        with site.scratch() as file:
            await asyncio.to_thread(_copy, site.aggregator, key, file)
            transfers = Transfers(link)  # Its parts must not pace those of an update.
            await link.persist(lambda: transfers.upload(request.assignment, request.sha256, file))

    async def say() -> None:
        method, path = (
            "PUT" if is_here else "DELETE",
            f"/device/assignments/{request.assignment}/base",
        )
        async with link.request(method, path, expect=(204,), patience=STORING_SECONDS) as reply:
            await reply.aread()

    await link.persist(say)


def _holds(aggregator: Aggregator, key: str) -> bool:
    return aggregator.blobs.size(key) is not None


def _copy(aggregator: Aggregator, key: str, file: BinaryIO) -> None:
    file.writelines(aggregator.blobs.stream(key))
    file.flush()
