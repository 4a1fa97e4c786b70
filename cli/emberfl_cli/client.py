"""A typed client for the operator's REST API.

>>> with Client.from_profile() as client:
...     print(client.job("digits").state)
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from emberfl_shared.durable import read_chunks, sha256_of, write_durably
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobChange, JobSpec
from emberfl_shared.protocol import Problem
from emberfl_shared.trust import PROFILE_FILE, Profile, default_state_folder
from emberfl_shared.views import (
    ENDED,
    MAX_PAGE,
    DeviceView,
    JobSummary,
    JobView,
    Page,
    PromotionView,
    RoundView,
    TokenRequest,
    TokenView,
)

T = TypeVar("T")
POLL_SECONDS = 0.25


class UnreachableError(EmberError):
    """The aggregator did not answer."""


class Client:
    def __init__(self, profile: Profile, *, use_proxies: bool = True) -> None:
        self.profile = profile
        self._http = httpx.Client(
            base_url=f"{profile.url}/v1",
            verify=profile.ssl_context(),
            headers={"authorization": f"Bearer {profile.token}"},
            timeout=httpx.Timeout(300, connect=10),
            trust_env=use_proxies,
        )

    @classmethod
    def from_profile(cls, path: Path | None = None, *, use_proxies: bool = True) -> "Client":
        """By default $EMBERFL_PROFILE, or else the aggregator on this machine."""
        path = Path(path or os.environ.get("EMBERFL_PROFILE") or default_state_folder())
        path = path / PROFILE_FILE if path.is_dir() or path == default_state_folder() else path
        try:
            return cls(Profile.model_validate_json(path.read_bytes()), use_proxies=use_proxies)
        except FileNotFoundError:
            raise EmberError(
                f"there is no profile at {path}; start `emberfl serve`, or point "
                f"EMBERFL_PROFILE at the {PROFILE_FILE} in its state folder"
            ) from None
        except ValidationError:
            raise EmberError(f"{path} is not an aggregator's {PROFILE_FILE}") from None

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def create_token(self, request: TokenRequest) -> TokenView:
        return self._call(TokenView, "POST", "/tokens", request)

    def devices(self) -> list[DeviceView]:
        return self._all(Page[DeviceView], "/devices")

    def steer_device(self, name: str, action: Literal["revoke", "quarantine", "release"]) -> None:
        with self._request("POST", f"/devices/{_segment(name)}/{action}"):
            pass

    def submit(self, spec: JobSpec, folder: Path = Path()) -> JobView:
        """A file named by `initial_weights` is looked for in `folder`, and sent first."""
        weights = spec.initial_weights
        if weights and not weights.startswith(("job:", "sha256:")):
            reference = self._upload_weights(folder / Path(weights).expanduser())
            spec = spec.model_copy(update={"initial_weights": reference})
        return self._call(JobView, "POST", "/jobs", spec)

    def jobs(self) -> list[JobSummary]:
        return self._all(Page[JobSummary], "/jobs")

    def job(self, name: str, after: int = 0) -> JobView:
        """With every closed round that is numbered above `after`."""
        rounds: list[RoundView] = []
        while True:
            view = self._call(JobView, "GET", f"/jobs/{_segment(name)}?after={after}")
            rounds += view.rounds
            if not view.rounds or (after := rounds[-1].number) >= view.rounds_done:
                return view.model_copy(update={"rounds": rounds})

    def steer_job(self, name: str, action: Literal["pause", "resume", "cancel"]) -> JobView:
        return self._call(JobView, "POST", f"/jobs/{_segment(name)}/{action}")

    def update_job(self, name: str, change: JobChange) -> JobView:
        return self._call(JobView, "PATCH", f"/jobs/{_segment(name)}", change)

    def follow(self, name: str) -> Iterator[JobView | UnreachableError]:
        """Views until the job ends, each with the rounds closed since the last.

        An aggregator that is away is reported and waited for, since the job survives that.
        """
        seen = 0
        while True:
            try:
                view = self.job(name, after=seen)
            except UnreachableError as error:
                yield error
            else:
                seen = view.rounds_done
                yield view
                if view.state in ENDED:
                    return
            time.sleep(POLL_SECONDS)

    def export(self, name: str, target: Path, round_number: int | None = None) -> None:
        if not target.parent.is_dir():
            raise EmberError(f"the folder {target.parent} does not exist")
        with self._request("GET", f"/jobs/{_segment(name)}/model{_round(round_number)}") as reply:
            write_durably(target, reply.iter_bytes())

    def promote(self, name: str, round_number: int | None = None) -> PromotionView:
        path = f"/jobs/{_segment(name)}/promote{_round(round_number)}"
        return self._call(PromotionView, "POST", path)

    def _upload_weights(self, path: Path) -> str:
        if not path.is_file():
            raise EmberError(f"initial_weights: there is no file {path}")
        sha256 = sha256_of(read_chunks(path))
        with self._request("PUT", f"/weights/{sha256}", content=read_chunks(path)):
            return f"sha256:{sha256}"

    def _all(self, kind: type[Page[T]], path: str) -> list[T]:
        items: list[T] = []
        offset: int | None = 0
        while offset is not None:
            page = self._call(kind, "GET", f"{path}?offset={offset}&limit={MAX_PAGE}")
            items, offset = items + page.items, page.next
        return items

    def _call(self, answer: type[T], method: str, path: str, body: BaseModel | None = None) -> T:
        with self._request(method, path, json=body and body.model_dump(mode="json")) as reply:
            try:
                return TypeAdapter(answer).validate_json(reply.read())
            except ValidationError:
                raise self._unreachable("the answer is not an aggregator's") from None

    @contextmanager
    def _request(self, method: str, path: str, **body: Any) -> Iterator[httpx.Response]:
        extensions = self.profile.request_extensions()
        try:
            with self._http.stream(method, path, extensions=extensions, **body) as reply:
                if not reply.is_success:
                    raise self._refusal(reply)
                yield reply
        except httpx.HTTPError as error:
            raise self._unreachable(str(error) or type(error).__name__) from None

    def _refusal(self, reply: httpx.Response) -> EmberError:
        try:
            detail = Problem.model_validate_json(reply.read()).detail
        except ValidationError:
            return self._unreachable(f"HTTP {reply.status_code} {reply.reason_phrase}")
        return self._unreachable(detail) if reply.is_server_error else EmberError(detail)

    def _unreachable(self, cause: str) -> UnreachableError:
        return UnreachableError(f"cannot use the aggregator at {self.profile.url}: {cause}")


def _round(number: int | None) -> str:
    return "" if number is None else f"?round={number}"


def _segment(name: str) -> str:
    """A name as one segment of a path, whatever it holds."""
    return quote(name, safe="").replace(".", "%2E")
