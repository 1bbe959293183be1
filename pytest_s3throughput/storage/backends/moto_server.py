"""moto's S3 as a child of the plugin, with its requests counted. Argument: the parent's PID."""

from __future__ import annotations

import json
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

from ...model.traffic import Traffic
from .control import TRAFFIC_PATH, announce, live_as_child
from .simulator.api import operation


def _counting(application: Callable[..., Any]) -> Callable[..., Any]:
    traffic, lock = Traffic(), threading.Lock()

    def serve(environ: dict[str, Any], start_response: Callable[..., Any]) -> Any:
        if environ["PATH_INFO"] == TRAFFIC_PATH:
            start_response("200 OK", [])
            with lock:
                return [json.dumps(vars(traffic)).encode()]
        name = operation(environ["REQUEST_METHOD"], environ["PATH_INFO"])

        def count(status: str, headers: list[tuple[str, str]], *rest: Any) -> Any:
            with lock:
                traffic.requests[name] += 1
                if name == "GET" and status.startswith("2"):
                    sizes = (value for key, value in headers if key.lower() == "content-length")
                    traffic.bytes_fetched += int(next(sizes, 0))
            return start_response(status, headers, *rest)

        return application(environ, count)

    return serve


if __name__ == "__main__":
    live_as_child(int(sys.argv[1]))
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, _counting(create_backend_app("s3")), threaded=True)
    announce(server.server_port)
    server.serve_forever()
