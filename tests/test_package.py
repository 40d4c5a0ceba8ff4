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


def test_the_package_imports_before_mxnet_and_without_pyplot():
    program = "import gluon_cdopt, mxnet, sys; print(mxnet.__version__, 'matplotlib.pyplot' in sys.modules)"
    assert run_python("-c", program).split() == ["1.9.1", "False"]


# Prints what stock blocks compute, from the operators of a graph to the last bit of a weight.
TRAIN_STOCK_BLOCKS = """
import numpy
vars(numpy).setdefault("bool", bool)  # MXNet needs this on Python 3.12.
import mxnet as mx
from mxnet.gluon import nn, rnn
for options in {"active": False}, {"static_alloc": True}:
    mx.random.seed(0)
    net = nn.HybridSequential()
    net.add(nn.Embedding(5, 4), nn.Conv1D(3, 2), nn.BatchNorm(), rnn.GRU(3), nn.Dense(2, "tanh"))
    net.initialize()
    net.hybridize(**options)
    trainer = mx.gluon.Trainer(net.collect_params(), "adam")
    for batch in 2, 40:
        with mx.autograd.record():
            loss = net(mx.nd.random.randint(0, 5, (batch, 3)).astype("float32")) ** 2
        loss.backward()
        trainer.step(batch)
    print(net, [(p.name, type(p), p.data().asnumpy().tobytes()) for p in net.collect_params().values()])
print(net._cached_graph[1].tojson())
"""


def test_using_the_package_changes_nothing_that_stock_blocks_compute():
    ours = "import gluon_cdopt; gluon_cdopt.CenteredLayer(prefix='')"
    assert run_python("-c", ours + TRAIN_STOCK_BLOCKS) == run_python("-c", TRAIN_STOCK_BLOCKS)


@pytest.mark.skipif(not ANY_ORDER, reason="from Python 3.12 on, MXNet imports only after gluon_cdopt")
@pytest.mark.parametrize("set_mode", ["pass", "mx.npx.set_np()"])
def test_importing_keeps_the_array_mode_and_the_random_streams(set_mode):
    before = f"import mxnet as mx, numpy; {set_mode}; mx.random.seed(0); numpy.random.seed(0)"
    with_package = run_python("-c", f"{before}; import gluon_cdopt; {AFTER_IMPORT}")
    assert with_package == run_python("-c", f"{before}; {AFTER_IMPORT}")


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "ManifoldWarning" not in done.stderr, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_beside_an_installed_package(source, tmp_path):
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

    printed = run(sys.executable, "quickstart.py", cwd=elsewhere)
    figures = dict(re.findall(r"(accuracy|weight|outputs): ([\d.e+-]+)", printed))
    assert float(figures["accuracy"]) >= 97
    assert float(figures["weight"]) <= 1e-5
    assert float(figures["outputs"]) <= 1e-6
    assert (elsewhere / "quickstart-output/training.png").stat().st_size > 0
