import subprocess
import sys

FIRST_CHART = """
import sys
from parlab.views import figures, theme
assert figures.PLOTLY in figures.bundle(theme.figure("A title", "A subtitle"))
assert "nbformat" not in sys.modules
theme.figure("A title", "A subtitle").show("plotly_mimetype")  # plotly's own way, which asks for its version
assert sys.modules["nbformat"].v4
"""


def test_a_first_chart_does_not_wait_for_nbformat():
    subprocess.run([sys.executable, "-c", FIRST_CHART], check=True, stdout=subprocess.DEVNULL, timeout=200)
