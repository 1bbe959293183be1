"""Finding the base revision and checking it out, in real repositories that must not change."""

import hashlib
import os
import re
import shlex
from pathlib import Path

import pytest

from pytest_s3throughput.against.checkout import check_out, resolve
from pytest_s3throughput.against.lending import Lineage
from pytest_s3throughput.results.errors import SettingError
from pytest_s3throughput.runtime.scratch import Scratch

from ..support.repositories import commit, contents, git, untouched, write

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))


@pytest.fixture
def tree(tmp_path):
    """On the branch `work`, one commit after `main`."""
    tree = tmp_path / "the tree"
    commit(tree, {"app/load.py": "base", "docs/a.md": "words"})
    git(tree, "checkout", "-qb", "work")
    commit(tree, {"app/load.py": "candidate"})
    return tree


@pytest.fixture
def checked_out(tmp_path):
    def checked_out(tree, ref="main", *others):
        into = tmp_path / f"base{len(os.listdir(tmp_path))}"
        with untouched(tree, *others):
            revision = resolve(ref, tree)
            return into, check_out(revision, into)

    return checked_out


def files(folder):
    found = contents(folder).items()
    return {n: c for n, c in found if c is not None and ".git" not in n.split("/")}


def clone(tree, *options):
    git(tree.parent, "clone", "-q", "--template=", *options, tree.as_uri(), "clone")
    return tree.parent / "clone"


def follow_advice(folder, error):
    """Runs the first git command that a message names."""
    assert "\n" not in str(error.value)
    git(folder, *shlex.split(re.search(r"`git ([^`]+)`", str(error.value))[1]))


def test_a_branch_gives_its_merge_base_and_a_commit_itself(tree):
    fork = git(tree, "rev-parse", "main")
    git(tree, "checkout", "-q", "main")
    later = commit(tree, {"later": ""})
    git(tree, "tag", "-am", "Release", "v1")
    git(tree, "update-ref", "refs/remotes/origin/main", later)
    git(tree, "checkout", "-q", "--detach", "work")
    wanted = {"main": fork, "origin/main": fork, "HEAD~1": fork, "v1": later, later[:9]: later}
    assert {ref: resolve(ref, tree / "app").commit for ref in wanted} == wanted
    assert resolve("main", tree / "app" / "load.py").root == tree
    assert resolve("origin/main", tree).label == f"origin/main ({fork[:7]})"
    assert resolve(later, tree).label == later[:7]


@pytest.mark.parametrize("ref", ["--output=x", "", "^main", "nothing", "main..work", "HEAD:app"])
def test_a_bad_ref_is_refused(tree, ref):
    with untouched(tree), pytest.raises(SettingError, match=r"no git revision|knows no commit"):
        resolve(ref, tree)


def test_each_missing_precondition_is_named(tree, tmp_path, monkeypatch):
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(SettingError, match="not in the working tree of a git repository"):
        resolve("main", empty)
    git(empty, "init", "-q")
    with pytest.raises(SettingError, match="no commit yet"):
        resolve("main", empty)
    git(tree, "checkout", "-q", "--orphan", "alone")
    commit(tree, {})
    with pytest.raises(SettingError, match="unrelated histories"):
        resolve("main", tree)
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    with pytest.raises(SettingError, match=r"dubious ownership.*--add safe\.directory"):
        resolve("main", tree)
    monkeypatch.setenv("PATH", str(empty))
    with pytest.raises(SettingError, match="install git"):
        resolve("main", tree)


@pytest.mark.parametrize(
    ("option", "ref"),
    [
        pytest.param("--single-branch", "origin/main", marks=pytest.mark.slow),
        ("--depth=1", "origin/main"),
        pytest.param("--depth=1", "HEAD~1", marks=pytest.mark.slow),
        ("--depth=1 --no-single-branch", "origin/main"),
    ],
)
def test_the_named_fetch_mends_an_incomplete_clone(tree, option, ref, checked_out):
    ours = clone(tree, *option.split())
    with untouched(ours), pytest.raises(SettingError, match="fetch-depth: 0") as error:
        resolve(ref, ours)
    follow_advice(ours, error)
    assert files(checked_out(ours, ref)[0])["app/load.py"] == b"base"


