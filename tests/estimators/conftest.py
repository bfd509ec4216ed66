from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sklearn


def sample_people(rows, seed):
    rng = np.random.default_rng(seed)
    sex, race = rng.choice(["F", "M"], rows), rng.choice(["A", "B", "C"], rows, p=[0.5, 0.3, 0.2])
    skill = rng.normal(0.6 * (sex == "M") + 0.3 * (race == "A") - 0.45)
    X = pd.DataFrame(
        {"skill": skill, "hours": rng.normal(2.0 * (sex == "M")), "noise": rng.normal(size=rows)}
    )
    y = (rng.logistic(2 * skill) > 0).astype(int)
    return SimpleNamespace(X=X, y=y, sex=sex, race=race, both=pd.DataFrame({"sex": sex, "race": race}))


@pytest.fixture(scope="session")
def training_sample():
    return sample_people(12_000, seed=0)


@pytest.fixture(scope="session")
def population():
    return sample_people(60_000, seed=1)


@pytest.fixture(scope="session")
def small_sample():
    return sample_people(1_500, seed=2)


@pytest.fixture(scope="session")
def compute_gap():
    return lambda decisions, deprived: decisions[~deprived].mean() - decisions[deprived].mean()


@pytest.fixture
def metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield
