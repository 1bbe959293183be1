"""The base's own versions of packages, with real git, real installers and small wheels."""

import concurrent.futures
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from pytest_s3throughput.against import redirect
from pytest_s3throughput.against.checkout import resolve
from pytest_s3throughput.against.packages import PackagesError, base_packages
from pytest_s3throughput.cli import main
from pytest_s3throughput.hooks.sources import SourceFiles

from ..support.repositories import commit, git, untouched, write
from ..support.wheels import offline, unpack, wheel

pytestmark = pytest.mark.slow

BUMP = "codec 1.0 -> 2.0"


class Team:
    """A repository, a folder of wheels, and an environment that has codec 2.0 and our pip."""

    def __init__(self, folder):
        self.folder = folder
        self.tree = folder / "the tree"
        self.wheels = folder / "wheels"
        self.cache = folder / "data/packages"
        self.python = str(folder / "env/bin/python")
        venv.create(folder / "env", symlinks=True)
        self.site = next(folder.glob("env/lib/*/site-packages"))
        self.old = wheel(self.wheels, "codec", "1.0")
        self.has("codec", "2.0")
        self.tree.mkdir()
        if pip := importlib.util.find_spec("pip"):
            self.has("pip", "23.0", {"pip.pth": ""})
            (self.site / "pip").symlink_to(Path(pip.origin).parent)

    def has(self, *arguments, **options):
        unpack(self.site, wheel(self.wheels, *arguments, **options))

    def changes(self, before, after):
        """Commit both. A text stands for requirements.txt."""
        for files in (before, after):
            commit(self.tree, {"requirements.txt": files} if isinstance(files, str) else files)
        return self.packages()

    def packages(self):
        with untouched(self.tree, self.site):
            return base_packages(resolve("HEAD~1", self.tree), self.python, self.cache)

    def output_in_base(self, packages, program):
        base = self.folder / "base"
        write(base, {"program.py": program})
        variables = redirect.environment(self.tree, base, self.folder / "run", os.environ, packages)
        command = [self.python, "program.py"]
        return subprocess.check_output(command, cwd=base, env=variables, text=True).split()


@pytest.fixture
def team(tmp_path, monkeypatch):
    team = Team(tmp_path)
    variables = offline(os.environ, team.wheels)
    for name in os.environ.keys() - variables.keys():
        monkeypatch.delenv(name)
    for name in variables.keys() - os.environ.keys() | {"PIP_FIND_LINKS"}:
        monkeypatch.setenv(name, variables[name])
    monkeypatch.chdir(team.tree)
    return team


def summary(packages):
    return ", ".join(f"{name} {old} -> {new or 'removed'}" for name, old, new in packages.changes)


def uv_lock(*packages):
    text = '[[package]]\nname = "ours"\nversion = "0"\nsource = {editable = "."}\n'
    text += 'dependencies = [{name = "codec"}, {name = "colors", marker = "os_name == \'nt\'"}]\n'
    for name, version, *more in packages:
        text += f'[[package]]\nname = "{name}"\nversion = "{version}"\n'
        text += "\n".join(['source = {registry = "https://pypi.org/simple"}', *more, ""])
    return text


ON_WINDOWS = "resolution-markers = [\"os_name == 'nt'\"]"
FORMATS = {
    "includes": {
        "requirements.txt": "-r deps/a.txt\n-e .\n",
        "deps/a.txt": "Codec  # Why.\n-c ../pins\n-r ../requirements.txt\n",
        "pins": "codec == \\\n  V ; os_name != 'nt'\ncodec==9.V; os_name == 'nt'\nabsent==V\n",
    },
    "folder": {"requirements/prod.txt": "codec==V"},
    "pyproject": {"pyproject.toml": '[project]\nname = "a"\ndependencies = ["codec~=V"]'},
    "group": {"pyproject.toml": '[dependency-groups]\ndata = ["codec==V"]\nlint = ["absent==V"]'},
    "poetry": {"pyproject.toml": '[tool.poetry.dependencies]\npython = "^3.V"\ncodec = "^V"'},
    "setup.cfg": {"setup.cfg": "[options]\ninstall_requires =\n  codec==V\n"},
    "setup.py": {"setup.py": 'setup(version="V", install_requires=["codec==V"])'},
    "uv": {
        "uv.lock": uv_lock(
            ("codec", "V"), ("codec", "9.V", ON_WINDOWS), ("colors", "V"), ("absent", "V")
        )
    },
    "poetry.lock": {
        "poetry.lock": '[[package]]\nname = "codec"\nversion = "V"\nmarkers = "extra == \'a\'"'
    },
    "pdm": {"pdm.lock": '[[package]]\nname = "codec"\nversion = "V"\ngroups = ["default"]'},
    "pylock": {"pylock.toml": '[[packages]]\nname = "codec"\nversion = "V"'},
    "pipenv": {
        "Pipfile.lock": '{"_meta": {"sources": []}, "default": {"codec": {"version": "==V"}}}'
    },
}


