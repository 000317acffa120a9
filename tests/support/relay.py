"""A gRPC server on loopback that stands in front of a real one."""

from concurrent.futures import ThreadPoolExecutor

import grpc


class Relay:
    def __init__(self, real_address, add_servicer):
        self.requests = []
        self._channel = grpc.insecure_channel(real_address)
        self._server = grpc.server(ThreadPoolExecutor(8))
        add_servicer(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()
        self._channel.close()
