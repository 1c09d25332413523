"""The HTTP API, and the check of its replies against the OpenAPI file."""

import http.client
import json
import re
import socket

import jsonschema

from .paths import REPO

DOCUMENT = json.loads((REPO / "docs/openapi.json").read_text())


def closed(schema):
    """The same schema, but a field that it does not describe is a fault."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "allOf" in schema:
        return schema
    shut = {"additionalProperties": False} if schema.get("type") == "object" else {}
    return (shut if "properties" in schema else {}) | {k: closed(v) for k, v in schema.items()}


COMPONENTS = {"components": closed(DOCUMENT["components"])}
checked = set()


def route_of(method, path):
    """Its path as the file has it, or None."""
    templates = sorted(DOCUMENT["paths"], key=lambda template: "{" in template)
    fits = (t for t in templates if re.fullmatch(re.sub("{.*?}", "[^/]+", t), path.split("?")[0]))
    route = next(fits, None)
    return route if method.lower() in DOCUMENT["paths"].get(route, ()) else None


def check(method, path, status, type, body):
    route, media = route_of(method, path), type.split(";")[0]
    assert route or status in (404, 405), f"{method} {path} is not described"
    responses = DOCUMENT["paths"][route][method.lower()]["responses"] if route else {}
    problem = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
    reply = responses.get("200" if status == 200 else "default", {"content": problem})
    assert status == 200 or status >= 400
    assert media in reply["content"], f"{method} {path} answered {status} as {type}"
    if media != "application/json":
        return
    schema, value = reply["content"][media]["schema"], json.loads(body)
    # Polling gives thousands of items that differ only in their digits.
    for part in [[item] for item in value] if isinstance(value, list) else [value]:
        shape = method, route, status, re.sub(r"\d+", "0", json.dumps(part))
        if shape not in checked:
            jsonschema.Draft202012Validator(schema | COMPONENTS).validate(part)
            checked.add(shape)


def check_trace(file):
    """For what the command line has written to XFILTER_TRACE."""
    if file.exists():
        with file.open() as lines:
            for line in lines:
                check(**json.loads(line))
        file.unlink()


def request(agent, method, path, body=None, type="application/json"):
    """Returns the status and the body, as JSON if it is that."""
    connection = http.client.HTTPConnection("localhost", timeout=60)
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(str(agent.run_dir / "agent.sock"))
    try:
        connection.request(method, path, body, {"Content-Type": type})
    except (BrokenPipeError, ConnectionResetError):
        assert body, "only a body may be refused before it has all been sent"
    with connection.getresponse() as reply:
        its_type, text = reply.headers["Content-Type"], reply.read().decode(errors="replace")
    connection.close()
    check(method, path, reply.status, its_type, text)
    return reply.status, json.loads(text) if its_type == "application/json" else text
