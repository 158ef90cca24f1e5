"""Starts and stops the HTTP server."""

import socket
from types import FrameType

import uvicorn

from ...configs.base import ServeConfig
from ...errors import UserError
from ..engine.request import Backend
from .routes import Routes
from .worker import BackendWorker


def serve_http(backend: Backend, config: ServeConfig, *, host: str, port: int, api_key: str, name: str) -> None:
    """Serves until SIGTERM or Ctrl-C, and returns when the open requests have been answered."""
    Server(backend, config, host=host, port=port, api_key=api_key, name=name).serve_until_stopped()


class Server(uvicorn.Server):
    """A uvicorn server for the routes, with the thread that runs the back end. `name` is the model's in the API."""

    def __init__(self, backend: Backend, config: ServeConfig, *, host: str, port: int, api_key: str, name: str):
        self._socket = _bind(host, port)  # before the warm-up, so that a port in use is reported at once
        url_host = f"[{host}]" if ":" in host else host  # an IPv6 address takes brackets
        self.url = f"http://{url_host}:{self._socket.getsockname()[1]}"
        self.worker = BackendWorker(backend, config.max_queue)
        app = Routes(backend, self.worker, config, api_key=api_key, model_name=name).make_app()
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))

    def serve_until_stopped(self) -> None:
        with self._socket:
            self.worker.start()
            try:
                self.run([self._socket])
            finally:
                self.worker.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(f"Serving on {self.url}", flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Lets the open requests finish at the first signal, and stops at once at the second.

        uvicorn's own handler would raise the signal again afterwards, so the process would not exit with 0.
        """
        self.force_exit = self.should_exit
        self.should_exit = True


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise UserError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port.") from None
    return listener
