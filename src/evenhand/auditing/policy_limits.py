"""Converting a policy's limits and group definitions into the arguments of `audit` and `monitor`."""

from collections.abc import Collection, Mapping, Sequence
from os import PathLike

from evenhand.aggregation.tallies import Tally
from evenhand.auditing.results import AuditResult
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import resolve_column_sources
from evenhand.dataset.group_encoding import normalize_responses, resolve_nonresponse_keys
from evenhand.dataset.scalars import as_list
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.policy.policy import Policy
from evenhand.stats.metrics import METRIC_NAMES_BY_CONSTRAINT, get_constrained_metrics

DEFAULT_ATTRIBUTE_NAME = "group"  # of an attribute that is passed as a bare array
_DEFAULT_CONTROL_NAME = "stratum"
_REMEDY = "Omit it, or set limits instead of the policy."


def load_policy(policy: object) -> Policy:
    """Return `policy`, or the policy that is saved at that path."""
    if isinstance(policy, str | PathLike):
        return Policy.load(policy)
    if isinstance(policy, Policy):
        return policy
    raise InputError(
        t"{Parameter('policy')} must be a Policy or a path; got a {type(policy).__name__}. For a fitted "
        t"estimator, pass its policy_."
    )


def list_constrained_attributes(policy: Policy) -> list[str]:
    """Return the attributes that the policy's required limits constrain, alone or in an intersection."""
    findings = (finding for finding in policy.certificate.findings if finding.required)
    return list(dict.fromkeys(name for item in findings for name in item.components or [item.attribute]))


def list_attribute_columns(policy: Policy) -> list[str]:
    """Return the columns of the constrained attributes. An attribute that is no column has indicators."""
    names = list_constrained_attributes(policy)
    if not policy.reads_attributes or set(names) <= set(policy.rule.columns):
        return names
    return list(policy.rule.get_columns_by_argument(policy.controls)["sensitive_features"])


def list_control_columns(policy: Policy) -> list[str]:
    """Return the columns of the strata within which the policy's limits apply."""
    settings = None if policy.fit_summary is None else policy.fit_summary.settings
    # A scorecard does not read its controls, so only its summary names them.
    controls = settings.controls if settings else ()
    return list(policy.rule.get_columns_by_argument(policy.controls).get("control_features", controls))


def resolve_columns(
    columns: object, data: object, names: list[str] | None, default_name: str = DEFAULT_ATTRIBUTE_NAME
) -> object:
    """Default to the columns `names`, and match a bare array with the only one of them."""
    if columns is None and data is not None:
        return names or None
    sources = resolve_column_sources(columns, data, default_name)
    if names is not None and len(names) == len(sources) == 1 and default_name in (*names, *sources):
        return dict(zip(names, sources.values(), strict=True))
    return columns


def merge_audit_arguments(policy: Policy, arguments: Mapping[str, object]) -> dict[str, object]:
    """Return the `arguments` of `audit` with the limits, the groups and the strata of `policy`."""
    if arguments["kind"] != (kind := policy.rule.output_kind):
        raise InputError(
            t"The limits of {Parameter('policy')} apply to the {kind} that it outputs, but this audit has "
            t"{Parameter('kind', arguments['kind'])}. Apply the policy, and audit its output with "
            t"{Parameter('kind', kind)}."
        )
    merged, data, control_names = dict(arguments), arguments["data"], list_control_columns(policy)
    if isinstance(tally := arguments["y_pred"], Tally):
        actual_controls = [control.name for control in tally.controls]
    else:
        if not arguments["group_probabilities"]:
            names = list_attribute_columns(policy)
            merged["sensitive_features"] = resolve_columns(arguments["sensitive_features"], data, names)
        controls = resolve_columns(arguments["control_features"], data, control_names, _DEFAULT_CONTROL_NAME)
        merged["control_features"] = controls
        actual_controls = list(resolve_column_sources(controls, data, _DEFAULT_CONTROL_NAME))
    if set(actual_controls) != set(control_names):
        raise InputError(
            t"The limits of {Parameter('policy')} apply within {format_values(control_names) or 'no control'}"
            t", but {Parameter('control_features')} has {format_values(actual_controls) or 'no column'}. Use "
            t"the same controls, or set limits instead of the policy."
        )
    return merge_policy_arguments(policy, merged)


