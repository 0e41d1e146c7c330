"""What the OpenAPI document says of the bodies, which the routes read and write themselves."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from einquery_server.api.encodings import ARROW, CSV
from einquery_server.api.http.files import FORMATS
from einquery_server.requests import AttachRequest, EinsumRequest, QueryRequest

_BINARY = {"schema": {"type": "string", "format": "binary"}}


class Problem(BaseModel):
    code: str
    message: str


class Failure(BaseModel):
    error: Problem


class Column(BaseModel):
    name: str
    type: str


class Statistics(BaseModel):
    elapsed_ms: float
    steps: list[dict[str, Any]]
    declined: list[str]


class Rows(BaseModel):
    columns: list[Column]
    rows: list[list[Any]]
    stats: Statistics


FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Failure, "description": "The request is at fault, or past a limit"},
    "503": {"model": Failure, "description": "The server cannot take the request now"},
}
RESULT: dict[int | str, dict[str, Any]] = {200: {"model": Rows, "content": {ARROW: _BINARY, CSV: _BINARY}}}
FILE_BODY = {"requestBody": {"required": True, "content": dict.fromkeys(FORMATS, _BINARY)}}
CSV_FLAG = {
    "parameters": [
        {
            "name": "spreadsheet_safe",
            "in": "query",
            "description": "In CSV, keep a spreadsheet from running text as a formula",
            "schema": {"type": "boolean", "default": False},
        }
    ]
}

_EXAMPLES = {
    AttachRequest: {"name": "era", "location": "/data/era5.zarr"},
    QueryRequest: {"sql": "SELECT ? + 1 AS answer", "params": [41]},
    EinsumRequest: {"equation": "ik,k->i", "operands": [{"array": [[1, 2], [3, 4]]}, {"array": [1, 1]}]},
}


def json_body(*models: type[BaseModel]) -> dict[str, Any]:
    choices = [{"$ref": f"#/components/schemas/{model.__name__}"} for model in models]
    schema = choices[0] if len(choices) == 1 else {"anyOf": choices}
    content = {"application/json": {"schema": schema, "example": _EXAMPLES[models[0]]}}
    return {"requestBody": {"required": True, "content": content}}


def describe(app: FastAPI, needs_token: bool) -> None:
    """Add the requests' schemas to the document, when it is first asked for."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        models: Any = [(model, "validation") for model in _EXAMPLES]
        _, schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")
        document["components"]["schemas"].update(schemas["$defs"])
        if needs_token:
            document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"token": []}]
        return document

    app.openapi = openapi  # type: ignore[method-assign]
