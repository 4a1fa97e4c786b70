"""The OpenAPI description: what FastAPI derives, with the refusals that it cannot see."""

from typing import Any

from fastapi import FastAPI
from fastapi.dependencies.models import Dependant
from fastapi.openapi.utils import get_openapi
from fastapi.routing import RouteContext, iter_route_contexts

from emberfl_aggregator.web.callers import operator
from emberfl_aggregator.web.parameters import acting
from emberfl_shared.wire.protocol import PROBLEM_CONTENT_TYPE, TUS_CONTENT_TYPE, Problem

Schema = dict[str, Any]

MEANINGS = {
    400: "The body cannot be read, or was cut short",
    401: "No token, or not a valid one for this route",
    403: "The token may only read",
    404: "There is no such thing",
    408: "The request stalled",
    409: "That cannot be done in the present state",
    410: "The assignment is over",
    412: "What `If-Match` names has changed, or an upload lacks `Tus-Resumable: 1.0.0`",
    413: "Past a size limit",
    415: f"The body is not `{TUS_CONTENT_TYPE}`",
    416: "The range begins past the end",
    422: "A value is refused",
    423: "A device is still uploading the frozen tensors; ask again",
    429: "Too many requests; see `Retry-After`",
    503: "Overloaded, or the database or blob store is failing; see `Retry-After`",
    507: "The aggregator's disk is full",
}
# By route, beyond those that follow from its parameters, its body and its caller.
_PARTICULAR = {
    401: "enrol",
    403: "swap_news get_peer_part put_peer_part",
    404: "certificate_authority submit_job",
    409: "enrol check_in put_checkpoint put_result create_upload append_to_upload create_token "
    "download_checkpoint revoke_token submit_job update_job roll_back_job steer_job close_round "
    "extend_round steer_device promote_model steer_model put_answer put_answer_part "
    "put_handover download_parcel hand_in_base delete_job publish_task report_site get_briefing",
    410: "put_checkpoint put_progress put_result create_upload upload_offset append_to_upload "
    "download_model download_checkpoint hand_in_base get_briefing put_handover download_parcel",
    412: "create_upload upload_offset append_to_upload",
    413: "create_upload",
    415: "append_to_upload",
    416: "download_model download_checkpoint download_promotion download_promotion_frozen "
    "download_task download_parcel",
    423: "export_model",
}
_RAW_BODIES = {
    "upload_weights": "application/octet-stream",
    "put_peer_part": "application/octet-stream",
    "put_answer_part": "application/octet-stream",
    "append_to_upload": TUS_CONTENT_TYPE,
}
_BYTES = {"schema": {"type": "string", "format": "binary"}}
# Pydantic leaves its own names on the bounds that follow a validator.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}


def describe(app: FastAPI) -> Schema:
    document = get_openapi(
        title=app.title,
        version=app.version,
        description="Every error is an RFC 9457 problem. docs/api.md is the guide.",
        routes=app.routes,
    )
    for route in iter_route_contexts(app.routes):
        for method, operation in document["paths"].get(route.path_format, {}).items():
            if method.upper() in (route.methods or ()):
                _complete(operation, route, method)
    schemas = document["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    schemas["Problem"] = Problem.model_json_schema()
    problem = {PROBLEM_CONTENT_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    document["components"]["responses"] = {
        str(status): {"description": meaning, "content": problem}
        for status, meaning in MEANINGS.items()
    }
    _rename_bounds(schemas)
    return document


def _complete(operation: Schema, route: RouteContext, method: str) -> None:
    name, responses = str(route.name), operation["responses"]
    operation["operationId"] = name
    if name in _RAW_BODIES:
        operation["requestBody"] = {"required": True, "content": {_RAW_BODIES[name]: _BYTES}}
    if name.startswith("download_"):
        content = {"application/octet-stream": _BYTES}
        responses["200"]["content"] = content
        responses["206"] = {"description": "From the offset in `Range`", "content": content}
    elif name == "get_peer_part":
        responses["200"]["content"] = {"application/octet-stream": _BYTES}
    elif name in ("create_upload", "upload_offset"):
        del responses["201" if method == "post" else "200"]["content"]
    has_body = "requestBody" in operation
    applies = {
        400: has_body,
        401: "security" in operation,
        403: _needs(operator, route.dependant),
        404: "{" in str(route.path_format),
        408: has_body,
        412: _needs(acting, route.dependant),
        413: has_body,
        429: True,
        422: has_body or "parameters" in operation,
        503: name != "health",
        507: method not in ("get", "head", "options"),
    }
    for status, meaning in MEANINGS.items():
        if applies.get(status) or name in _PARTICULAR.get(status, "").split():
            shared = {"$ref": f"#/components/responses/{status}"}
            responses[str(status)] = {"description": meaning} if method == "head" else shared
    operation["responses"] = dict(sorted(responses.items()))


def _needs(call: object, dependant: Dependant) -> bool:
    return dependant.call is call or any(_needs(call, each) for each in dependant.dependencies)


def _rename_bounds(node: object) -> None:
    if isinstance(node, dict):
        node.update({_BOUNDS[key]: node.pop(key) for key in _BOUNDS if key in node})
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _rename_bounds(child)
