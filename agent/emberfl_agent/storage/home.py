"""An agent's home folder. docs/formats.md describes what is in it."""

import os
import secrets
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, TypeVar

import filelock
import tomli_w
from pydantic import Field, ValidationError

from emberfl_agent.owner_demands import Demands
from emberfl_agent.storage.power_settings import Policy, SensorSettings
from emberfl_agent.storage.split_settings import Helped, Helper
from emberfl_agent.storage.spool import Spool
from emberfl_agent.trainer_messages import MIN_SAMPLES, Accelerator
from emberfl_shared.client.joining import Membership
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message, Name
from emberfl_shared.settings_file import Settings, read_settings
from emberfl_shared.system.durable import make_folder, write_durably
from emberfl_shared.wire.masking import PublicKey
from emberfl_shared.wire.publications import MOST_TRUSTED, SshKey
from emberfl_shared.wire.split import MOST_HELPED
from emberfl_shared.wire.trust import new_secret

HOME_FORMAT = 1
CACHE_VARIABLE = "EMBERFL_AGENT_CACHE"
MessageT = TypeVar("MessageT", bound=Message)


class Identity(Message):
    """Made on the device and written once, before the aggregator first hears of it."""

    format: int = HOME_FORMAT
    credential: str = Field(repr=False)
    sealing_secret: str = Field(repr=False)


class TaskSettings(Settings):
    source: str
    data: Path


class AgentSettings(Settings):
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    accelerator: Accelerator = "auto"
    min_samples: Annotated[int, Field(ge=1)] = MIN_SAMPLES
    front_cache_megabytes: Annotated[int, Field(ge=0, le=1 << 20)] = 512
    allow_reproducible: bool | None = None  # None allows it, unless `privacy` demands anything
    admitted: dict[Name, PublicKey] | None = None  # by a key holder's owner; None counts any device
    trusted_keys: Annotated[list[SshKey], Field(max_length=MOST_TRUSTED)] = Field(
        default_factory=list
    )
    helper: Helper | None = None
    helps: Annotated[dict[Name, Helped], Field(max_length=MOST_HELPED)] = Field(
        default_factory=dict
    )
    privacy: Demands = Field(default_factory=Demands)
    policy: Policy = Field(default_factory=Policy)
    sensors: SensorSettings = Field(default_factory=SensorSettings)
    tasks: dict[Name, TaskSettings] = Field(default_factory=dict)


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.settings_path = self.path / "settings.toml"
        self.state = self._movable("state")
        self.spool = Spool(self._movable("spool"))
        self.cache = Path(os.environ.get(CACHE_VARIABLE) or self.spool.path / "cache").absolute()
        self.models = self._movable("models")
        self.job_states = self._movable("job-state")
        self.ledger = self._movable("ledger")
        self.published = self._movable("published")
        self.key_holder = self.path / "key-holder.sqlite"

    def identity(self) -> Identity:
        identity = self._read(Identity, "identity.json")
        if identity.format > HOME_FORMAT:
            raise EmberError(f"{self.path} was written by a newer emberfl; upgrade this one")
        return identity

    def ensure_identity(self) -> Identity:
        if not (self.path / "identity.json").exists():
            identity = Identity(credential=new_secret(), sealing_secret=secrets.token_hex(32))
            self._write("identity.json", identity)
        return self.identity()

    def has_joined(self) -> bool:
        return (self.path / "membership.json").exists()

    def membership(self) -> Membership:
        return self._read(Membership, "membership.json")

    def save_membership(self, membership: Membership) -> None:
        self._write("membership.json", membership)

    def settings(self) -> AgentSettings:
        if not self.settings_path.exists():
            return AgentSettings()
        return read_settings(AgentSettings, self.settings_path)

    def save_settings(self, settings: AgentSettings) -> None:
        if settings != self.settings():  # Rewriting drops the owner's comments.
            table = settings.model_dump(mode="json", exclude_defaults=True)
            write_durably(self.settings_path, tomli_w.dumps(table).encode())

    def editing(self) -> AbstractContextManager[object]:
        """Hold this from reading the home's files to writing them, so that no change is lost."""
        make_folder(self.path)
        return filelock.FileLock(self.path / "editing.lock", mode=0o600)

    def lock(self) -> AbstractContextManager[object]:
        make_folder(self.state)
        try:
            return filelock.FileLock(self.state / "lock", mode=0o600).acquire(blocking=False)
        except filelock.Timeout:
            raise EmberError(f"another agent is running from {self.path}") from None

    def _movable(self, name: str) -> Path:
        """All that a running agent writes can be moved out of a read-only home."""
        variable = f"EMBERFL_AGENT_{name.upper().replace('-', '_')}"
        return Path(os.environ.get(variable) or self.path / name).absolute()

    def _read(self, kind: type[MessageT], name: str) -> MessageT:
        try:
            return kind.model_validate_json((self.path / name).read_bytes())
        except FileNotFoundError:
            raise EmberError(
                f"no device has joined from {self.path}; run `emberfl-agent join`, or pass --home"
            ) from None
        except ValidationError:
            raise EmberError(f"{self.path / name} is damaged; join from a new home") from None

    def _write(self, name: str, message: Message) -> None:
        write_durably(self.path / name, message.model_dump_json(indent=2).encode())
