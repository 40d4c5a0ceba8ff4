"""Importing and installing the package, and the main job from an installed copy."""

import re
import shutil
import subprocess
import sys
import zipfile

from tests.support import ROOT, run_python

import pytest

AFTER_IMPORT = "print(mx.npx.is_np_array(), mx.nd.random.uniform().asscalar(), numpy.random.rand())"
ANY_ORDER = sys.version_info < (3, 12)


def test_mxnet_imports_after_the_package():
    assert run_python("-c", "import gluon_cdopt, mxnet; print(mxnet.__version__)").strip() == "1.9.1"


@pytest.mark.skipif(not ANY_ORDER, reason="from Python 3.12 on, MXNet imports only after gluon_cdopt")
@pytest.mark.parametrize("set_mode", ["pass", "mx.npx.set_np()"])
def test_importing_keeps_the_array_mode_and_the_random_streams(set_mode):
    before = f"import mxnet as mx, numpy; {set_mode}; mx.random.seed(0); numpy.random.seed(0)"
    with_package = run_python("-c", f"{before}; import gluon_cdopt; {AFTER_IMPORT}")
    assert with_package == run_python("-c", f"{before}; {AFTER_IMPORT}")


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("source", "flags"), [("wheel", []), ("git", ["--penalty"])])
def test_the_quickstart_beside_an_installed_package(source, flags, tmp_path):
    project, elsewhere, pip = tmp_path / "project", tmp_path / "elsewhere", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT / "gluon_cdopt", project / "gluon_cdopt", ignore=shutil.ignore_patterns("*.pyc"))
    for name in "setup.cfg", "setup.py", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, project)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *offline, project, cwd=tmp_path)
        (requirement,) = tmp_path.glob("gluon_cdopt-*.whl")
        assert "gluon_cdopt/py.typed" in zipfile.ZipFile(requirement).namelist()
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Release"]:
            run(*git, *arguments, cwd=project)
        requirement = f"git+{project.as_uri()}"
    # A script's own folder comes first on the path, so it finds this copy and not the checkout.
    run(*pip, "install", *offline, "--target", elsewhere, requirement, cwd=tmp_path)
    shutil.copy(ROOT / "tutorials/quickstart.py", elsewhere)
    assert str(elsewhere) in run(sys.executable, "-c", "import gluon_cdopt as g; print(g)", cwd=elsewhere)

    printed = run(sys.executable, "quickstart.py", *flags, cwd=elsewhere)
    figures = dict(re.findall(r"(accuracy|weight|outputs): ([\d.e+-]+)", printed))
    assert float(figures["accuracy"]) >= 97
    assert float(figures["weight"]) <= 1e-5
    assert float(figures["outputs"]) <= 1e-6
    assert (elsewhere / "quickstart-output/training.png").stat().st_size > 0
