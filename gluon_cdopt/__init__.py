"""Manifold-constrained layers and training for MXNet Gluon, by constraint dissolving."""

from . import _compat, _released, authoring, geometry, lipschitz, manifolds, maps, plot, transfers  # noqa: F401  (_compat must run before MXNet is imported)
from .errors import InfeasibleWeightError, ManifoldWarning
from .export import export_onnx
from .manifolds import check_manifold
from .maps.attaching import parametrize, unparametrize
from .maps.loading import load_adapter
from .network import (
    constrain,
    effective_weight,
    feasibility_report,
    freeze,
    get_quad_penalty,
    project,
    raw_weight,
    unconstrain,
)
from .nn.basic import CenteredLayer, MyDense, TensorReduction
from .nn.bilinear import ManifoldBiaffine, ManifoldBilinear
from .nn.conv import (
    ManifoldConv1D,
    ManifoldConv1DTranspose,
    ManifoldConv2D,
    ManifoldConv2DTranspose,
    ManifoldConv3D,
    ManifoldConv3DTranspose,
)
from .nn.dense import ManifoldDense, ManifoldEmbedding
from .nn.fourier import HalfFourier
from .nn.modrelu import ModReLU
from .nn.rnn import ManifoldGRU, ManifoldGRUCell, ManifoldLSTM, ManifoldLSTMCell, ManifoldRNN, ManifoldRNNCell
from .problem import Problem
from .training.muon import Muon
from .training.trainer import ManifoldTrainer

__all__ = [
    "CenteredLayer",
    "HalfFourier",
    "InfeasibleWeightError",
    "ManifoldBiaffine",
    "ManifoldBilinear",
    "ManifoldConv1D",
    "ManifoldConv1DTranspose",
    "ManifoldConv2D",
    "ManifoldConv2DTranspose",
    "ManifoldConv3D",
    "ManifoldConv3DTranspose",
    "ManifoldDense",
    "ManifoldEmbedding",
    "ManifoldGRU",
    "ManifoldGRUCell",
    "ManifoldLSTM",
    "ManifoldLSTMCell",
    "ManifoldRNN",
    "ManifoldRNNCell",
    "ManifoldTrainer",
    "ManifoldWarning",
    "ModReLU",
    "Muon",
    "MyDense",
    "Problem",
    "TensorReduction",
    "authoring",
    "check_manifold",
    "constrain",
    "effective_weight",
    "export_onnx",
    "feasibility_report",
    "freeze",
    "geometry",
    "get_quad_penalty",
    "lipschitz",
    "load_adapter",
    "manifolds",
    "maps",
    "parametrize",
    "plot",
    "project",
    "raw_weight",
    "transfers",
    "unconstrain",
    "unparametrize",
]
