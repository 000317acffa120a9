"""A Kubernetes API server on loopback. It checks and stores objects; there is nothing to run them."""

import contextlib
import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request

from tests.support.certificates import make_certificates
from tests.support.servers import free_port, wait_until
from tests.support.tools import run, tool


class Cluster:
    def __init__(self, folder, port, token, ca):
        self._url, self._token, self._trust = f"https://127.0.0.1:{port}", token, ssl.create_default_context(cafile=ca)
        self._config = folder / "kubeconfig"
        config = {
            "clusters": [{"name": "test", "cluster": {"server": self._url, "certificate-authority": str(ca)}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.touch(0o600)
        self._config.write_text(json.dumps(config))
        self.helm_settings = {"env": {"KUBECONFIG": str(self._config), "HOME": str(folder)}}

    def call(self, path, body=None):
        """A GET, or a POST of `body`."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=30, context=self._trust) as reply:
                return reply.read() if path == "/readyz" else json.load(reply)
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from None

    def has(self, path):
        with contextlib.suppress(OSError):
            return bool(self.call(path))

    def helm(self, *words, values=None):
        given = ["--values=-"] if values else []
        return run("helm", *words, *given, input=json.dumps(values), **self.helm_settings)

    def add_kind(self, group, kind):
        """Without a schema: any fields pass."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions}
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        wait_until(lambda: self.has(f"/apis/{group}/v1/{plural}"), kind)


@contextlib.contextmanager
def running_cluster(folder):
    store, peer, port = free_port(), free_port(), free_port()
    store_url, peer_url = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
    token, files = secrets.token_hex(16), make_certificates(folder)
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    etcd = [
        tool("etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store_url}",
        f"--advertise-client-urls={store_url}",
        f"--listen-peer-urls={peer_url}",
    ]
    api_server = [
        tool("kube-apiserver"),
        f"--etcd-servers={store_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={files.cert}",
        f"--tls-private-key-file={files.key}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        f"--service-account-key-file={files.cert}",
        f"--service-account-signing-key-file={files.key}",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=10.0.0.0/24",
        # They ask for objects that a controller or an administrator would have made.
        "--disable-admission-plugins=ServiceAccount,RuntimeClass",
    ]
    with contextlib.ExitStack() as started, open(folder / "log", "w") as log:
        processes = [started.enter_context(subprocess.Popen(words, stderr=log)) for words in (etcd, api_server)]
        for process in processes:
            started.callback(process.kill)
        cluster = Cluster(folder, port, token, files.ca)
        wait_until(lambda: any(process.poll() for process in processes) or cluster.has("/readyz"), "the API server", 60)
        assert cluster.has("/readyz"), (folder / "log").read_text()
        yield cluster
