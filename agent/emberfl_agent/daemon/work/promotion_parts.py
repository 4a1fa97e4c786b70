"""Finds the parts of a promoted model that do not come with it: frozen and local tensors."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.work.bases import holds_or_builds
from emberfl_agent.storage.job_state import JobState
from emberfl_agent.storage.spool import is_intact
from emberfl_shared.client.link import RefusedError
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.splicing import header_of
from emberfl_shared.system.durable import read_chunks
from emberfl_shared.wire.promotion_parts import PromotionParts
from emberfl_shared.wire.protocol import Promotion


class MissingPartError(EmberError):
    def __init__(self, trouble: Literal["untrained", "no_frozen"], detail: str) -> None:
        super().__init__(detail)
        self.trouble = trouble


async def gather(device: DaemonContext, promotion: Promotion) -> tuple[PromotionParts, list[Path]]:
    """The files are verified."""
    link, path = device.link, f"/device/jobs/{promotion.job}/promotion"
    parts = await link.persist(lambda: link.ask("GET", path, None, PromotionParts))
    if parts.promotion != promotion:
        await asyncio.Event().wait()  # The orders that replace it are on their way.
    files = []
    if parts.local_shapes:
        state = JobState(device.job_states.folder_of(promotion.job))
        files.append(await asyncio.to_thread(_local_file, state, parts))
    if parts.frozen:
        files.insert(0, await _frozen_file(device, parts.frozen, f"{path}/frozen"))
    return parts, files


async def _frozen_file(device: DaemonContext, sha256: str, address: str) -> Path:
    path, is_here = device.spool.model_path(sha256), False
    with suppress(RefusedError):  # The job that says how to build them may have been deleted.
        is_here = await holds_or_builds(device, sha256)
    if not is_here:
        try:
            await device.link.persist(lambda: device.transfers.download(address, path))
        except RefusedError as refusal:
            raise MissingPartError("no_frozen", str(refusal)) from refusal
        if not await asyncio.to_thread(is_intact, path):
            path.unlink(missing_ok=True)
            raise BadBlobError("its frozen tensors arrived damaged")
    return path


def _local_file(state: JobState, parts: PromotionParts) -> Path:
    if parts.local_from and (path := state.intact("local", parts.local_from)):
        entries = header_of(partial(read_chunks, path)).entries
        if parts.local_shapes.items() <= {name: e.shape for name, e in entries.items()}.items():
            return path
    raise MissingPartError("untrained", "this device has no trained local tensors for that round")
