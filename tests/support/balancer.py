"""Hands each new TCP connection to the next of some addresses, as a Kubernetes Service does."""

import contextlib
import itertools
import select
import socket
import socketserver
import threading


class Balancer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, *addresses):
        super().__init__(("127.0.0.1", 0), None)
        self.address, self._turns = f"127.0.0.1:{self.server_address[1]}", itertools.cycle(addresses)
        self._open = set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    @property
    def connections(self):
        return len(self._open)

    def finish_request(self, client, _):
        self._open.add(client)
        with contextlib.suppress(ConnectionError), socket.create_connection(next(self._turns).split(":")) as server:
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                (server if source is client else client).sendall(data)
        self._open.remove(client)

    def server_close(self):
        self.shutdown()
        super().server_close()
