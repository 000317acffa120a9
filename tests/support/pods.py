"""Runs a chart's pods as plain processes on loopback, with their own arguments, variables and files."""

import base64
import re
import sys
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from common.options import Options
from tests.support.servers import Server, free_port


def image_variables():
    lines = re.findall(r"^ENV (.*)", Path("deploy/Dockerfile").read_text(), re.MULTILINE)
    return dict(word.split("=", 1) for line in lines for word in line.split())


class Pod:
    def __init__(self, workload, objects, folder, peers=()):
        self._objects = objects
        self.labels = workload["spec"]["template"]["metadata"]["labels"]
        spec = workload["spec"]["template"]["spec"]
        [self.container] = spec["containers"]
        listed = [port["containerPort"] for port in self.container.get("ports", [])]
        self.ports = {port: free_port() for port in listed}

        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        self._mounts = {
            mount["mountPath"]: self._fill(volumes[mount["name"]], folder / mount["name"])
            for mount in self.container["volumeMounts"]
        }
        self.variables = {one["name"]: self._value(one) for one in self.container["env"] or []}
        swaps = {"0.0.0.0": "127.0.0.1"} | {str(port): str(free) for port, free in self.ports.items()}
        for peer in peers:
            swaps |= peer.addresses()
        self.arguments = [self._localize(word, swaps) for word in self.container["args"]]

    def start(self):
        # The volume is as an earlier pod has left it, since compiling the kernels takes long.
        cache = self._mounts[image_variables()["XDG_CACHE_HOME"]]
        Options().cache_folder.mkdir(parents=True, exist_ok=True)
        (cache / "splitserve").symlink_to(Options().cache_folder)
        words = [Path(sys.executable).with_name("splitserve"), *self.arguments]
        return Server(self.arguments[0], None, words=words, environment={"XDG_CACHE_HOME": str(cache)} | self.variables)

    def port(self, name):
        [number] = (port["containerPort"] for port in self.container["ports"] if port["name"] == name)
        return self.ports[number]

    def addresses(self):
        """From those of the Services that select this pod, to its own."""
        return {
            f"{host}:{port['port']}": f"127.0.0.1:{self.port(port['targetPort'])}"
            for (kind, name), service in self._objects.items()
            if kind == "Service" and service["spec"]["selector"].items() <= self.labels.items()
            for host in (name, f"{name}.serving.svc.cluster.local.")
            for port in service["spec"]["ports"]
        }

    def passes(self, probe):
        """As the kubelet asks: without TLS or token."""
        probe = self.container[probe]
        request = health_pb2.HealthCheckRequest(service=probe["grpc"].get("service"))
        with grpc.insecure_channel(f"127.0.0.1:{self.ports[probe['grpc']['port']]}") as channel:
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=probe["timeoutSeconds"])
            except grpc.RpcError:
                return False
        return reply.status == reply.SERVING

    def _secret(self, name):
        return {key: base64.b64decode(data).decode() for key, data in self._objects["Secret", name]["data"].items()}

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        source = variable["valueFrom"]["secretKeyRef"]
        return self._secret(source["name"])[source["key"]]

    def _fill(self, volume, folder):
        if "hostPath" in volume:
            return Path(volume["hostPath"]["path"])
        files = {}
        if "secret" in volume:
            files = self._secret(volume["secret"]["secretName"])
        elif "configMap" in volume:
            files = self._objects["ConfigMap", volume["configMap"]["name"]]["data"]
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder

    def _localize(self, word, swaps):
        flag, equals, value = re.sub(r"\$\((\w+)\)", lambda found: self.variables[found[1]], word).rpartition("=")
        for path, folder in self._mounts.items():
            if Path(value).is_relative_to(path):
                return f"{flag}{equals}{folder / Path(value).relative_to(path)}"
        return flag + equals + swaps.get(value, value)