def at(version, files):
    return {name: text.replace("V", version) for name, text in files.items()}


@pytest.mark.parametrize("files", FORMATS.values(), ids=FORMATS)
def test_a_bump_in_each_format(team, files):
    team.has("colors", "7.0")
    assert summary(team.changes(at("1.0", files), at("2.0", files))) == BUMP


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_file_from_windows_with_an_uncommitted_bump(team, encoding):
    path = team.tree / "requirements.txt"
    path.write_bytes("codec==1.0\r\n".encode(encoding))
    commit(team.tree, {})
    commit(team.tree, {})
    path.write_bytes("codec==2.0\r\n".encode(encoding))
    assert summary(team.packages()) == BUMP


def test_the_target_of_a_link_is_no_requirement(team):
    link = team.tree / "requirements.txt"
    link.symlink_to("pins.txt")
    commit(team.tree, {"pins.txt": "codec==2.0"})
    link.unlink()
    commit(team.tree, {"requirements.txt": "codec==2.0"})
    assert not team.packages().changes and not team.cache.exists()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("codec==2.0", "# A comment.\nCODEC == 2.0 --hash=sha256:00\nnew==1.0"),
        ("absent==1.0\nold==1.0; os_name == 'nt'", "absent==2.0"),
        (
            {"uv.lock": uv_lock(("codec", "2.0"), ("old", "1"))},
            {"uv.lock": uv_lock(("codec", "2"))},
        ),
        ({"docs/requirements.txt": "sphinx==1"}, {"docs/requirements.txt": None}),
        (
            {"environment.yml": "- absent=1\n- codec=2"},
            {"environment.yml": "- absent=2\n- codec=2"},
        ),
        ({"system-requirements.txt": "A GPU"}, {"system-requirements.txt": "Two GPUs"}),
    ],
)
def test_a_change_to_nothing_that_runs_here(team, before, after):
    packages = team.changes(before, after)
    assert not (packages.changes or packages.warnings or team.cache.exists())


