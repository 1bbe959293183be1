"""The base's processes run the base's code, however the working tree was made importable."""

import json
import os
import shutil
import site
import subprocess
import sys
import textwrap
import types
import venv
from pathlib import Path

import pytest

import pytest_s3throughput
from pytest_s3throughput.against.checkout import check_out, resolve
from pytest_s3throughput.against.redirect import environment, moved, outdated, strays

from ..support.repositories import commit, untouched, write

pytestmark = pytest.mark.slow

BASE = 'SIDE = "base"\n'
CANDIDATE = 'SIDE = "candidate"\n'
MODULES = "shop/__init__.py", "shop/load.py", "space/part/__init__.py", "single.py"
CHECK = """
import importlib.util, shop.gone, shop.load, single, space.part
from pytest_s3throughput.against.redirect import strays
assert {m.SIDE for m in (shop, shop.gone, shop.load, single, space.part)} == {"base"}
assert not any(map(importlib.util.find_spec, ("shop.new", "fresh")))
assert strays() == []
"""


class Project:
    """A src layout with a virtual environment inside, and a checkout of its first commit."""

    def __init__(self, folder):
        self.folder = folder
        self.tree = folder / "the tree"
        self.base = folder / "base"
        self.python = self.tree / ".venv/bin/python"
        self.site = self.tree / ".venv/lib/python{}.{}/site-packages".format(*sys.version_info)
        self.src = self.tree / "src"
        first = {f"src/{name}": BASE for name in (*MODULES, "shop/gone.py", "old/__init__.py")}
        first |= {
            ".gitignore": ".venv\nbuild\n_version.py\n*.bin\n*.egg-info\n__pycache__\n",
            "pytest_s3throughput/__init__.py": "raise RuntimeError('not the pinned copy')",
            "script.py": "print('base')",
            "test_it.py": f"def test_it():{textwrap.indent(CHECK, '    ')}",
        }
        commit(self.tree, first)
        second = (*MODULES, "shop/new.py", "fresh/__init__.py")
        write(self.src, dict.fromkeys(second, CANDIDATE) | {"shop/gone.py": None})
        shutil.rmtree(self.src / "old")
        write(self.tree, {"script.py": "print('candidate')", "src/fresh/table.bin": ""})
        venv.create(self.tree / ".venv", symlinks=True)

    def run(self, *arguments, **variables):
        usual = {"PATH": os.environ["PATH"], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        with untouched(self.tree):
            if not self.base.exists():
                check_out(resolve("HEAD", self.tree), self.base)
            variables = environment(self.tree, self.base, self.folder, usual | variables)
            done = subprocess.run(
                [self.python, *arguments],
                env=variables,
                cwd=self.base,
                capture_output=True,
                text=True,
                timeout=60,
            )
        assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
        return done.stdout.strip()

    def code(self, source, **variables):
        return self.run("-c", textwrap.dedent(source), **variables)

    def install_editable(self):
        write(self.site, {"shop.pth": str(self.src)})

    def install_copy(self, record=True):
        shutil.copytree(self.src, self.site, dirs_exist_ok=True)
        if record:
            rows = "".join(f"{path.relative_to(self.src)},,\n" for path in self.src.rglob("*.py"))
            origin = json.dumps({"url": self.tree.as_uri(), "dir_info": {}})
            write(self.site / "shop-1.dist-info", {"RECORD": rows, "direct_url.json": origin})

    def add_pytest(self):
        write(self.site, {"tools.pth": "\n".join(site.getsitepackages())})


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_pythonpath(project, monkeypatch):
    write(project.folder, {"alias": project.tree, "beside/helper.py": ""})
    monkeypatch.chdir(project.tree)
    for entry in (project.src, "src", project.folder / "alias/src", "../the tree/src"):
        project.code(f"{CHECK}import helper, old", PYTHONPATH=f"{entry}:../beside")


def test_a_path_that_the_code_adds(project):
    project.code(f"import sys; sys.path.insert(0, {str(project.src)!r}){CHECK}")
    project.code(f"import os; os.chdir({str(project.src)!r}){CHECK}")


def test_an_editable_install_keeps_its_environment_metadata_and_generated_files(project):
    project.install_editable()
    write(project.site, {"library.py": "", "sitecustomize.py": "RAN = True"})
    write(project.src, {"shop/_version.py": "", "shop.egg-info/PKG-INFO": "Name: shop\nVersion: 7"})
    extra = "import library, shop._version, sitecustomize, importlib.metadata as m"
    check = f"{extra}{CHECK}print(sitecustomize.RAN, m.version('shop'))"
    assert project.code(check) == "True 7"


def test_an_editable_finder(project):
    finder = f"""
        import os, sys
        from importlib.util import spec_from_file_location

        class Finder:
            @classmethod
            def find_spec(cls, name, path=None, target=None):
                stem = os.path.join({str(project.src)!r}, *name.split("."))
                for file in (stem + "/__init__.py", stem + ".py"):
                    if os.path.exists(file):
                        return spec_from_file_location(name, file)

        sys.meta_path.insert(0, Finder)
    """
    write(project.site, {"finder.py": finder, "shop.pth": "import finder", "space/other.py": ""})
    project.code(CHECK)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_tree_of_links(project, link):
    links = project.tree / "build/__editable__.shop-1-py3-none-any"
    shutil.copytree(project.src, links, copy_function=link)
    write(project.site, {"shop.pth": str(links)})
    project.code(CHECK)


@pytest.mark.parametrize("record", [True, False], ids=["from the folder", "from a wheel"])
def test_an_installed_copy(project, record):
    project.install_copy(record)
    write(project.site, {"space/other.py": "", "shop/built.py": ""})
    write(project.site, {"pytest_s3throughput/__init__.py": "raise RuntimeError('another')"})
    if record:
        write(project.src, dict.fromkeys(MODULES, "edited = 'since'"))
    project.code(f"import old, shop.built, space.other{CHECK}")


def test_the_candidate_learns_that_its_installed_copy_is_old(project, monkeypatch):
    project.install_copy()
    monkeypatch.syspath_prepend(project.site)
    monkeypatch.setitem(sys.modules, "single", module := types.ModuleType("single"))
    module.__file__ = str(project.site / "single.py")
    assert outdated(project.tree) == []
    write(project.src, {"single.py": "edited = 'since'"})
    (line,) = outdated(project.tree)
    assert line.endswith(f"differs from {project.src}/single.py")


def test_a_copy_from_a_wheel_is_known_by_one_unchanged_file(project):
    project.install_copy(record=False)
    write(project.src, dict.fromkeys(["shop/__init__.py", "shop/load.py"], "edited = 'since'"))
    assert project.code("import shop.load; print(shop.load.SIDE)") == "base"


def test_a_package_that_the_build_renamed(project):
    shutil.copytree(project.src / "shop", project.site / "store")
    origin = json.dumps({"url": project.tree.as_uri(), "dir_info": {}})
    metadata = {"RECORD": "store/__init__.py,,\n", "direct_url.json": origin}
    write(project.site / "store-1.dist-info", metadata)
    assert project.code("import store.load; print(store.load.SIDE)") == "base"


def test_a_copy_in_an_ignored_folder(project):
    shutil.copytree(project.src, project.tree / "packages.bin")
    project.code(CHECK, PYTHONPATH="packages.bin")
    project.code(CHECK, PYTHONPATH=str(project.tree / "packages.bin"))


def test_a_library_with_a_name_from_the_tree_is_left_alone(project):
    write(project.site, {"shop/__init__.py": "SIDE = 'library'"})
    assert project.code("import shop; print(shop.SIDE)") == "library"


def test_pytest_with_its_own_hook_and_an_early_plugin(project):
    project.add_pytest()
    project.install_copy()
    plugin = {"entry_points.txt": "[pytest11]\nshop = shop.load", "METADATA": "Name: shop"}
    write(project.site / "shop-1.dist-info", plugin)
    options = "-q", "-Werror", "-pshop", "-ps3throughput"
    assert "1 passed" in project.run("-m", "pytest", *options)


def test_pytest_with_its_pythonpath_setting(project):
    project.add_pytest()
    assert "1 passed" in project.run("-m", "pytest", "-q", "-o", f"pythonpath='{project.src}'")


def test_workers_and_children(project):
    project.install_editable()
    source = f"""
        import multiprocessing, os, runpy, subprocess, sys

        check, script = {CHECK!r}, {str(project.tree / "script.py")!r}
        os.environ["PYTHONPATH"] = "elsewhere"
        for method in ("fork", "spawn", "forkserver"):
            worker = multiprocessing.get_context(method).Process(target=exec, args=(check, {{}}))
            worker.start(), worker.join()
            assert worker.exitcode == 0
        subprocess.run([sys.executable, "-c", check], env={{}}, check=True)
        del os.environ["PYTHONPATH"]
        subprocess.run([sys.executable, "-u", script, "argument"], check=True)
        runpy.run_path(script)
    """
    assert project.code(source).split() == ["base", "base"]


def test_a_file_loaded_by_its_path_is_redirected_or_reported(project):
    path = str(project.src / "single.py")
    source = f"""
        import importlib.machinery, importlib.util, os
        from pytest_s3throughput.against.redirect import strays

        print(importlib.util.spec_from_file_location("named", {path!r}).origin, strays())
        if not os.fork():
            importlib.machinery.SourceFileLoader("forced", {path!r}).get_code("forced")
            os._exit(0)
        os.wait()
        print(*strays())
    """
    redirected, stray = project.code(source).splitlines()
    assert redirected == f"{project.base}/src/single.py []"
    assert stray == f"forced was imported from {path}"


def test_a_module_that_loads_before_the_redirect_is_reported(project):
    write(project.site, {"shop.pth": f"{project.src}\nimport single"})
    source = "from pytest_s3throughput.against.redirect import strays; print(*strays())"
    found = project.code(source)
    assert found == f"single was imported from {project.src}/single.py"


def test_a_process_without_the_redirect_says_so():
    (line,) = strays()
    assert "not redirected" in line


def test_our_package_is_the_callers_copy(project):
    source = "import pytest_s3throughput as ours; print(ours.__file__)"
    assert Path(project.code(source)).samefile(pytest_s3throughput.__file__)
    source = "from importlib.metadata import entry_points as e; print(*e(group='pytest11').names)"
    assert project.code(source) == "s3throughput"


def test_variables_follow_the_checkout_and_lose_the_users_repository(project):
    given = {"CONFIG": f"{project.tree}/script.py", "GIT_DIR": f"{project.tree}/.git"}
    source = "import os; print(os.environ['CONFIG'], 'GIT_DIR' in os.environ)"
    assert project.code(source, **given) == f"{project.base}/script.py False"


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("{tree}", "{base}"),
        ("{tree}/tests/test_a.py::test_b[x/y]", "{base}/tests/test_a.py::test_b[x/y]"),
        ("--rootdir={alias}/src", "--rootdir={base}/src"),
        ("-c{tree}/pytest.ini", "-c{base}/pytest.ini"),
        ("-q -c '{tree}/a b.ini' {tree}", "-q -c '{base}/a b.ini' {base}"),
        ("/usr/bin:{tree}/src:{alias}", "/usr/bin:{base}/src:{base}"),
        ("file://{tree}/src", "file://{base}/src"),
        ("{tree}-old/src {tree}2 /mnt{tree} x{tree} s3://bucket{tree} tests/a.py", None),
        ("{tree}/.venv/bin:{tree}/data/a.bin:{alias}/data/new", None),
        ("{tree}/../the tree-old", None),
        ("{tree} copy/src", None),
        ("{base}/src {base}/data/a.bin", None),
    ],
)
def test_moved(tmp_path, text, wanted):
    names = {"tree": tmp_path / "the tree", "base": tmp_path / "base", "alias": tmp_path / "alias"}
    tree = names["tree"]
    base = names["base"]
    write(tree, dict.fromkeys([".venv/pyvenv.cfg", "data/a.bin", "src/a.py"], ""))
    write(tmp_path, {"alias": tree, "base/data": tree / "data", "the tree-old/src": ""})
    write(tmp_path, {"the tree copy/src": ""})
    assert moved(text.format(**names), tree, base) == (wanted or text).format(**names)


