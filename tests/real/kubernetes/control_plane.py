"""etcd, kube-apiserver and kube-controller-manager. Their ports are fixed: the network is ours."""

import json
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import suppress

import trustme

from tests.real import programs
from tests.real.clients import eventually

SERVERS = ("kubernetes-server ==1.34.3", "etcd ==3.4.16")
HOST, PORT = "127.0.0.1", 6443
URL = f"https://{HOST}:{PORT}"
_ROOT_TOKEN = "root-of-this-test"


class ControlPlane:
    def __init__(self, directory):
        self.ca_file, self.kubeconfig = directory / "ca.crt", directory / "kubeconfig"
        self._directory = directory
        self._processes = {}
        self._write_credentials()
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.ca_file))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)

    def start(self):
        self._spawn("etcd", "--data-dir=etcd")
        self.start_api_server()
        self._spawn(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--controllers=deployment,replicaset,endpointslice,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def start_api_server(self):
        self._spawn(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            "--service-account-key-file=server.key",
            "--service-account-signing-key-file=server.key",
            "--service-cluster-ip-range=10.96.0.0/24",
        )
        eventually(self._is_ready)

    def kill(self, *names):
        for name in names or list(self._processes):
            process = self._processes.pop(name)
            process.kill()
            process.wait()

    def call(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {_ROOT_TOKEN}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(URL + path, data, headers, method=method)
        try:
            with self._opener.open(request, timeout=60) as response:
                return json.load(response) if path != "/readyz" else response.read()
        except urllib.error.HTTPError as error:
            raise OSError(f"{method} {path}: {error.read().decode()}") from None

    def define(self, group, kind):
        """A stand-in for an operator's CRD. It takes any fields."""
        plural, anything = f"{kind.lower()}s", {"x-kubernetes-preserve-unknown-fields": True}
        schema = {"openAPIV3Schema": {"type": "object", **anything}}
        group, version = group.split("/")
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        eventually(lambda: group in [it["name"] for it in self.call("GET", "/apis")["groups"]])

    def _is_ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self._directory / f"{name}.log").read_text()[-2000:]
        with suppress(OSError):
            return self.call("GET", "/readyz")
        return False

    def _spawn(self, name, *flags):
        with (self._directory / f"{name}.log").open("a") as log:
            command = [programs.conda(*SERVERS) / name, *flags]
            self._processes[name] = subprocess.Popen(
                command, cwd=self._directory, stdout=log, stderr=log, env={}
            )

    def _write_credentials(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        server = authority.issue_cert(HOST)
        server.cert_chain_pems[0].write_to_path(self._directory / "server.crt")
        server.private_key_pem.write_to_path(self._directory / "server.key")
        (self._directory / "tokens.csv").write_text(f"{_ROOT_TOKEN},root,0,system:masters\n")
        cluster = {"server": URL, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "root", "user": {"token": _ROOT_TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "root"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.kubeconfig.chmod(0o600)
