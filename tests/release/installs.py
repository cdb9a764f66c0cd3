"""Fresh environments outside the checkout, with f4gemm installed as a user installs it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
_EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Environment:
    """A venv with its own empty home and working folder."""

    def __init__(self, folder):
        self.bin, self.home, self.cwd = folder / "venv" / "bin", folder / "home", folder / "work"
        venv.create(folder / "venv", symlinks=True)
        base = {"base": folder / "venv"}
        self.packages = Path(sysconfig.get_path("purelib", "posix_prefix", base))
        self.home.mkdir()
        self.cwd.mkdir()

    def pip_install(self, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python"]
        check([*pip, "install", "--quiet", *arguments], cwd=self.cwd)

    def borrow(self, *names, dependencies=True):
        """Link these packages from the running environment: torch is too large to copy."""
        waiting, seen = [Requirement(name) for name in names], set()
        while waiting:
            if (wanted := waiting.pop()) in seen:
                continue
            seen.add(wanted)
            package = metadata.distribution(wanted.name)
            for part in _owned(package):
                if not (link := self.packages / part).is_symlink():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(package.locate_file(part))
            if dependencies:
                waiting += requirements(package, *wanted.extras)

    def start(self, program, *arguments, **variables):
        return subprocess.Popen(
            [self.bin / program, *map(str, arguments)],
            cwd=self.cwd,
            env={"PATH": os.defpath, "HOME": self.home, "OMP_NUM_THREADS": "1"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, program, *arguments, status=0, **variables):
        return finished(self.start(program, *arguments, **variables), status)

    def written(self):
        return [*self.home.iterdir(), *self.cwd.iterdir()]


def _owned(package):
    """Its Python packages, and any other files one by one: `rocm/` and `nvidia/` are shared."""
    files = [file for file in package.files if ".." not in file.parts and file.suffix != ".pyc"]
    packages = {file.parent for file in files if file.name == "__init__.py" and file.size}
    return {
        next((folder for folder in reversed(file.parents) if folder in packages), file)
        for file in files
    }


def finished(process, status=0):
    """What the process printed, once it has ended with this status."""
    try:
        printed = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == status, printed
    return printed


def check(command, cwd):
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return finished(subprocess.Popen(command, cwd=cwd, **merged))


def requirements(package, *extras):
    """What an installed package needs here, with these extras."""
    return [
        found
        for found in map(Requirement, package.requires or ())
        if not found.marker or any(found.marker.evaluate({"extra": e}) for e in ("", *extras))
    ]


def project_files():
    """The working tree's files that git tracks or would add."""
    listed = check(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], ROOT)
    return [name for name in listed.split("\0") if name and os.path.lexists(ROOT / name)]


def snapshot(folder):
    """A git repository that holds the working tree as it is now."""
    for name in project_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    check([*git, "init", "--quiet"], folder)
    check([*git, "add", "."], folder)
    check([*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "-m", "Snapshot"], folder)
    return folder


def examples(page):
    """The Python examples of a page of the manual."""
    return _EXAMPLE.findall(page.read_text(encoding="utf-8"))
