"""The parts that families build their layers from. A part names its weights, and `load` turns it into a function."""

from tokenloom.models.layers.attention import SelfAttention
from tokenloom.models.layers.experts import ExpertWeights, LatentExperts, MixtureOfExperts, Router
from tokenloom.models.layers.latent import MultiHeadLatentAttention
from tokenloom.models.layers.layer import Layer, ParallelLayer, PostNorm, Sum
from tokenloom.models.layers.mlp import Mlp
from tokenloom.models.layers.prediction import PredictionHead
from tokenloom.models.layers.recurrent import CausalConv1d, GatedDeltaNet, Mamba2, ShortConvolution

__all__ = [
    "CausalConv1d",
    "ExpertWeights",
    "GatedDeltaNet",
    "LatentExperts",
    "Layer",
    "Mamba2",
    "MixtureOfExperts",
    "Mlp",
    "MultiHeadLatentAttention",
    "ParallelLayer",
    "PostNorm",
    "PredictionHead",
    "Router",
    "SelfAttention",
    "ShortConvolution",
    "Sum",
]
