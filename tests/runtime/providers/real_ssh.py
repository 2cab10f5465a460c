"""Machines for tests: network namespaces, each with a home and a real sshd of its own.

Only keys and known_hosts files that are made here are used.
"""

import os
import shutil
import subprocess
import sys

from support import eventually


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_name(f"{path.name}.pub").read_text()


class Site:
    """A laptop, and the machines that it knows."""

    def __init__(self, network):
        self.network = network
        folder = network.folder
        self.key = folder / "my 100% key"
        self.authorized = folder / "authorized_keys"
        self.authorized.write_text(make_key(self.key))
        self.known_hosts = folder / "known_hosts"
        self.programs = folder / "bin"
        self.programs.mkdir()
        self._add_program("ssh", f"{shutil.which('ssh')} -F none")  # Not the developer's settings.
        self._add_program("shoal", f"{sys.executable} -m shoal")
        self.laptop = network.add_host()
        del self.laptop.variables["SHOAL_TOKEN_FILE"]
        path = f"{self.programs}:{os.environ['PATH']}"
        self.laptop.variables |= {"HOME": str(self.laptop.folder), "PATH": path}
        os.makedirs("/run/sshd", exist_ok=True)  # sshd insists on this empty folder.

    def add_machine(self, is_known=True, takes_key=True):
        host = self.network.add_host()
        del host.variables["SHOAL_TOKEN_FILE"]
        public_key = make_key(host.folder / "host_key")
        if is_known:
            with self.known_hosts.open("a") as file:
                file.write(f"{host.ip} {public_key}")
        # As with conda, only an interactive shell finds Shoal.
        (host.folder / ".bashrc").write_text(f"[[ $- != *i* ]] || PATH={self.programs}:$PATH\n")
        path = f"{self.programs}/ssh-only:/usr/bin:/bin"
        (host.folder / "sshd_config").write_text(f"""
            ListenAddress {host.ip}
            HostKey {host.folder}/host_key
            AuthorizedKeysFile {self.authorized if takes_key else "none"}
            PasswordAuthentication {"no" if takes_key else "yes"}
            SetEnv HOME={host.folder} SHOAL_TMPDIR={host.folder} PATH={path}
            PermitUserRC no
            StrictModes no
            PidFile none
        """)
        return host

    def boot(self, host):
        log = host.folder / "sshd.log"
        log.write_text("")
        host.run(shutil.which("sshd"), "-f", host.folder / "sshd_config", "-E", log)
        eventually(lambda: "listening" in log.read_text())

    def _add_program(self, name, command):
        (self.programs / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (self.programs / name).chmod(0o755)
        if name == "ssh":
            (self.programs / "ssh-only").mkdir()
            (self.programs / "ssh-only" / name).symlink_to(self.programs / name)