def merge_policy_arguments(policy: Policy, arguments: Mapping[str, object]) -> dict[str, object]:
    """Return `arguments` with the limits and the group definitions of `policy`, which none may contradict."""
    if arguments["max_gap"] is not None or arguments["min_ratio"] is not None:
        raise InputError(
            t"{Parameter('policy')} has its own limits. Omit {Parameter('max_gap')} and "
            t"{Parameter('min_ratio')}."
        )
    merged = dict(arguments) | _extract_limits(policy, arguments)
    names = [
        *resolve_column_sources(arguments["sensitive_features"], arguments["data"], DEFAULT_ATTRIBUTE_NAME),
        *list_control_columns(policy),
    ]
    definitions = {"reference": _extract_references(policy)}
    if not isinstance(arguments["y_pred"], Tally):  # whose groups are already defined
        definitions |= _extract_group_definitions(policy, names)
    for name, value in definitions.items():
        merged[name] = _merge_argument(name, value, arguments[name])
    return merged


def _merge_argument(name: str, policy_value: object, value: object) -> object:
    if not policy_value:
        return value
    if value is None:
        return policy_value
    if isinstance(policy_value, Mapping) and isinstance(value, Mapping):
        return dict(value) | {
            key: _merge_argument(name, item, value.get(key)) for key, item in policy_value.items()
        }
    # References may be listed without their attributes.
    expected = list(policy_value.values()) if isinstance(policy_value, Mapping) else as_list(policy_value)
    if as_list(value) != expected:
        raise InputError(
            t"The policy sets {Parameter(name)} to {policy_value!r}, but this run has {value!r}. {_REMEDY}"
        )
    return policy_value


def _extract_limits(policy: Policy, arguments: Mapping[str, object]) -> dict[str, object]:
    findings = [finding for finding in policy.certificate.findings if finding.required]
    if not findings:
        raise InputError(
            t"{Parameter('policy')} has no limits. Set {Parameter('max_gap')} or {Parameter('min_ratio')} "
            t"instead."
        )
    # The limits on classes and on scores have no constraint of their own.
    constraints = next(
        (name for name, rates in METRIC_NAMES_BY_CONSTRAINT.items() if rates == findings[0].measures),
        "demographic_parity",
    )
    metrics = get_constrained_metrics(str(arguments["constraints"]), adverse=policy.adverse)
    if tuple(metric.name for metric in metrics) not in (("selection_rate",), findings[0].measures):
        raise InputError(
            t"The policy sets {Parameter('constraints')} to {constraints!r}, but this run has "
            t"{arguments['constraints']!r}. {_REMEDY}"
        )
    is_random = policy.certificate.outcomes_missing_at_random
    return {
        "max_gap": {item.attribute: item.limit for item in findings if item.kind == "gap"} or None,
        "min_ratio": {item.attribute: item.limit for item in findings if item.kind != "gap"} or None,
        "constraints": constraints,
        "exclude_small": any(finding.excluded for finding in findings) or arguments["exclude_small"],
        "missing_outcomes": "random" if is_random else arguments["missing_outcomes"],
        "adverse": policy.adverse or arguments["adverse"],
    }


def _extract_references(policy: Policy) -> object:
    names = list_constrained_attributes(policy)
    return {
        finding.attribute: finding.reference
        for finding in policy.certificate.findings
        if finding.required and finding.reference is not None and finding.attribute in names
    }


