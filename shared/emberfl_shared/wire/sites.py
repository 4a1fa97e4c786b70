"""What a site and its upstream tell each other, beyond what any device does."""

from typing import Annotated, Any, Literal

from pydantic import Field

from emberfl_shared.fields import Count, Message, Name, Open, Sha256
from emberfl_shared.wire.job_updates import AcceptedUpdate, JobUpdates
from emberfl_shared.wire.layout import TensorSpec
from emberfl_shared.wire.protocol import Promotion

MOST_TROUBLES, MOST_FOLLOWED, LONGEST_TROUBLE = 20, 1000, 300

JobStanding = Literal["running", "resting", "paused", "finished", "cancelled", "failed"]
Trouble = Annotated[str, Field(max_length=LONGEST_TROUBLE, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


class Members(Message):
    """A site's devices. Those of the sites below it count one by one."""

    devices: Count = 0
    online: Count = 0
    troubles: Annotated[dict[Name, Trouble], Field(max_length=MOST_TROUBLES)] = Field(
        default_factory=dict
    )


class SiteReport(Message):
    members: Members
    jobs: Annotated[list[Name], Field(max_length=MOST_FOLLOWED)] = Field(default_factory=list)
    promoted: Annotated[list[Promotion], Field(max_length=MOST_FOLLOWED)] = Field(
        default_factory=list
    )


class JobNews(Message):
    submitted_at: float  # It only tells apart the jobs that have had one name.
    state: Open[JobStanding]


class PromotedModel(Message):
    """All that a site needs to offer a promoted model to its own devices."""

    promotion: Promotion
    job: Name  # that made it
    task: Name
    frozen: Sha256 | None = None
    making: dict[str, Any] | None = None
    local_from: AcceptedUpdate | None = None  # the site's update that its local tensors go with


class SiteNews(Message):
    """The reply to a report."""

    chain: list[Name]  # the ids of this aggregator and of those above it
    jobs: dict[Name, JobNews]  # Of those in the report, the deleted ones are absent.
    withdrawn: list[Name]  # promoted models to remove
    lacked: list[PromotedModel]  # of the models that are due to the site


class Briefing(Message):
    """What a site needs beside an assignment, to run it among its devices."""

    spec: dict[str, Any]
    submitted_at: float
    task_needs: list[Name]
    layout: dict[str, TensorSpec] | None  # only if asked for
    updates: JobUpdates  # with the start that goes with the assignment's model
    round: int  # by the upstream's own count; if that is a site, its assignments give another
    undone_before: int  # Work for an earlier round does not lead to that model.
    share: Annotated[float, Field(ge=0, le=1)] = 1  # of its latest update, if it has missed rounds
    most_are_online: bool  # of the job's devices, here and at all sites
    rival_name: Name | None  # of the promoted model that is to be scored too
