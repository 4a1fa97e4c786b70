"""The operator's calls about signed task code."""

from fastapi import APIRouter, Depends, Response

from emberfl_aggregator.service.jobs import publications
from emberfl_aggregator.service.views import publication_views
from emberfl_aggregator.web.callers import Operator, Service, reader
from emberfl_shared.views.publications import PublicationView, PublishRequest

router = APIRouter(dependencies=[Depends(reader)], tags=["tasks"])


@router.post("/publications", status_code=201, responses={200: {"model": PublicationView}})
def publish_task(
    aggregator: Service, actor: Operator, request: PublishRequest, response: Response
) -> PublicationView:
    """Answers 200 if it had been published before. Devices that refused it then try again."""
    if not publications.publish(aggregator, actor, request):
        response.status_code = 200
    return publication_views.show(aggregator, request.publication)


@router.get("/publications")
def list_publications(aggregator: Service) -> list[PublicationView]:
    """The latest version of each task, for each key."""
    return publication_views.list_publications(aggregator)
