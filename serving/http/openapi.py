"""Describes the routes in /openapi.json, and shows that at /docs.

FastAPI would read and parse a body that a route declares before it checks the API key, without a limit, and on the
event loop. So the routes read their bodies themselves, and their schemas are added to the document here.
"""

import functools
from typing import Any

import pydantic
from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse
from pydantic.json_schema import models_json_schema

from .schemas import ErrorResponse

_REFERENCE = "#/components/schemas/{model}"
# Swagger UI's script and style come from a CDN. The page, in which a user may type the key, can call only this server.
_DOCS_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' https://cdn.jsdelivr.net;"
    " style-src 'unsafe-inline' https://cdn.jsdelivr.net; img-src data:; connect-src 'self'"
)
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "The request is at fault, or the queue is full (429)."},
    "5XX": {"model": ErrorResponse, "description": "The server or its back end has failed."},
}


class ApiDescription:
    """Collects the models that FastAPI does not see: request bodies, and the chunks of streams."""

    def __init__(self) -> None:
        self._models: list[type[pydantic.BaseModel]] = []

    def request_body(self, *models: type[pydantic.BaseModel]) -> dict[str, Any]:
        """Returns the `openapi_extra` of a route whose body is one of these models."""
        references = [self._reference(model) for model in models]
        schema = references[0] if len(models) == 1 else {"anyOf": references}
        return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}

    def event_stream(self, chunk: type[pydantic.BaseModel]) -> dict[int | str, dict[str, Any]]:
        """Returns the `responses` of a route that can also answer with a stream of these chunks."""
        content = {"text/event-stream": {"schema": self._reference(chunk)}}
        return {200: {"description": "The whole response, or with `stream` a chunk in each event.", "content": content}}

    def add_to(self, app: FastAPI) -> None:
        """Completes the app's document with the collected models, and serves Swagger UI at /docs."""
        document_of_routes = app.openapi

        @functools.cache  # made at the first request, so that the server starts no later for it
        def document() -> dict[str, Any]:
            _, schema = models_json_schema([(model, "validation") for model in self._models], ref_template=_REFERENCE)
            whole = document_of_routes()
            whole["components"]["schemas"] = schema["$defs"] | whole["components"]["schemas"]
            return whole

        async def docs() -> HTMLResponse:
            page = get_swagger_ui_html(openapi_url="openapi.json", title=app.title, swagger_favicon_url="data:,")
            page.headers["content-security-policy"] = _DOCS_POLICY
            return page

        app.openapi = document  # type: ignore[method-assign]
        app.get("/docs", include_in_schema=False)(docs)

    def _reference(self, model: type[pydantic.BaseModel]) -> dict[str, str]:
        self._models.append(model)
        return {"$ref": _REFERENCE.format(model=model.__name__)}
