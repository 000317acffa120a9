"""Calls to a server's OpenAI API: through the official client, or as bytes on a socket."""

import json
import socket
import urllib.error
import urllib.request

import pytest


def openai_client(server, token="none"):
    openai = pytest.importorskip("openai")  # a GPU image lacks it
    secure = {"http_client": openai.DefaultHttpxClient(verify=server.https)} if server.https else {}
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=token, max_retries=0, timeout=60, **secure)


def fetch(url, body=None, headers=None, context=None):
    """The status and the text."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"} | (headers or {}))
    try:
        with urllib.request.urlopen(request, timeout=60, context=context) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.status, error.read().decode()


def unread_call(server, body, missing_bytes=0):
    """The socket of a call for completions, which has hardly any room for the answer."""
    connection, data = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    head = "POST /v1/completions HTTP/1.1", "Host: test", "Content-Type: application/json"
    connection.sendall("\r\n".join([*head, f"Content-Length: {len(data) + missing_bytes}", "", ""]).encode() + data)
    return connection
