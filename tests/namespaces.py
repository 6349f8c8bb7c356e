"""Two hosts on one machine: each has its own network, name and sshd. Needs root. Nothing outlives the block."""

import contextlib
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

NAMES = ("alpha", "beta")
PACKAGES = {
    "/usr/sbin/sshd": "openssh-server",
    "ssh": "openssh-client",
    "ip": "iproute2",
    "hostname": "hostname",
    "unshare": "util-linux",
}


def obstacle():
    """Why this machine cannot make the hosts, or None."""
    if missing := {tool: package for tool, package in PACKAGES.items() if not shutil.which(tool)}:
        return f"The tests across hosts need {', '.join(missing)}. Debian: apt install {' '.join(missing.values())}"
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
        return "The tests across hosts need root, to make network namespaces."
    return None


@dataclass
class Host:
    pid: int

    def command(self, *words):
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", f"--wd={os.getcwd()}", *map(str, words)]

    def run(self, script):
        subprocess.run(self.command("sh", "-ec", script), check=True)

    def shape(self, rate):
        self.run(f"tc qdisc replace dev eth0 root tbf rate {rate} burst 64kb latency 400ms")


@contextlib.contextmanager
def _host():
    holder = subprocess.Popen(
        ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; read _"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    with holder:
        assert holder.stdout.readline(), "making namespaces needs root"
        network = os.readlink(f"/proc/{holder.pid}/ns/net")
        try:
            yield Host(holder.pid)
        finally:
            for link in Path("/proc").glob("[0-9]*/ns/net"):
                with contextlib.suppress(OSError):
                    if os.readlink(link) == network:
                        os.kill(int(link.parts[2]), 9)


@contextlib.contextmanager
def two_hosts(folder):
    if reason := obstacle():
        pytest.fail(reason, pytrace=False)
    folder = Path(folder)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    (folder / "hosts").write_text(
        "127.0.0.1 localhost\n" + "".join(f"10.77.0.{n} {name}\n" for n, name in enumerate(NAMES, 1))
    )
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/key\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n"
    )
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\nPidFile none\nUsePAM no\n"
        f'PasswordAuthentication no\nSetEnv "PATH={os.environ["PATH"]}" '
        f'"GAN_DIST_CACHE={folder}/cache" TF_NUM_INTRAOP_THREADS=1\n'
    )
    with _host() as switch, _host() as alpha, _host() as beta:
        switch.run("ip link add bridge0 type bridge; ip link set bridge0 up")
        for number, (name, host) in enumerate(zip(NAMES, (alpha, beta), strict=True), 1):
            switch.run(
                f"ip link add {name} type veth peer name eth0 netns {host.pid}; ip link set {name} master bridge0 up"
            )
            host.run(
                f"hostname {name}; ip link set lo up; ip address add 10.77.0.{number}/24 dev eth0; ip link set eth0 up;"
                f"mount --bind {folder}/hosts /etc/hosts; mount --bind {folder}/ssh_config /etc/ssh/ssh_config;"
                # The account's own files would bring in its keys and its shell's start-up.
                f'for d in /run ~/.ssh; do [ ! -d "$d" ] || mount -t tmpfs tmpfs "$d"; done; mkdir /run/sshd;'
                f"[ ! -f ~/.bashrc ] || mount --bind /dev/null ~/.bashrc; /usr/sbin/sshd -f {folder}/sshd_config"
            )
        deadline = time.monotonic() + 30
        while subprocess.run(alpha.command("ssh", "beta", "true"), capture_output=True).returncode:
            assert time.monotonic() < deadline, "ssh between the namespaces does not work"
            time.sleep(0.2)
        yield alpha, beta