@pytest.mark.parametrize(
    ("files", "same"),
    [
        ({"requirements.txt": "codec>=0.V"}, "codec 2.0"),
        ({"requirements.txt": "pytest==V"}, "pytest 2.0"),
        ({"docs/requirements.txt": "codec==0.V"}, "codec 2.0"),
        ({"tools/requirements.txt": "codec==0.V\nabsent"}, "codec 2.0"),
        ({"requirements.txt": "codec==2.0", "requirements-old.txt": "codec==0.V"}, "codec 2.0"),
    ],
)
def test_a_change_that_is_not_measured_is_named(team, files, same):
    team.has("pytest", "2.0")
    packages = team.changes(at("1.0", files), at("2.0", files))
    assert packages.warnings == [f"the requirements differ, but both sides ran {same}"]
    assert not packages.changes


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("codec==2.0", "codec==3.0", "asks for codec==3.0, but codec 2.0 is installed"),
        (
            {"requirements-ml.txt": "codec==2.0\nabsent"},
            {"requirements-ml.txt": "codec==3.0\nabsent"},
            "requirements-ml.txt now asks",
        ),
        ("codec==2.0", "codec==3.0; os_name ~= 'a'", "now asks"),
        ({"uv.lock": "? codec 1.0"}, {"uv.lock": "? codec 2.0"}, "cannot be read"),
        ("codec==1.0", "codec==3.0", "install the working tree's requirements"),
        (
            {"uv.lock": uv_lock(("codec", "2.0")), "requirements.txt": "codec==2.0"},
            {"uv.lock": uv_lock(("codec", "3.0"))},
            "uv.lock now asks for codec==3.0",
        ),
        (
            "codec==2.0",
            "codec @ git+https://u:hunter2@localhost/c@v3",
            "^(?!.*hunter2).*now asks",
        ),
        (
            "codec==0.1",
            "codec==2.0",
            "not install the base's codec==0.1 .*--throughput-base-python",
        ),
        (
            f"codec==1.0 --hash=sha256:{'0' * 64}",
            "codec==2.0",
            "could not install .*(HASHES|sha256)",
        ),
        ("git+https://localhost/c@v1", "git+https://localhost/c@v2", "NAME @ URL"),
        ({"uv.lock": uv_lock()}, {"uv.lock": "<<<<<<< HEAD"}, "uv.lock .* cannot be read"),
        (
            {"environment.yml": "- a::codec=1"},
            {"environment.yml": "- a::codec=2"},
            "codec, and conda",
        ),
    ],
)
def test_what_would_go_unmeasured_is_refused(team, before, after, message):
    with pytest.raises(PackagesError, match=message):
        team.changes(before, after)
    assert not list(team.cache.glob("*"))


def test_the_base_gets_what_it_needs_and_today_lacks(team):
    wheel(team.wheels, "codec", "1.0", requires=["core==1.0", "helper", "shared", "absent"])
    team.has("codec", "2.0", requires=["absent>1"])
    team.has("core", "2.0")
    team.has("shared", "5.0", requires=["speedup; extra == 'fast'"])
    for name in ("core", "helper", "dropped", "speedup"):
        wheel(team.wheels, name, "1.0")
    wheel(team.wheels, "helper", "1.5")
    before = {
        "requirements.txt": "codec==1.0\ndropped\nshared[fast]",
        "constraints.txt": "helper==1",
    }
    packages = team.changes(before, "codec==2.0\nshared")
    assert summary(packages) == (
        f"{BUMP}, core 1.0 -> 2.0, dropped 1.0 -> removed, helper 1.0 -> removed, "
        "speedup 1.0 -> removed"
    )


def test_the_files_own_index_and_hashes_under_todays_constraints(team, monkeypatch):
    digest = hashlib.sha256(team.old.read_bytes()).hexdigest()
    (team.tree / "vendor").mkdir()
    shutil.move(team.old, team.tree / "vendor")
    monkeypatch.setenv("PIP_CONSTRAINT", "requirements.txt")
    before = f"--no-index\n-f vendor\ncodec==1.0 \\\n  --hash=sha256:{digest}\n"
    assert summary(team.changes(before, "codec==2.0")) == BUMP


def test_a_pin_to_a_commit(team):
    backend = f"""
        import shutil
        def build_wheel(folder, *_, **__):
            return shutil.copy({str(team.old)!r}, folder).rpartition("/")[2]
    """
    project = '[build-system]\nrequires = []\nbuild-backend = "make"\nbackend-path = ["."]'
    library = team.folder / "library"
    pinned = commit(library, {"make.py": backend, "pyproject.toml": project})
    packages = team.changes(f"codec @ git+file://localhost{library}@{pinned}", "codec==2.0")
    assert summary(packages) == f"codec 1.0 ({pinned[:7]}) -> 2.0"


def test_requirements_in_a_submodule(team):
    library = team.folder / "library"
    commit(library, {"needs.txt": "codec==1.0"})
    commit(team.tree, {})
    git(team.tree, "submodule", "add", "-q", library.as_uri(), "library")
    commit(team.tree, {"requirements.txt": "-r library/needs.txt"})
    commit(team.tree / "library", {"needs.txt": "codec==2.0"})
    commit(team.tree, {})
    assert summary(team.packages()) == BUMP


