"""A web service whose op can be replaced while it serves.

    HOTBAY_PLUGINS=plugins gunicorn --preload --workers 2 --threads 4 service:app

`POST /scale` takes a JSON list of numbers, and triples them with the op `acme.scale/1`, which
`hotbay new --kind op --id acme` writes. Each worker answers `/status`, `/metrics`, `/healthz` and
`/readyz` for itself.
"""

import json
from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any

import hotbay
import numpy as np

_starting = Lock()


@cache
def _start() -> tuple[hotbay.Host, hotbay.Op]:
    host = hotbay.Host(watch=True)
    return host, host.op("acme.scale/1", factor=3)


def answer(path: str, body: bytes) -> tuple[str, str]:
    # A host does not survive a fork, so each worker starts its own, at its first request.
    with _starting:
        host, scale = _start()
    if path == "/scale":
        x = np.array(json.loads(body), np.float32)
        return "200 OK", json.dumps(scale(x, out=np.empty_like(x)).tolist())
    if path in ("/healthz", "/readyz"):
        is_well = host.is_live if path == "/healthz" else host.is_ready
        return "200 OK" if is_well else "503 Service Unavailable", ""
    if path == "/status":
        return "200 OK", json.dumps(host.status())
    return ("200 OK", host.prometheus()) if path == "/metrics" else ("404 Not Found", "")


def app(request: dict[str, Any], start_response: Callable[..., object]) -> list[bytes]:
    body = request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
    try:
        status, text = answer(request["PATH_INFO"], body)
    except (ValueError, TypeError) as error:
        status, text = "400 Bad Request", str(error)
    except hotbay.Error as error:
        status, text = "503 Service Unavailable", str(error)
    start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
    return [text.encode()]
