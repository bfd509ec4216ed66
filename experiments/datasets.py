"""The paths of the public data sets and of the documentation's figures."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("EVENHAND_DATA", ROOT.parent / "shared" / "data"))
FIGURES = ROOT / "docs" / "figures"
