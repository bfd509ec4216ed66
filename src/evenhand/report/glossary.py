"""Definitions of the technical terms in reports. A report lists those that it uses."""

GLOSSARY = {
    "Adjusted difference": "The difference between groups that remains after controlling for the named "
    "factors in a regression.",
    "Adjusted odds ratio": "A group's odds of the decision divided by the reference group's, among people "
    "with the same values of the factors.",
    "Adverse impact": "A substantially lower rate of favorable decisions for one group than for another. It "
    "is a statistical finding, not a legal conclusion.",
    "AUC": "The area under the ROC curve: the probability that a randomly chosen person with a positive "
    "outcome has a higher score than one with a negative outcome. A random score has 0.5.",
    "Average marginal effect": "The average change in the probability of the decision if each person were in "
    "the group instead of the reference group, with their factors unchanged.",
    "Balanced accuracy": "The average of the accuracy among positive cases and that among negative cases.",
    "BISG": "Bayesian Improved Surname Geocoding: an estimate of each person's probability of belonging to "
    "each racial or ethnic group, from surname and address.",
    "Calibration": "How closely scores that are read as probabilities match the observed outcome rates.",
    "Certified": "Shown at the stated confidence level to meet the limit in the population from which the "
    "development sample was drawn, provided that the model and the population do not change.",
    "Checksum": "A SHA-256 fingerprint of the exact content of a file, a rule or a set of results.",
    "Cluster": "A set of people, such as a branch's customers, whose results may be correlated.",
    "Coefficient": "A regression's estimate of the change in the result that goes with one term, with the "
    "other terms unchanged.",
    "Common odds ratio": "The Mantel-Haenszel average of the odds ratios within strata.",
    "Confidence bound": "The worst population value that is compatible with the data, at the stated "
    "confidence level.",
    "Confidence interval": "The range of population values that is compatible with the data (CI). A 95% "
    "interval is constructed to contain the true value in at least 95% of samples.",
    "Development sample": "The rows on which a policy was fitted.",
    "Effective sample size": "The number of independent, unweighted people of known group who would give an "
    "equally precise estimate.",
    "Epsilon": "The privacy parameter of a randomization. A smaller value protects each person more, and "
    "needs more rows for the same precision.",
    "Explained portion": "The part of an unadjusted difference that is accounted for by the groups' "
    "different values of a factor.",
    "False negative rate": "The share of people with a positive outcome who were not selected.",
    "False positive rate": "The share of people with a negative outcome who were selected.",
    "Four-fifths rule": "A screening guideline: a group's rate of favorable decisions below 80% of the "
    "reference group's rate is regarded as evidence of adverse impact.",
    "Gap": "The highest group's value minus the lowest group's value.",
    "Geometric mean": "The average on a logarithmic scale, which a few very large amounts affect less than "
    "the ordinary mean.",
    "Impact ratio": "A group's rate of favorable decisions divided by the reference group's rate.",
    "Inconclusive": "The data do not settle the question. For a limit, they show neither that it is met nor "
    "that it is exceeded.",
    "Leveling up": "Closing a gap only by granting more favorable decisions, so that nobody loses one.",
    "Log-odds": "The natural logarithm of the odds. A logistic regression's coefficients are in this unit.",
    "Lottery": "A reproducible random draw that decides between people with similar scores.",
    "Mean absolute error": "The average distance between a prediction and the true value.",
    "Mean error": "The average of the predictions minus the true values. It is negative if the predictions "
    "are too low.",
    "Odds ratio": "A group's odds of a decision divided by the reference group's odds. The odds are the rate "
    "divided by one minus the rate.",
    "Overall mix": "The distribution of the factors among all the people. A difference at the overall mix "
    "weights each job or level by its size, even where one group is rare.",
    "p-value": "The probability of a difference at least as large as the observed one, if the groups' true "
    "values were equal.",
    "Percentage points": "The unit of a difference between percentages: 60% exceeds 50% by 10 points.",
    "Precision": "The share of selected people who have a positive outcome.",
    "Proxy": "A feature from which a protected attribute can be predicted.",
    "R squared": "The share of the variance in the amounts that a regression accounts for.",
    "Randomized report": "An answer to which random noise was added to protect the person. Totals can be "
    "estimated from many such answers, but no single one can be relied on.",
    "Recall": "The share of the people in a true class who are assigned to that class.",
    "Reference group": "The group with which each other group is compared.",
    "Reject option": "A rule that decides uncertain cases in favor of the deprived group. A larger theta "
    "counts more cases as uncertain.",
    "Relative risk": "A group's rate of adverse decisions divided by the reference group's rate.",
    "Scorecard": "A rule that adds points for a person's features to the score, and has one threshold for "
    "all groups.",
    "Scoring rate": "The share of a group whose score is above the median of the whole sample.",
    "Selection rate": "The share of a group who receive the positive decision.",
    "Shortfall": "The number of favorable decisions that a group would receive at the overall rate, minus "
    "the number that it received.",
    "Standard error": "The typical distance between an estimate and the true value that is due to sampling.",
    "Standardized mean difference": "The difference between two groups' mean scores, divided by the standard "
    "deviation of all scores.",
    "Statistically significant": "Larger than sampling error plausibly explains, at the stated confidence "
    "level. A difference that is not statistically significant may still be real.",
    "Stratified": "Compared within each category of a legitimate factor, and then averaged with the same "
    "weights for every group.",
    "Stratum": "One category of a legitimate factor, such as a department, within which groups are compared.",
    "Suppressed": "Omitted so that the results of a few identifiable people cannot be read or calculated.",
    "True positive rate": "The share of people with a positive outcome who were selected.",
    "Unadjusted": "Not controlling for any other factor.",
}


def select_glossary(text: str) -> dict[str, str]:
    """Return the entries whose terms occur in `text`."""
    folded_text = " ".join(text.casefold().split())
    return {term: definition for term, definition in GLOSSARY.items() if term.casefold() in folded_text}