BACKENDS = {
    "setuptools": ("setuptools", "setuptools.build_meta", ""),
    "setuptools finder": (
        "setuptools",
        "setuptools.build_meta",
        '[tool.setuptools]\npackages = ["shop"]\npackage-dir = {shop = "src/shop"}',
    ),
    "hatch": ("hatchling", "hatchling.build", ""),
    "hatch finder": ("hatchling", "hatchling.build", "[tool.hatch.build]\ndev-mode-exact = true"),
    "flit": ("flit_core", "flit_core.buildapi", ""),
    "poetry": ("poetry-core", "poetry.core.masonry.api", ""),
}


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        *((backend, "-e") for backend in BACKENDS),
        ("setuptools", "--config-settings=editable_mode=strict -e"),
        ("setuptools", ""),
        ("hatch", ""),
    ],
)
def test_real_installs(project, backend, options):
    settings = '[build-system]\nrequires = ["{}"]\nbuild-backend = "{}"\n{}\n'
    about = '[project]\nname = "shop"\nversion = "1"\ndescription = "A shop"'
    write(project.tree, {"pyproject.toml": settings.format(*BACKENDS[backend]) + about})
    pip = sys.executable, "-m", "pip", "--python", project.python, "install", "-q"
    subprocess.run([*pip, *options.split(), project.tree], check=True)
    source = "import importlib.util as u, shop.load as m;print(m.SIDE, not u.find_spec('shop.new'))"
    plain = subprocess.run([project.python, "-Bc", source], capture_output=True, text=True)
    assert plain.stdout.strip() == "candidate False"
    assert project.code(f"{source}; import shop.gone") == "base True"
