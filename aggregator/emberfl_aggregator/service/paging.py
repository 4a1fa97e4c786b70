"""One page of a query."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import Select, func, select
from sqlmodel import Session

from emberfl_shared.views import Page

ItemT = TypeVar("ItemT")
QueryT = TypeVar("QueryT", bound=Select[Any])


@dataclass(frozen=True)
class Window:
    offset: int = 0
    limit: int = 100

    def of(self, query: QueryT) -> QueryT:
        return query.offset(self.offset).limit(self.limit)

    def page(self, items: Sequence[ItemT], total: int) -> Page[ItemT]:
        end = self.offset + len(items)
        return Page(items=list(items), total=total, next=end if items and end < total else None)


def count(session: Session, query: Select[Any]) -> int:
    return session.scalar(select(func.count()).select_from(query.order_by(None).subquery())) or 0
