"""What the operator's API takes and gives about signed task code."""

from datetime import datetime

from pydantic import Base64Bytes

from emberfl_shared.fields import Label, Message
from emberfl_shared.wire.publications import Publication


class PublishRequest(Message):
    publication: Publication
    archive: Base64Bytes  # a zip file
    digest: Label | None = None  # of its source, as a device would report it


class PublicationView(Message):
    """The latest version of a task that one key has signed."""

    task: str
    version: str
    entry: str
    sha256: str
    key: str  # its fingerprint
    published_at: datetime
    published_by: str
    # Counts of the devices that offer the task.
    held: int
    awaited: int
    refused: int
    untrusting: int
    lacking: dict[str, str]  # by device, for the first hundred: why it does not run this version
    jobs: dict[str, str]  # for each that has not ended: whether it runs this version, or why not
