"""A real server on loopback, in a thread of the test's own process, and a client for it."""

import contextlib
import http.client
import json
import socket
import threading

import uvicorn

from jobs.serve.app import make_app
from jobs.serve.settings import ServeRequest
from jobs.serve.watcher import Watcher


class Client:
    def __init__(self, port, headers=None):
        self.port = port
        self.headers = headers or {}

    def send(self, path, body=None, **headers):
        """Returns the status and the text. With a body, it is a POST."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET" if data is None else "POST", path, data, self.headers | headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ask(self, question, **body):
        status, text = self.send(f"/v1/{question}", body)
        assert status == 200, text
        return json.loads(text)

    def health(self):
        return json.loads(self.send("/healthz")[1])


@contextlib.contextmanager
def serving(token=None, **flags):
    app = make_app(Watcher(ServeRequest(**{"poll_seconds": 0.05} | flags)), token)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield Client(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