def _extract_group_definitions(policy: Policy, column_names: Collection[str]) -> dict[str, object]:
    findings = [finding for finding in policy.certificate.findings if finding.required]
    rule_attributes = [
        rule_attribute
        for rule_attribute in policy.rule.categorical_attributes
        if policy.reads_attributes and rule_attribute.name in column_names
    ]
    merges = {
        attribute.name: {
            group: spellings
            for group, spellings in zip(attribute.groups, attribute.spellings, strict=True)
            if group is not None and spellings
        }
        for attribute in rule_attributes
    }
    default_nonresponses = resolve_nonresponse_keys(None, None)
    policy_nonresponses = dict.fromkeys(value for attribute in rule_attributes for value in attribute.unknown)
    groups = normalize_responses(
        [group for attribute in rule_attributes for group in attribute.groups if group is not None]
        # A scorecard's rule has no groups, and only its certificate names them.
        + [name for finding in findings if not policy.reads_attributes for name in finding.covered]
    )
    return {
        "bands": {attribute.name: attribute.bands for attribute in rule_attributes if attribute.bands},
        "merge": {name: merged_groups for name, merged_groups in merges.items() if merged_groups},
        "unknown": [value for value in policy_nonresponses if value not in default_nonresponses],
        "keep_groups": [
            value for value in default_nonresponses if value in groups and value not in policy_nonresponses
        ],
    }


def validate_audited_groups(policy: Policy, result: AuditResult) -> None:
    """Check that `result` has the weights and the groups for which the limits of `policy` were set."""
    settings = None if policy.fit_summary is None else policy.fit_summary.settings
    if settings and settings.weighted and not result.weighted:
        raise InputError(
            t"The limits of {Parameter('policy')} apply to weighted rates, but this audit has no weights. "
            t"Set {Parameter('sample_weight')}, or set limits instead of the policy."
        )
    attributes = [
        Attribute(name, tuple(table.groups), ((),) * len(table.groups))
        for name, table in result.attributes.items()
        if len(table.of) == 1
    ]
    validate_same_groups(policy, attributes)
    findings = {finding.attribute: finding for finding in policy.certificate.findings if finding.required}
    for attribute in (item for item in attributes if result.passed and item.name in findings):
        finding = findings[attribute.name]
        names = _strip_strata(policy, [*finding.covered, *(item.group for item in finding.short_groups)])
        names = [name for name in names if name != "unknown" or not finding.unknown_share]
        if absent := [
            name for name in names if attribute.find_group_or_missing_index(name, folded=True) is None
        ]:
            raise InputError(
                t"The limit of {Parameter('policy')} on {attribute.name} covers {format_values(absent)}, "
                t"but no row is in that group. Supply its rows, or set limits instead of the policy."
            )


def _strip_strata(policy: Policy, names: Collection[str]) -> list[str]:
    """Return the sorted groups in a certificate's `names`, which may include strata: "A in site 1"."""
    controls = list_control_columns(policy)
    return sorted({name.partition(f" in {controls[0]} ")[0] if controls else name for name in names})


def validate_same_groups(policy: Policy, attributes: Sequence[Attribute]) -> None:
    """Check that `attributes` have a scorecard's groups, whose bands and merges it does not store."""
    if policy.reads_attributes:
        return
    findings = {finding.attribute: finding for finding in policy.certificate.findings}
    for attribute in (candidate for candidate in attributes if candidate.name in findings):
        finding = findings[attribute.name]
        certified_names = {
            *finding.covered,
            *finding.tiny,
            *finding.excluded,
            *(s.group for s in finding.short_groups),
        }
        group_indices = {
            name: attribute.find_group_or_missing_index(name, folded=True)
            for name in _strip_strata(policy, certified_names)
        }
        missing_groups = [name for name, index in group_indices.items() if index is None]
        unexpected_groups = [
            group
            for index, group in enumerate(attribute.groups)
            if index not in group_indices.values() and not attribute.is_nonresponse(group)
        ]
        if missing_groups and unexpected_groups:
            raise InputError(
                t"The policy's limit on {attribute.name} is for groups such as "
                t"{format_values(missing_groups, 3)}, but these rows have "
                t"{format_values(unexpected_groups, 3)}. Set the {Parameter('bands')} or "
                t"{Parameter('merge')} that it was fitted with, or set limits instead of the policy."
            )
