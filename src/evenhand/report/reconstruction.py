"""The public function that plots a reconstruction from `evenhand.privacy`."""

from typing import Protocol

from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from evenhand.report.charts import Chart
lazy from evenhand.report.renderers.figure import draw_chart


class _Reconstruction(Protocol):
    def build_chart(self, truth: ArrayLike | None = None) -> Chart: ...


def plot_reconstruction(
    result: _Reconstruction, ax: Axes | None = None, *, truth: ArrayLike | None = None
) -> Axes:
    """Plot the reconstructed distribution and its confidence intervals beside that of the reports.

    Parameters
    ----------
    result : Reconstruction
        The result of `reconstruct`.
    ax : matplotlib Axes, optional
        The axes to draw in. By default a new pyplot figure is created.
    truth : array-like, optional
        The true shares, if a simulation provides them, in the shape of `result.probabilities`.

    Returns
    -------
    matplotlib Axes
        The axes that contain the plot.

    See Also
    --------
    evenhand.privacy.reconstruct : Estimate the distribution.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from evenhand.privacy import RandomizedResponse, reconstruct
    >>> result = reconstruct(["a"] * 40 + ["b"] * 60, RandomizedResponse(["a", "b"], epsilon=1))
    >>> ax = plot_reconstruction(result, Figure().subplots())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['a', 'a, as reported', 'b', 'b, as reported']
    """
    return draw_chart(result.build_chart(truth), ax)
