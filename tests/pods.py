"""The part of Kubeflow's mpi-operator (v0.8.2), with namespaces for pods. Needs root and a network namespace.

A pod sees this machine's files under an overlay that ends with it, with what the image adds. It runs as the manifest's
user, who is root outside, so that this environment's Python stands in for the image's.
"""

import os
import shlex
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
from helpers import ROOT

GATEWAY = "10.77.0.254"


def run(script):
    subprocess.run(["sh", "-ec", script], check=True)


class Pod:
    def __init__(self, number, name, template, files, env, folder):
        spec, self.log = template["spec"], folder / f"{name}.log"
        (container,), user = spec["containers"], spec["securityContext"]["runAsUser"]
        self.grace = spec["terminationGracePeriodSeconds"]
        env = env | {one["name"]: one["value"] for one in container.get("env", ())}
        env |= {"HOME": "/home/gan", "PATH": f"{sysconfig.get_path('scripts')}:/usr/local/bin:/usr/bin:/bin"}
        (folder / "root").mkdir(exist_ok=True)
        shown = " ".join(shlex.quote(str(path)) for path in ("/dev", "/sys", ROOT, sys.prefix, sys.base_prefix))
        volumes = " ".join(["/tmp", *(mount["mountPath"] for mount in container.get("volumeMounts", ()))])
        command = ["env", "-i", *(f"{k}={v}" for k, v in env.items()), *container.get("command", ["node"])]
        script = f"""
            read _; hostname {name}; ip link set lo up; ip address add 10.77.0.{number}/24 dev eth0; ip link set eth0 up
            cd {folder}/root; mount -t tmpfs tmpfs .; cd {folder}/root; mkdir upper work merged
            mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay merged; cd merged
            for path in {shown}; do mkdir -p ".$path"; mount --rbind "$path" ".$path"; done
            for path in {volumes}; do mkdir -p ".$path"; mount -t tmpfs tmpfs ".$path"; done
            for path in {shown}; do [ -e ".$path" ] || {{ mkdir -p ".$path"; mount --rbind "$path" ".$path"; }}; done
            cp -a --remove-destination {files}/. .; mount -t proc proc proc; mkdir old; pivot_root . old; cd /work
            exec unshare --map-user={user} --map-group={user} {shlex.join([*command, *container["args"]])}
        """
        namespaces = ["unshare", "--net", "--uts", "--mount", "--pid", "--ipc", "--fork", "--kill-child"]
        with self.log.open("wb") as log:
            self._holder = subprocess.Popen(
                [*namespaces, "sh", "-ec", script],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        holder = psutil.Process(self._holder.pid)
        while not holder.children():
            assert self._holder.poll() is None, self.log.read_text()
        (self._first,), link = holder.children(), f"pod{holder.pid}"
        run(f"ip link add {link} type veth peer name eth0 netns {holder.pid}; ip link set {link} master bridge0 up")
        self._holder.stdin.write(b"\n")
        self._holder.stdin.close()

    def terminate(self):
        """As Kubernetes does: only the first process is told. Returns once the pod has ended by itself."""
        self._first.send_signal(signal.SIGTERM)
        return self.wait(self.grace)

    def wait(self, seconds):
        return self._holder.wait(seconds)

    def kill(self):
        self._holder.kill()
        self._holder.wait()
        psutil.wait_procs([self._first], 10)


class Operator:
    def __init__(self, folder):
        self._folder = Path(folder)
        run(
            f"ip link set lo up; ip link add bridge0 type bridge; ip address add {GATEWAY}/24 dev bridge0;"
            f"ip link set bridge0 up; ssh-keygen -q -t ecdsa -b 521 -m PEM -N '' -f {self._folder}/key"
        )

    def apply(self, manifest, secrets):
        """Returns the launcher and the workers. The launcher comes first, as it may."""
        job, spec = manifest["metadata"]["name"], manifest["spec"]
        launcher, worker = (spec["mpiReplicaSpecs"][role] for role in ("Launcher", "Worker"))
        names = [f"{job}-launcher", *(f"{job}-worker-{number}" for number in range(worker["replicas"]))]
        files = self._files(spec, {name: f"{name}.{job}.default.svc" for name in names})
        (container,) = worker["template"]["spec"]["containers"]
        own = {k: v for source in container["envFrom"] for k, v in secrets[source["secretRef"]["name"]].items()}
        given = {
            "K_MPI_JOB_ROLE": "launcher",
            "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
            "OMPI_MCA_orte_default_hostfile": "/etc/mpi/hostfile",
            "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10",
            "OMPI_MCA_orte_set_default_slots": spec["slotsPerWorker"],
        }
        first = Pod(1, names[0], launcher["template"], files, given, self._folder)
        return first, [
            Pod(number, name, worker["template"], files, own | {"K_MPI_JOB_ROLE": "worker"}, self._folder)
            for number, name in enumerate(names[1:], start=2)
        ]

    def _files(self, spec, hosts):
        workers, keys = list(hosts.values())[1:], spec["sshAuthMountPath"].lstrip("/")
        key, public = ((self._folder / name).read_text() for name in ("key", "key.pub"))
        addresses = [f"10.77.0.{n} {full} {name}" for n, (name, full) in enumerate(hosts.items(), start=1)]
        texts = {
            "etc/passwd": "root:x:0:0::/root:/bin/sh\ngan:*:1000:1000::/home/gan:/bin/sh\n",
            "etc/hosts": "\n".join(["127.0.0.1 localhost", *addresses, ""]),
            "etc/mpi/hostfile": "".join(f"{host} slots={spec['slotsPerWorker']}\n" for host in workers),
            "etc/mpi/discover_hosts.sh": "#!/bin/sh\n" + "".join(f"echo {host}\n" for host in workers),
            "etc/ssh/ssh_config": (ROOT / "docker/ssh_config").read_text(),
            "etc/ssh/sshd_config": (ROOT / "docker/sshd_config").read_text(),
            "usr/local/bin/node": (ROOT / "docker/node.sh").read_text(),
            f"{keys}/id_rsa": key,
            f"{keys}/id_rsa.pub": public,
            f"{keys}/authorized_keys": public,
        }
        for name, text in texts.items():
            (path := self._folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755 if text.startswith("#!") else 0o644)
            if name.startswith(keys):  # as a secret's, they are not the user's own
                os.chown(path, 1, 1)
        return self._folder / "files"