def test_a_remote_branch_is_suggested(tree):
    with pytest.raises(SettingError, match="did you mean origin/main"):
        resolve("main", clone(tree))


def test_a_partial_clone_is_never_fetched_into(tree, checked_out):
    git(tree, "config", "uploadpack.allowFilter", "true")
    ours = clone(tree, "--filter=blob:none")
    assert not Lineage(resolve("origin/main", ours)).former  # It is read before the checkout.
    with pytest.raises(SettingError, match=r"partial clone lacks the base's app/load\.py") as error:
        checked_out(ours, "origin/main")
    follow_advice(ours, error)
    assert files(checked_out(ours, "origin/main")[0])["app/load.py"] == b"base"


def test_a_sparse_checkout_stays_sparse(tree, checked_out):
    git(tree, "config", "uploadpack.allowFilter", "true")
    ours = clone(tree, "--filter=blob:none", "--sparse")
    git(ours, "sparse-checkout", "set", "--sparse-index", "app")
    git(ours, "diff", "--stat", "origin/main")
    assert files(checked_out(ours, "origin/main")[0]) == {"app/load.py": b"base"}


def test_every_kind_of_change_makes_a_candidate(tree):
    def is_same():
        with untouched(tree):
            return resolve("HEAD", tree).is_working_tree()

    write(tree, {"app/__pycache__/load.pyc": "", ".benchmarks/0001.json": ""})
    os.utime(tree / "app/load.py", (1, 1))
    assert is_same() and not resolve("main", tree).is_working_tree()
    write(tree, {"new.py": ""})
    assert not is_same()
    git(tree, "add", "new.py")
    assert not is_same()
    git(tree, "rm", "-qf", "new.py")
    write(tree, {"app/load.py": "edited"})
    assert not is_same()


def test_the_checkout_is_the_commit_whatever_the_repository_is_set_to(tree, checked_out, tmp_path):
    odd = {name: name for name in ("-n", "a b\tc", "é*[x]", ":(top)x", 'q"\nq', "caf\udce9")}
    odd = dict.fromkeys(odd, "odd")
    commit(tree, odd | {".gitattributes": "app export-ignore", "run.sh": ""})
    (tree / "run.sh").chmod(0o755)
    commit(tree, {})
    wanted = files(tree)
    git(tree, "update-index", "--split-index")
    write(tree, {"app/load.py": "stashed"})
    git(tree, "stash")
    write(tree, {"app/load.py": "edited", "-n": None})
    for name in ("post-checkout", "post-index-change", "watch"):
        write(tmp_path, {f"hooks/{name}": f"#!/bin/sh\ntouch '{tree}/ran'"})
        (tmp_path / "hooks" / name).chmod(0o755)
    settings = f"[core]\nhooksPath={tmp_path}/hooks\nfsmonitor={tmp_path}/hooks/watch\nsplitIndex\n"
    write(tmp_path, {"gitconfig": settings})
    base, warnings = checked_out(tree, "HEAD")
    assert files(base) == wanted and not warnings
    assert os.access(base / "run.sh", os.X_OK)
    assert git(base, "rev-parse", "HEAD") == git(tree, "rev-parse", "HEAD")
    assert not git(base, "status", "--porcelain")
    assert all(resolve("HEAD", tree).read(Path(name)) == b"odd" for name in odd)


