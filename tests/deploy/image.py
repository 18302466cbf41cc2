"""Builds and runs a Dockerfile's stages with no Docker engine. Each stage is a folder, which bubblewrap makes the root.

This machine's system folders and Python stand in for the base image, so `apt-get` steps are passed over.
The pinned packages are lent from this environment, so pip checks them and has nothing to download.
"""

import json
import os
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from dockerfile_parse import DockerfileParser
from dockerfile_parse.util import extract_key_values

from tests.commands import ROOT, run
from tests.lending import lend

PYTHON = Path(sys.base_prefix)
SYSTEM = ["/bin", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr", PYTHON, sysconfig.get_path("purelib")]
PIP_FOLDERS = ["/opt", Path.home() / ".config/pip", Path.home() / ".pip"]  # pip's settings, and local wheels
NETWORK_SETTINGS = ("PIP_", "HF_HUB_", "HF_ENDPOINT", "SSL_", "REQUESTS_CA", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


@dataclass
class Stage:
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": f"{PYTHON}/bin:/usr/bin:/bin"})
    settings: dict = field(default_factory=dict)  # USER, ENTRYPOINT and the like, as written

    def build_step(self, script, arguments):
        # Compiling every module to bytecode would take longer than all the rest.
        variables = self.env | arguments | {"HOME": str(Path.home()), "PIP_COMPILE": "false"}
        run(*self._sandbox(PIP_FOLDERS, [], variables), "sh", "-c", script)

    def container(self, command, variables):
        """The command line for `docker run --read-only --tmpfs /tmp`, on this machine's network."""
        user, group = self.settings["USER"].split(":")
        volume = self.settings["VOLUME"]
        mounts = ["--bind", self.root / volume[1:], volume, "--remount-ro", "/"]
        become = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"]
        become.append("--pdeathsig=KILL")  # a change of user undoes bubblewrap's --die-with-parent
        return [*self._sandbox([], mounts, self.env | variables), *become, *command]

    def _sandbox(self, folders, mounts, variables):
        line = ["bwrap", "--bind", self.root, "/", "--dev", "/dev", "--proc", "/proc", "--chdir", "/"]
        line += ["--perms", "1777", "--tmpfs", "/tmp", "--unshare-pid", "--as-pid-1", "--die-with-parent", "--clearenv"]
        for folder in map(Path, SYSTEM + folders):
            if folder.exists():
                # Left to --ro-bind, a missing parent would be closed to the image's user.
                line += ["--dir", folder, "--ro-bind", folder, folder]
        inherited = {name: value for name, value in os.environ.items() if name.upper().startswith(NETWORK_SETTINGS)}
        for name, value in (inherited | variables).items():
            line += ["--setenv", name, value]
        return line + mounts


class Builder:
    def __init__(self, folder, arguments):
        self.folder = folder
        self.arguments = arguments
        self.steps = {}  # by stage: its parent and its instructions
        self.built = {}
        with (ROOT / "Dockerfile").open("rb") as file:
            for step in DockerfileParser(fileobj=file).structure:
                if step["instruction"] == "FROM":
                    parent, _, name = step["value"].split()
                    self.steps[name] = (parent, [])
                elif step["instruction"] != "COMMENT":
                    self.steps[name][1].append((step["instruction"], step["value"]))

    def build(self, name):
        if name not in self.built:
            self.built[name] = self._build(name)
        return self.built[name]

    def _build(self, name):
        parent, steps = self.steps[name]
        stage, arguments = Stage(self.folder / name), {}
        if parent in self.steps:
            below = self.build(parent)
            run("cp", "--archive", below.root, stage.root)
            stage.env, stage.settings = dict(below.env), dict(below.settings)
        else:
            stage.root.mkdir()
        if name == "cpu-packages":
            pins = (ROOT / "requirements/serve.txt").read_text().splitlines()
            lend([pin for pin in pins if pin and not pin.startswith("#")], stage.root / "venv")
        for instruction, value in steps:
            match instruction:
                case "ARG":
                    variable, _, default = value.partition("=")
                    arguments[variable] = self.arguments.get(variable, default)
                case "ENV":
                    stage.env |= dict(extract_key_values(True, {}, stage.env, value))
                case "RUN":
                    if not value.startswith("apt-get"):
                        stage.build_step(value, arguments)
                case "COPY":
                    self._copy(stage, shlex.split(value))
                case "ENTRYPOINT" | "CMD":
                    stage.settings[instruction] = json.loads(value)
                case "HEALTHCHECK":
                    stage.settings[instruction] = json.loads(value.partition(" CMD ")[2])
                case "USER" | "VOLUME" | "EXPOSE":
                    stage.settings[instruction] = value
                case _:
                    raise NotImplementedError(instruction)
        return stage

    def _copy(self, stage, words):
        *sources, target = words
        destination = stage.root / target[1:]
        if sources[0].startswith("--from="):
            origin = self.build(sources[0].removeprefix("--from=")).root / sources[1][1:]
            run("cp", "--archive", "--link", origin, destination)
            return
        context = (ROOT / ".dockerignore").read_text().splitlines()
        ignored = shutil.ignore_patterns(*(line.removeprefix("**/") for line in context if line.startswith("**/")))
        for source in sources:
            assert f"!{source}" in context, f".dockerignore keeps {source} out of the build."
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, destination, ignore=ignored)
            else:
                (destination if target.endswith("/") else destination.parent).mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / source, destination)
