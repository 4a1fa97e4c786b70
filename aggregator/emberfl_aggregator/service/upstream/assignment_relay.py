"""One assignment from above: fetch, run the local rounds, deliver. It may begin from any cut."""

import logging
from contextlib import AsyncExitStack
from http import HTTPStatus

from emberfl_aggregator.decisions.sites.mirror import Mirror
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.refusals import ConflictError
from emberfl_aggregator.service.upstream import arrivals, course, following, outcomes, series
from emberfl_aggregator.service.upstream.context import Site
from emberfl_aggregator.store.models import model_key
from emberfl_aggregator.store.tables import JobRow
from emberfl_shared.client.link import RefusedError
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import validate
from emberfl_shared.system.logs import event
from emberfl_shared.wire.protocol import Assignment, Failure, Progress, Result
from emberfl_shared.wire.sites import Briefing

log = logging.getLogger(__name__)

_OVER = (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND, HTTPStatus.GONE)


class AssignmentRelay:
    def __init__(self, site: Site, work: Assignment) -> None:
        self.work, self._site = work, site
        self.progress = Progress(assignment=work.id)
        self._path = f"/device/assignments/{work.id}"

    async def run(self) -> None:
        try:
            failure = await self._begin() or await self._await_rounds() or await self._deliver()
        except BadBlobError as error:
            log.error("%s: %s", self.work.job, error)
            failure = Failure(error="damaged_spool")
        except ConflictError as error:
            log.error("%s: %s", self.work.job, error)
            failure = Failure(error="site_refuses")
        except RefusedError as refusal:
            log.warning("%s, round %d: %s", self.work.job, self.work.round, refusal)
            failure = None if refusal.status in _OVER else Failure(error="transfer_refused")
        finally:
            self.progress = self.progress.model_copy(update={"on_course": False})
        if failure:
            await self._put("failure", failure)

    async def _begin(self) -> Failure | None:
        site, work = self._site, self.work
        job = await site.call(_job_named, work.job)
        mirror = series.mirror_of(job) if job and job.upstream and not job.deleted else None
        if mirror and mirror.work.id == work.id:
            return None
        if work.recipe.privacy.secure_aggregation or work.terms:
            return Failure(error="site_unable")  # The upstream knows better, once it has asked.
        if job and not (job.upstream or job.deleted):
            return Failure(error="site_refuses")
        is_known = job and job.layout_sha256 == work.layout_sha256
        briefing = await self._briefing(layout=not is_known)
        if job and not (mirror and mirror.submitted_at == briefing.submitted_at):
            await self._replace(job)
            return await self._begin()
        return await site.call(course.obstacle, work.job) or await self._open(briefing, mirror)

    async def _open(self, briefing: Briefing, mirror: Mirror | None) -> Failure | None:
        site, work = self._site, self.work
        try:
            above = validate(JobSpec, briefing.spec)
        except EmberError as error:
            log.error("%s needs a newer emberfl at this site: %s", work.job, error)
            return Failure(error="needs_upgrade")
        # The files stay until all are in use, as one may be collected while the next downloads.
        async with AsyncExitStack() as files:
            while True:
                for place, sha256 in enumerate(series.models_of(work)):
                    base = mirror.work.model if mirror and sha256 == work.model else None
                    await self._fetch(files, f"model-{place}", sha256, base)
                if await site.call(series.begin, work, briefing, above):
                    return None
                if failure := await site.call(course.obstacle, work.job):
                    return failure
                await site.next_tick()

    async def _replace(self, namesake: JobRow) -> None:
        """The upstream has deleted that job, and given another its name."""
        if not namesake.deleted:
            await self._site.call(following.delete, namesake.name)
        await self._site.next_tick()

    async def _briefing(self, *, layout: bool) -> Briefing:
        link, path = self._site.link, f"{self._path}/briefing?layout={layout:d}"
        return await link.persist(lambda: link.ask("GET", path, None, Briefing))

    async def _fetch(self, files: AsyncExitStack, slot: str, sha256: str, base: str | None) -> None:
        site, job = self._site, self.work.job
        if await site.call(lambda aggregator: aggregator.blobs.size(model_key(job, sha256))):
            return
        path = f"{self._path}/models/{sha256}" + f"?base={base}" * bool(base)
        try:
            download = site.download(slot, path, f"{sha256}.from-{base}")
            file = await files.enter_async_context(download)
            await site.call(arrivals.keep_model, job, sha256, base, file)
        except (RefusedError, BadBlobError, FileNotFoundError):
            if base is None:
                raise
            await self._fetch(files, slot, sha256, None)

    async def _await_rounds(self) -> Failure | None:
        while True:
            now = await self._site.call(course.look, self.work.job)
            self.progress = now.progress
            if now.is_done or now.failure:
                return now.failure
            await self._site.next_tick()

    async def _deliver(self) -> Failure | None:
        site, work = self._site, self.work
        with site.scratch() as file:
            result = await site.call(outcomes.hand_in, work.job, file)
            if isinstance(result, Failure):
                return result
            if sha256 := result.sha256:
                await site.link.persist(lambda: site.transfers.upload(work.id, sha256, file))
        try:
            await self._put("result", result)
        except RefusedError as refusal:
            if refusal.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
            log.error("%s, round %d: %s", work.job, work.round, refusal)
            await site.call(outcomes.settle, work.job, work.id, refused=True)
            return Failure(error="task_error")
        await site.call(outcomes.settle, work.job, work.id, acknowledged=True)
        extra = event("sent_up", job=work.job, round=work.round)
        log.info("%s, round %d: delivered to the upstream", work.job, work.round, extra=extra)
        return None

    async def _put(self, what: str, message: Result | Failure) -> None:
        link = self._site.link
        await link.persist(lambda: link.tell("PUT", f"{self._path}/{what}", message))
        link.mark_restored()  # The check-ins may be sitting out a long back-off.


def _job_named(aggregator: Aggregator, name: str) -> JobRow | None:
    with aggregator.database.read() as session:
        return session.get(JobRow, name)