def test_a_linked_worktree_inside_a_hook(tree, tmp_path, checked_out, monkeypatch):
    git(tree, "worktree", "add", "-q", "--detach", linked := tmp_path / "linked")
    monkeypatch.setenv("GIT_DIR", str(tree / ".git/worktrees/linked"))
    monkeypatch.setenv("GIT_INDEX_FILE", ".git/index")
    assert resolve("main", linked / "app").root == linked
    assert files(checked_out(linked, "main", tree)[0])["app/load.py"] == b"base"


def test_a_repository_that_only_variables_lead_to(tree, tmp_path, checked_out, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str((tree / ".git").rename(tmp_path / "store")))
    monkeypatch.setenv("GIT_WORK_TREE", str(tree))
    assert files(checked_out(tree, "main", tmp_path / "store")[0])["app/load.py"] == b"base"
    with untouched(tmp_path / "store"), Scratch("base", tree / "tmp") as folder:
        check_out(resolve("main", tree), folder / "base")


def test_data_is_lent_and_code_is_not(tree, checked_out):
    ignored = "data/ .env *.so _version.py __pycache__ *.egg-info build .mypy_cache .venv *.jpg"
    commit(tree, {".gitignore": "\n".join(ignored.split()), "app/fast.c": "1"})
    commit(tree, {"added.json": "", "app/fast.c": "2"})
    lent = ".env app/fast.so app/_version.py docs/b.jpg mixed/table.csv mixed/c.jpg build/libx.so"
    kept = (
        "app/__pycache__/load.pyc app.egg-info/PKG-INFO build/lib/app/load.py .mypy_cache/x "
        ".benchmarks/x app/new.py mixed/new.py conftest.py pytest.ini only/code.py"
    )
    folders = "data/a/1.bin photos/1.png photos/2.jpg .venv/pyvenv.cfg .venv/lib/x.py"
    write(tree, dict.fromkeys(f"{lent} {kept} {folders}".split(), ""))
    (tree / "output").mkdir()
    base, (warning,) = checked_out(tree, "HEAD~1")
    links = {name: tree / name for name in [*lent.split(), *folders.split()[:3], ".venv"]}
    assert {n: c for n, c in files(base).items() if isinstance(c, Path)} == links
    assert len(files(base)) == len(links) + 4 and (base / "output").is_dir()
    assert "app/fast.c changed" in warning and "app/fast.so" in warning
    assert not checked_out(tree, "HEAD")[1]
    assert all((base / name).exists() for name in ("app/load.py", "data/a"))
    assert not any((base / name).exists() for name in ("app/new.py", "added.json"))


def test_a_large_folder_is_one_link(tree, checked_out):
    write(tree, {f"photos/{number}.jpg": "" for number in range(5001)})
    base, _ = checked_out(tree)
    assert (base / "photos").readlink() == tree / "photos"


def test_a_compiled_python_module_that_changed_is_a_warning(tree, checked_out):
    write(tree, {"app/load.cpython-312-x86_64-linux-gnu.so": ""})
    (warning,) = checked_out(tree)[1]
    assert "app/load.py changed" in warning


def test_no_link_leads_to_the_candidate(tree, tmp_path, checked_out):
    write(tmp_path, {"alias": tree, "outside/x": "outside"})
    links = {"a": tree / "app", "b": tmp_path / "alias/app", "c": Path("../the tree/app")}
    commit(tree, links | {"d": Path("app"), "out": Path("../outside"), "was": tree / "docs"})
    write(tree, {"untracked": Path("app"), "was": None})
    write(tree, {"was/new.csv": ""})  # must not be written through the base's link
    (tmp_path / "deep").mkdir()
    with untouched(tree):
        check_out(resolve("HEAD", tree), base := tmp_path / "deep/base")
    for name in (*links, "d", "untracked"):
        assert (base / name).resolve() == base / "app"
    assert (base / "out/x").read_text() == "outside"


