"""The matplotlib style of the documentation's figures."""

# The first six are from Okabe and Ito's colorblind-safe palette. Series also differ in marker or line style,
# so that they are distinguishable in grayscale.
BLUE, VERMILION, GREEN, ORANGE = "#0072b2", "#d55e00", "#009e73", "#e69f00"
PURPLE, SKY_BLUE, GRAY, BLACK = "#cc79a7", "#56b4e9", "#6b7280", "#1c2430"
PALETTE = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY_BLUE, GRAY, BLACK)
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")

STYLE = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 10,
    "text.color": BLACK,
    "axes.labelcolor": BLACK,
    "axes.edgecolor": GRAY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={list(PALETTE)})",
    "grid.color": "#e3e6ea",
    "xtick.color": BLACK,
    "ytick.color": BLACK,
    "legend.frameon": False,
}
