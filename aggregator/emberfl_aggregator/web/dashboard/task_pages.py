"""The task code that is published, and how far it has come."""

from fastapi import APIRouter, Depends, Request, Response

from emberfl_aggregator.service.views import publication_views
from emberfl_aggregator.web.callers import Service
from emberfl_aggregator.web.dashboard.access import viewer
from emberfl_aggregator.web.dashboard.rendering import render

router = APIRouter(dependencies=[Depends(viewer)])


@router.get("/tasks")
def tasks_page(request: Request, aggregator: Service) -> Response:
    return render(request, "tasks.html", published=publication_views.list_publications(aggregator))