def test_the_scratch_folder_may_be_in_the_tree(tree):
    write(tree, {"tmp/data.bin": ""})
    with untouched(tree), Scratch("base", tree / "tmp") as folder:
        check_out(resolve("main", tree), folder / "base")
        assert files(folder / "base").keys() == {"app/load.py", "docs/a.md", "tmp/data.bin"}


def test_filters_are_served_from_this_machine(tree, checked_out):
    def pointer(text):
        oid = hashlib.sha256(text.encode()).hexdigest()
        return f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(text)}\n"

    git(tree, "config", "filter.upper.clean", "tr A-Z a-z")
    git(tree, "config", "filter.upper.smudge", "tr a-z A-Z")
    stored = {f"{name}.bin": pointer(name) for name in ("same", "stored", "absent")}
    write(tree, {"a.up": "SECRET"})
    os.utime(tree / "a.up", (1, 1))
    commit(tree, stored | {".gitattributes": "*.bin filter=lfs\n*.up filter=upper"})
    oid = hashlib.sha256(b"stored").hexdigest()
    write(tree, {f".git/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}": "stored"})
    write(tree, {"same.bin": "same", "stored.bin": "other", "absent.bin": "other"})
    settings = f"[filter \"lfs\"]\nrequired\nprocess=touch '{tree}/ran'\n"
    write(tree.parent, {"gitconfig": settings})
    base, (warning,) = checked_out(tree, "HEAD")
    found = [files(base)[name] for name in ("same.bin", "stored.bin", "a.up")]
    assert found == [b"same", b"stored", b"SECRET"]
    assert "absent.bin" in warning and "git lfs fetch" in warning


def test_submodules_are_at_the_commits_that_the_base_pins(tree, tmp_path, checked_out):
    commit(inner := tmp_path / "inner", {"inner.py": "base"})
    commit(outer := tmp_path / "outer", {"outer.py": "base"})
    git(outer, "submodule", "add", "-q", inner.as_uri(), "inner")
    commit(outer, {})
    for name, origin in {"outer": outer, "unused": inner, "removed": inner}.items():
        git(tree, "submodule", "add", "-q", origin.as_uri(), name)
    git(tree, "submodule", "update", "-q", "--init", "--recursive")
    commit(tree, {})
    git(tree, "submodule", "deinit", "-q", "unused")
    git(tree, "rm", "-q", "removed")
    commit(tree / "outer/inner", {"inner.py": "candidate", "new.py": ""})
    commit(tree / "outer", {"outer.py": "candidate"})
    write(tree, {"outer/data.csv": ""})
    base, warnings = checked_out(tree, "HEAD")
    for name in ("outer/outer.py", "outer/inner/inner.py", "removed/inner.py"):
        assert (base / name).read_text() == "base"
    assert not warnings and not os.listdir(base / "unused") and (base / "outer/data.csv").exists()
    assert not (base / "outer/inner/new.py").exists()

    unseen = commit(outer, {"outer.py": "unseen"})
    git(tree, "update-index", "--cacheinfo", f"160000,{unseen},outer")
    git(tree, "commit", "-qm", "Pin")
    with pytest.raises(SettingError, match="submodule") as error:
        checked_out(tree, "HEAD")
    follow_advice(tree, error)
    assert (checked_out(tree, "HEAD")[0] / "outer/outer.py").read_text() == "unseen"


def test_git_describes_the_checkout_of_a_shallow_clone(tree, checked_out):
    git(tree, "tag", "-am", "Release", "v1")
    commit(tree, {"later": ""})
    base, _ = checked_out(clone(tree, "--depth=2"), "HEAD~1")
    assert git(base, "describe") == "v1"
    assert git(base, "rev-list", "--count", "HEAD") == "1"


def test_a_repository_with_sha256_hashes(tmp_path, checked_out):
    git(tmp_path, "init", "-q", "--object-format=sha256", "new")
    commit(tmp_path / "new", {"a": "base"})
    assert files(checked_out(tmp_path / "new", "HEAD")[0]) == {"a": b"base"}