@pytest.mark.parametrize("has_pip", [True, False])
def test_uv_installs_for_an_environment_that_it_made(team, monkeypatch, has_pip):
    uv = shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent)
    if not uv:
        pytest.skip("needs uv")
    monkeypatch.setenv("UV", uv)
    if has_pip:
        write(team.site, {"codec-2.0.dist-info/INSTALLER": "uv"})
    else:
        shutil.rmtree(team.site / "pip-23.0.dist-info", ignore_errors=True)
    assert summary(team.changes("codec==1.0", "codec==2.0")) == BUMP
    assert next(team.cache.rglob("INSTALLER")).read_text() == "uv"
    assert list(team.cache.rglob("codec*.pyc"))


def test_our_pip_installs_for_an_environment_with_no_installer(team, monkeypatch):
    if not importlib.util.find_spec("pip"):
        pytest.skip("needs pip")
    shutil.rmtree(team.site / "pip-23.0.dist-info")
    (team.site / "pip").unlink()
    write(team.folder, {"programs/git": Path(shutil.which("git"))})
    monkeypatch.setenv("PATH", str(team.folder / "programs"))
    monkeypatch.delenv("UV", raising=False)
    assert summary(team.changes("codec==1.0", "codec==2.0")) == BUMP


WHAT_IS_IMPORTED = """
    import multiprocessing, subprocess, sys
    from importlib.metadata import version

    def versions():
        import codec, space.part, space.other, regular.part, regular.other
        modules = codec, space.part, regular.part, space.other, regular.other
        return *(module.VERSION for module in modules), version("codec")

    if __name__ == "__main__":
        print(*versions())
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(*pool.apply(versions), flush=True)
        subprocess.run([sys.executable, "-c", "import program; print(*program.versions())"], env={})
"""


def test_the_base_and_its_children_import_its_versions(team):
    def module(version):
        return f"VERSION = {version!r}"

    for make, version in ((lambda *given: wheel(team.wheels, *given), "1.0"), (team.has, "2.0")):
        make("parts", version, {f"{top}/part.py": module(version) for top in ("space", "regular")})
    others = {"space/other.py": module("7"), "regular/other.py": module("7")}
    team.has("others", "7", {**others, "regular/__init__.py": "", "early.pth": "import codec"})
    packages = team.changes("codec==1.0\nparts==1.0", "codec==2.0\nparts==2.0")
    expected = ["1.0", "1.0", "1.0", "7", "7", "1.0"]
    assert team.output_in_base(packages, WHAT_IS_IMPORTED) == expected * 3


def test_a_profile_names_the_bases_version_as_it_does_todays(team):
    packages = team.changes("codec==1.0", "codec==2.0")
    (file,) = team.output_in_base(packages, "import codec; print(codec.__file__)")
    files = SourceFiles(team.tree)
    assert files.name(file) == "codec.py" and not files.is_own("codec", file)


def test_a_base_that_reaches_todays_version_is_noticed(team):
    program = f"""
        import sys
        sys.path.insert(0, {str(team.site)!r})
        import codec
        from pytest_s3throughput.against import base_imports
        print(*base_imports.watch.strays())
    """
    said = team.output_in_base(team.changes("codec==1.0", "codec==2.0"), program)
    assert said == f"codec was imported from {team.site}/codec.py".split()


def test_the_cache_is_shared_repaired_and_cleaned(team, capsys):
    commit(team.tree, {"requirements.txt": "codec==1.0"})
    commit(team.tree, {"requirements.txt": "codec==2.0"})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: team.packages(), range(3)))
    (module,) = {run.links["codec.py"] for run in runs}
    module.unlink()
    runs.append(team.packages())
    team.old.unlink()
    runs.append(team.packages())
    assert "1.0" in module.read_text() and len(os.listdir(team.cache)) == 1

    clean = ["clean", "--delete", f"--s3-data-dir={team.cache.parent}"]
    assert main(clean) == 0
    assert "in use by a running comparison" in capsys.readouterr().out and module.exists()
    for run in runs:
        run.release()
    assert main(clean) == 0
    assert "for a base revision: codec 1.0" in capsys.readouterr().out
    assert not os.listdir(team.cache)
