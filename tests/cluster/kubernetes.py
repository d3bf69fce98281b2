"""A Kubernetes cluster of one node. It runs only inside `sandbox`, which also ends it."""

import json
import os
import secrets
import shutil
import subprocess
import time
from pathlib import Path

import yaml

from tests.deploy.programs import ROOT

IS_SANDBOXED = "CLUSTER_SANDBOX" in os.environ
PREPARED = ROOT / ".cluster"
LOGS = PREPARED / "logs"
TOOLS = (PREPARED / "tools").resolve()
FOLDER = Path("/var/lib/cluster")
KUBECONFIG = FOLDER / "kubeconfig"
SOCKET = "/run/containerd/containerd.sock"
NODE_ADDRESS = "10.200.0.1"
POD_NETWORK = "10.244.0.0/24"
SERVICE_NETWORK = "10.96.0.0/24"
PATIENCE = 180  # seconds; only a failing test waits this long

CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]  # it writes to /opt

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:cpu"
restrict_oom_score_adj = true  # a pod is never safer from the OOM killer than the host's processes
disable_apparmor = true
cni = {{ bin_dir = "{TOOLS}/lib/cni", conf_dir = "{FOLDER}/cni" }}
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "isDefaultGateway": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "subnet": POD_NETWORK},
        }
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [NODE_ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "volumePluginDir": f"{FOLDER}/volume-plugins",
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "evictionHard": {"nodefs.available": "100Mi"},
    "imageGCHighThresholdPercent": 100,  # an image could not be pulled again
    "syncFrequency": "5s",  # how soon a mounted Secret is updated
}
COREFILE = f"""
cluster.local {{
    bind {NODE_ADDRESS}
    kubernetes {{
        kubeconfig {KUBECONFIG} test
    }}
}}
"""


def run(program, *arguments, stdin=None):
    """Run a program to its end, and return its output."""
    command = [_path_of(program), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def kubectl(*arguments, stdin=None):
    return run("kubectl", "--kubeconfig", KUBECONFIG, *arguments, stdin=stdin)


def helm(*arguments, stdin=None):
    return run("helm", "--kubeconfig", KUBECONFIG, *arguments, stdin=stdin)


def get(*arguments):
    return json.loads(kubectl("get", "--output=json", *arguments))


def apply(kind, name, **fields):
    """Create or update an object of the core API."""
    manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
    kubectl("apply", "--filename=-", stdin=json.dumps(manifest))


def wait_for(condition):
    """Return the first truthy value. It asks once a second, as each question starts a program."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition never came true; see {LOGS}"
        time.sleep(1)
    return value


def add_volume(name, mode="ReadWriteOnce"):
    """Offer a new folder to claims, and return it. Like a new disk, it belongs to root."""
    folder = FOLDER / "volumes" / name
    folder.mkdir(parents=True)
    on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}
    spec = {
        "capacity": {"storage": "100Gi"},
        "accessModes": [mode],
        "local": {"path": str(folder)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
    }
    apply("PersistentVolume", name, spec=spec)
    return folder


class Cluster:
    """Starts the node's programs. Each writes its log to LOGS."""

    def __init__(self):
        self._processes = {}

    def start(self):
        assert IS_SANDBOXED, "this would change the machine; run it with make test-cluster"
        shutil.rmtree(LOGS, ignore_errors=True)
        LOGS.mkdir()
        (FOLDER / "cni").mkdir(parents=True)
        run("ip", "link", "add", "node0", "up", "type", "bridge")
        run("ip", "address", "add", f"{NODE_ADDRESS}/24", "dev", "node0")
        run("ip", "route", "add", "default", "dev", "node0")  # Services need some route
        self._start_control_plane()
        self._start_runtime()
        self._wait_until_it_succeeds(kubectl, "get", "--raw=/readyz")
        self._start_controllers()
        self._start_node()
        self._wait_until_it_succeeds(kubectl, "wait", "--for=condition=Ready", "node/node")
        self._wait_until_it_succeeds(kubectl, "get", "serviceaccount", "default")
        kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")

    def save_logs(self):
        """Keep what the sandbox would take with it."""
        (LOGS / "events.log").write_text(kubectl("events"))
        shutil.copytree("/var/log/pods", LOGS / "pods", dirs_exist_ok=True)

    def _start_control_plane(self):
        token = secrets.token_hex()
        server = {
            "server": f"https://{NODE_ADDRESS}:6443",
            "certificate-authority": f"{FOLDER}/apiserver.crt",
        }
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        _write("kubeconfig", yaml.safe_dump(config)).chmod(0o600)
        key = _write("accounts.key", run("openssl", "genrsa"))
        self._start("etcd", f"--data-dir={FOLDER}/etcd", "--unsafe-no-fsync")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={NODE_ADDRESS}",
            f"--cert-dir={FOLDER}",
            f"--token-auth-file={_write('tokens', f'{token},test,test,system:masters')}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-cluster-ip-range={SERVICE_NETWORK}",
            "--kubelet-preferred-address-types=InternalIP",
        )

    def _start_controllers(self):
        for program in ("kube-controller-manager", "kube-scheduler"):
            options = "--leader-elect=false", "--secure-port=0"
            self._start(program, f"--kubeconfig={KUBECONFIG}", *options)

    def _start_runtime(self):
        _write("cni/pods.conflist", json.dumps(NETWORK))
        self._start("containerd", "--config", _write("containerd.toml", CONTAINERD))
        for name in ("pause", "slotpool"):
            archive = PREPARED / f"{name}.tar"
            self._wait_until_it_succeeds(run, "ctr", "-n", "k8s.io", "images", "import", archive)

    def _start_node(self):
        self._start(
            "kubelet",
            f"--kubeconfig={KUBECONFIG}",
            f"--config={_write('kubelet.yaml', yaml.safe_dump(KUBELET))}",
            f"--node-ip={NODE_ADDRESS}",
        )
        self._start(
            "kube-proxy",
            f"--kubeconfig={KUBECONFIG}",
            f"--cluster-cidr={POD_NETWORK}",
            "--conntrack-max-per-core=0",  # the table's size is the whole machine's
            "--oom-score-adj=0",
        )
        self._start("coredns", "-conf", _write("Corefile", COREFILE))

    def _start(self, program, *arguments):
        with (LOGS / f"{program}.log").open("w") as log:
            command = [_path_of(program), *arguments]
            self._processes[program] = subprocess.Popen(command, stdout=log, stderr=log)

    def _wait_until_it_succeeds(self, function, *arguments):
        def succeeds():
            for program, process in self._processes.items():
                assert process.poll() is None, (LOGS / f"{program}.log").read_text()[-3000:]
            try:
                function(*arguments)
            except AssertionError:
                return False
            return True

        wait_for(succeeds)


def _path_of(program):
    return shutil.which(program, path=TOOLS / "bin") or program


def _write(name, text):
    (FOLDER / name).write_text(text)
    return FOLDER / name
