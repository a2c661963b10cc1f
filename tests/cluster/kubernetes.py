"""deploy/daemonset.yml against a real API server. No pod runs."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.jobs import Job

MANIFEST = Path(__file__).parents[2] / "deploy/daemonset.yml"

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["etcd", "kube-apiserver", "kubectl", "openssl"])),
    reason="needs etcd, kubernetes-server and kubernetes-client, which conda-forge has",
)


@pytest.mark.timeout(300)
def test_the_daemonset_is_valid(tmp_path):
    subprocess.run(["openssl", "genrsa", "-out", tmp_path / "key", "2048"], check=True)
    (tmp_path / "tokens").write_text("for-this-test,admin,1,system:masters\n")
    options = [f"--cert-dir={tmp_path}", f"--token-auth-file={tmp_path}/tokens", "--etcd-servers=http://127.0.0.1:2379"]
    options += [f"--service-account-{name}-file={tmp_path}/key" for name in ("key", "signing-key")]
    options += ["--service-account-issuer=test", "--bind-address=127.0.0.1", "--advertise-address=192.0.2.1"]

    def kubectl(*words, manifest=None):
        command = ["kubectl", "--server=https://127.0.0.1:6443", "--token=for-this-test", "--kubeconfig=/dev/null"]
        command += [f"--certificate-authority={tmp_path}/apiserver.crt", f"--cache-dir={tmp_path}/cache", *words]
        return subprocess.run(command, input=manifest, capture_output=True, text=True, timeout=60)

    with contextlib.ExitStack() as stack:
        stack.enter_context(Job(tmp_path / "etcd", "", command=["etcd"]))
        server = stack.enter_context(Job(tmp_path / "api", "", command=["kube-apiserver", *options], timeout=200))
        server.until(lambda: kubectl("get", "--raw=/readyz").returncode == 0, "the API server")
        apply = ["apply", "--validate=strict", "--warnings-as-errors", "--filename=-"]
        applied = kubectl(*apply, manifest=MANIFEST.read_text())
        print(kubectl("version").stdout, applied.stdout)
        assert (applied.returncode, applied.stderr) == (0, "")
        assert "daemonset.apps/hangsafe-watchdog created" in applied.stdout
        for right, wrong in ("hostPID", "hostPid"), ("{name: reports, mountPath", "{name: missing, mountPath"):
            assert kubectl(*apply, manifest=MANIFEST.read_text().replace(right, wrong)).returncode
