"""What a device has spent of its samples' privacy. It never moves back."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import filelock
from pydantic import Field, ValidationError

from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message, Name, Sha256
from emberfl_shared.privacy_budget import Account, Budget, PlannedCharge, added
from emberfl_shared.system.durable import UNFINISHED_PREFIX, make_folder, write_durably


class LedgerError(EmberError):
    pass


class Draw(Message):
    """The batches and noise of one piece of work. They may hide one result, and no other."""

    work: Sha256
    serial: int  # It goes into their key, and is never given out twice.
    samples: int
    charge: PlannedCharge
    released: Sha256 | None = None  # of the result that has been charged for


class Entries(Message):
    format: Literal[1] = 1
    jobs: dict[Name, Account] = Field(default_factory=dict)
    draws: list[Draw] = Field(default_factory=list)  # the latest, oldest first
    next_serial: int = 0
    life_order: tuple[Budget, float] | None = (
        None  # at which that budget of the owner's is enforced
    )

    def account(self, job: str) -> Account:
        return self.jobs.get(job) or Account()

    def life(self) -> list[float]:
        """The divergences of all jobs together."""
        return added(account.in_all_runs() for account in self.jobs.values())


class PrivacyLedger:
    def __init__(self, folder: Path) -> None:
        self._folder, self.path = folder, folder / "ledger.json"

    def read(self) -> Entries:
        try:
            return Entries.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return Entries()
        except OSError as error:
            raise LedgerError(f"cannot read {self.path}: {error.strerror}") from error
        except ValidationError:  # Beginning a new one would refund all that was spent.
            raise LedgerError(f"{self.path} is damaged, or is of a newer emberfl") from None

    @contextmanager
    def editing(self) -> Iterator[Entries]:
        """Hold this from reading to `save`, so that no charge is lost."""
        try:
            make_folder(self._folder)
            with filelock.FileLock(self._folder / "lock", mode=0o600):
                for path in self._folder.glob(f"{UNFINISHED_PREFIX}*"):
                    path.unlink()
                yield self.read()
        except OSError as error:
            raise LedgerError(f"cannot write {self.path}: {error.strerror}") from error

    def save(self, entries: Entries) -> None:
        write_durably(self.path, entries.model_dump_json().encode())
