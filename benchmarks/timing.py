"""Time jobs, and print the results as rows of a Markdown table."""

import time


def measure_time(function, repeats=5):
    """Return the minimum wall-clock time of `repeats` calls of `function`, and its last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_comparison_header():
    print_header("Job", "Baseline", "evenhand, s", "Baseline, s", "Ratio", "Target", "Quality")


def report_speedup(job, peer, seconds, baseline_seconds, target, quality="", *, is_quality_met=True):
    """Print a row for a job that should be `target` times as fast as `peer`; exit unless `is_quality_met`."""
    ratio = baseline_seconds / seconds
    verdict = "" if target is None else f"{target:,}x: {'met' if ratio >= target else '**missed**'}"
    print_row(
        job, peer, f"{seconds:.3g}", f"{baseline_seconds:.3g}", f"{ratio:,.1f}x as fast", verdict, quality
    )
    if not is_quality_met:
        raise SystemExit(f"{job}: the result's quality is below that of {peer}.")


def report_time_ratio(job, baseline, seconds, baseline_seconds, target, quality=""):
    """Print a row for a job that should take at most `target` times as long as `baseline`."""
    verdict = f"within {target}x: {'met' if seconds / baseline_seconds <= target else '**missed**'}"
    print_row(
        job,
        baseline,
        f"{seconds:.3g}",
        f"{baseline_seconds:.3g}",
        f"{seconds / baseline_seconds:.1f}x as long",
        verdict,
        quality,
    )
