"""Real git repositories, and proof that they were left alone."""

import contextlib
import os
import subprocess
import textwrap
from pathlib import Path

_SETTINGS = "user.name=Test", "user.email=test@example.com", "protocol.file.allow=always"


def git(folder, *arguments):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    variables |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    options = [word for setting in _SETTINGS for word in ("-c", setting)]
    command = ["git", "-C", folder, *options, *arguments]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def write(folder, files):
    """Text makes a file, a Path makes a link, and None removes."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        elif isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_text(textwrap.dedent(content))


def commit(folder, files):
    """Makes the repository if need be. Returns the new commit."""
    write(folder, files)
    if not (folder / ".git").exists():
        git(folder, "init", "-q", "--template=", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", "Change")
    return git(folder, "rev-parse", "HEAD")


def contents(folder):
    """Each path's bytes, or its target if it is a link, or None for a folder."""
    return {
        str(path.relative_to(folder)): (
            path.readlink() if path.is_symlink() else path.read_bytes() if path.is_file() else None
        )
        for parent, folders, names in os.walk(folder)
        for path in (Path(parent, name) for name in folders + names)
    }


@contextlib.contextmanager
def untouched(*folders):
    before = [contents(folder) for folder in folders]
    try:
        yield
    finally:
        assert [contents(folder) for folder in folders] == before
