"""The parts that families build their layers from. A part names its weights, and `load` turns it into a function."""

from tokenloom.models.layers.attention import SelfAttention
from tokenloom.models.layers.experts import ExpertWeights, MixtureOfExperts, Router
from tokenloom.models.layers.layer import Layer, ParallelLayer, PostNorm, Sum
from tokenloom.models.layers.mlp import Mlp
from tokenloom.models.layers.recurrent import CausalConv1d, GatedDeltaNet, ShortConvolution

__all__ = [
    "CausalConv1d",
    "ExpertWeights",
    "GatedDeltaNet",
    "Layer",
    "MixtureOfExperts",
    "Mlp",
    "ParallelLayer",
    "PostNorm",
    "Router",
    "SelfAttention",
    "ShortConvolution",
    "Sum",
]
