"""The README that describes the demo's output files."""

EXAMPLE_COMMANDS = (
    "evenhand audit applications.csv --decision approved --group sex --group race",
    "evenhand fit applications.csv --score score --label repaid --group sex -o mine.json",
    "evenhand apply mine.json new_applications.csv -o mine.csv",
    "evenhand export mine.json --to sql",
    "evenhand audit randomized.csv --decision approved --group sex --scheme scheme.toml",
    "evenhand monitor next_year_decisions.csv --decision decision --time date --every month "
    "--policy policy.json",
)

README = """\
Everything in this directory is SIMULATED: the applicants, their outcomes and the gaps between groups.
`evenhand demo` writes it, and stops rather than replace a file that you have changed.

With self-reported attributes
  applications.csv        Applications not used to train the model. `score` is the predicted probability
                          of `repaid`, and `approved` is the lender's decision: a score of 0.5 or more.
                          As at a real lender, `repaid` is blank for the declined, some prefer not to
                          give their race, and one group is small: the widowed, in `marital_status`.
  audit_before.html       The audit of `approved`.
  policy.json             Thresholds by sex and race, fitted on applications.csv, with their certificate.
  policy.html, policy.sql The same as a report, and as a DuckDB expression.
  new_applications.csv    Out-of-sample applications, recorded in the same way.
  decisions.csv           Those, with the policy's `decision` and `reason`, and `repaid` for those whom
                          the policy approved.
  audit_after.html        The audit of `decision`.

With randomized sex
  scheme.toml             How sex is randomized. The demo seeds its draws so that runs repeat;
                          `evenhand randomize` uses the operating system's random bytes.
  randomized.csv          applications.csv with `sex_randomized`, and none of the true attributes.
  randomized_before.html  The audit of `approved`, from the randomized responses.
  scorecard.json          A policy fitted on randomized.csv that uses neither sex nor `sex_randomized`.
  scorecard.html, scorecard.sql
  new_randomized.csv      new_applications.csv, randomized in the same way.
  scorecard_decisions.csv Those, with the scorecard's `decision` and `reason`, and `repaid` likewise.
  randomized_after.html   The audit of `decision`, from the randomized responses.

With race as probabilities
  bisg.csv                Applications with the probability of each race, such as `p_black`, the interest
                          `rate` of each loan, and self-reported `race` for a random sample of 5%.

In production
  next_year.csv           A year of dated applications, late in which women's incomes fall.
  next_year_decisions.csv Those, with the `decision` and `reason` of policy.json.
  monitoring.html         The monitoring report: each month's gaps against the limits, and the alarm.
                          `evenhand monitor` exits with 1 on that alarm.

To try in this directory
""" + "".join(f"  {command}\n" for command in EXAMPLE_COMMANDS)
