"""Local differential privacy: randomize sensitive values, and estimate from the randomized reports."""

from evenhand.dataset.randomized_columns import SUFFIX
from evenhand.privacy.mechanisms.mechanism import Mechanism, RandomizedResponse
from evenhand.privacy.mechanisms.noise import GaussianNoise, LaplaceNoise, UniformNoise
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.privacy.mechanisms.subsets import SubsetResponse
from evenhand.privacy.reconstruction.distribution import Reconstruction, reconstruct
from evenhand.privacy.reconstruction.likelihood import maximum_likelihood

__all__ = [
    "SUFFIX",
    "GaussianNoise",
    "LaplaceNoise",
    "Mechanism",
    "RandomizedResponse",
    "Reconstruction",
    "Scheme",
    "SubsetResponse",
    "UniformNoise",
    "maximum_likelihood",
    "reconstruct",
]
