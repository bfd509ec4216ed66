"""The fairness paper's two data sets, loaded from the published files, and its four classifiers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from experiments.datasets import DATA

ADULT_COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation"),
    *("relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week", "country", "income"),
]


@dataclass
class Study:
    """A data set. `X` has the numeric columns, then categorical codes with the cardinalities `categories`."""

    name: str
    X: np.ndarray
    categories: list[int]
    y: np.ndarray
    groups: dict[str, np.ndarray]  # masks of deprived groups; the first is the paper's main one
    ccp_alpha: float

    @property
    def deprived(self) -> np.ndarray:
        return next(iter(self.groups.values()))

    @cached_property
    def folds(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(StratifiedKFold(10, shuffle=True, random_state=0).split(self.X, self.y))

    @cached_property
    def models(self) -> dict:
        numeric_count = self.X.shape[1] - len(self.categories)

        def build_pipeline(scaler, classifier):
            encoder = make_column_transformer(
                (scaler, slice(numeric_count)),
                remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            )
            return make_pipeline(SimpleImputer(), encoder, classifier)

        tree = DecisionTreeClassifier(criterion="entropy", ccp_alpha=self.ccp_alpha, random_state=0)
        return {
            "LR": build_pipeline(StandardScaler(), LogisticRegression(solver="newton-cholesky")),
            "NB": make_pipeline(SimpleImputer(), MixedNaiveBayes(self.categories)),
            "KNN": build_pipeline(MinMaxScaler(), KNeighborsClassifier(7)),
            "TREE": build_pipeline("passthrough", tree),
        }

    @cached_property
    def probabilities(self) -> dict[str, np.ndarray]:
        """Each model's out-of-fold probability of the favorable class."""
        return {
            name: self.pool_folds(lambda train, test, m=model: self.predict_probabilities(m, train, test))
            for name, model in self.models.items()
        }

    def predict_probabilities(self, model, train, test) -> np.ndarray:
        return clone(model).fit(self.X[train], self.y[train]).predict_proba(self.X[test])[:, 1]

    def pool_folds(self, predict_fold) -> np.ndarray:
        """Return the results of `predict_fold(train, test)` for all folds, in row order."""
        predictions = np.empty(len(self.y))
        for train, test in self.folds:
            predictions[test] = predict_fold(train, test)
        return predictions

    def evaluate_decisions(self, decisions, deprived=None) -> tuple[float, float]:
        """Return the discrimination and the accuracy, in percent."""
        deprived = self.deprived if deprived is None else deprived
        discrimination = decisions[~deprived].mean() - decisions[deprived].mean()
        return 100 * discrimination, 100 * np.mean(decisions == self.y)


class MixedNaiveBayes(ClassifierMixin, BaseEstimator):
    """Naive Bayes with Gaussian numeric features and categorical other features."""

    def __init__(self, categories):
        self.categories = categories

    def fit(self, X, y):
        self.numeric_ = X.shape[1] - len(self.categories)
        # The default smoothing is a fraction of the largest variance, which would dominate the smaller ones.
        self.normal_ = GaussianNB(var_smoothing=1e-15).fit(X[:, : self.numeric_], y)
        if self.categories:
            frequencies = CategoricalNB(fit_prior=False, min_categories=self.categories)
            self.frequencies_ = frequencies.fit(X[:, self.numeric_ :], y)
        return self

    def predict_proba(self, X):
        joint = self.normal_.predict_joint_log_proba(X[:, : self.numeric_])
        if self.categories:
            joint += self.frequencies_.predict_joint_log_proba(X[:, self.numeric_ :])
        return softmax(joint, axis=1)


def load_adult_study() -> Study:
    """Load UCI Adult's test file (Kohavi, 1996). The favorable class is an income over 50K."""
    rows = pl.read_csv(
        DATA / "adult" / "adult.test.gz",
        has_header=False,
        skip_lines=1,
        new_columns=ADULT_COLUMNS,
        infer_schema=False,
    )
    rows = rows.drop_nulls().select(pl.all().str.strip_chars())
    numeric = ["age", "fnlwgt", "education_num", "capital_gain", "capital_loss", "hours_per_week"]
    numbers = rows.select(numeric).cast(pl.Float64)
    codes = rows.drop(*numeric, "income").select(pl.all().rank("dense") - 1)
    groups = {
        "sex: female": rows["sex"] == "Female",
        "education: no bachelor's degree": numbers["education_num"] < 13,
        "race: Black": rows["race"] == "Black",
        "female and Black": (rows["sex"] == "Female") & (rows["race"] == "Black"),
    }
    return Study(
        "Adult",
        np.column_stack([numbers.to_numpy(), codes.to_numpy()]),
        [column.n_unique() for column in codes],
        (rows["income"] == ">50K.").to_numpy().astype(int),
        {name: mask.to_numpy() for name, mask in groups.items()},
        ccp_alpha=0.001,
    )


def load_communities_study() -> Study:
    """Load UCI Communities and Crime (Redmond, 2009). The favorable class is a low violent crime rate."""
    table = np.genfromtxt(DATA / "communities" / "communities.data.gz", delimiter=",", usecols=range(5, 128))
    X, violent_crimes = table[:, :-1], table[:, -1]
    groups = {"racepctblack > 0.06": X[:, 2] > 0.06}
    return Study("Communities", X, [], (violent_crimes <= 0.20).astype(int), groups, ccp_alpha=0.01)
