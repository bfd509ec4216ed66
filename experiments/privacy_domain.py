"""El-Zeweidy's five attributes and eight classes, with three priors that substitute for his Figure 5."""

import numpy as np

from evenhand.privacy import GaussianNoise, Scheme, UniformNoise

SIZES = (2, 3, 4, 5, 6)
PRIORS = {"a": "independent, uniform", "b": "independent, halving", "c": "correlated"}
NOISES = {"Gaussian": GaussianNoise, "uniform": UniformNoise}


def classify_records(records):
    """Apply Table 2, interpreted so that every record has exactly one class."""
    return 1 + 4 * (records[:, 2] > 2) + 2 * (records[:, 3] >= 2) + (records[:, 4] > 3)


def make_joint_prior(name):
    """Return the probability of each of the 720 records."""
    if name == "c":  # each attribute is set by one shared uniform variable with probability 0.9
        latent = (np.arange(60) + 0.5) / 60
        components = [[0.9 * (np.arange(k) == int(k * u)) + 0.1 / k for k in SIZES] for u in latent]
    else:
        components = [[(1.0 if name == "a" else 0.5) ** np.arange(k) for k in SIZES]]
    joint = sum(np.einsum("a,b,c,d,e->abcde", *component) for component in components)
    return joint / joint.sum()


def compute_marginal(joint, axis):
    return joint.sum(axis=tuple(other for other in range(joint.ndim) if other != axis))


def make_paper_scheme(joint, noise, ratio_db, **options):
    return Scheme(
        {
            f"A{axis + 1}": NOISES[noise](
                range(size), ratio_db=ratio_db, prior=compute_marginal(joint, axis), **options
            )
            for axis, size in enumerate(SIZES)
        }
    )


def draw_records(joint, row_count, rng):
    return np.column_stack(np.unravel_index(rng.choice(joint.size, row_count, p=joint.ravel()), joint.shape))
