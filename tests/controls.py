"""A pytest plugin that ends each lesson under nbval by working its explorers, with no browser.

pytest -p tests.controls --nbval-lax --nbval-current-env notebooks/07_pipeline_bubbles.ipynb
"""

from collections import defaultdict
from itertools import groupby
from pathlib import Path

import nbval.kernel
from nbformat.v4 import new_code_cell
from nbval.plugin import IPyNbCell

IN_KERNEL = Path(__file__).with_name("controls_in_kernel.py")


def pytest_configure():
    # nbval pretty-prints each of the kernel's messages, charts included, for a debug log that is off.
    nbval.kernel.pformat = lambda message: message


def pytest_collection_modifyitems(items):
    extended = []
    for _, same_file in groupby(items, key=lambda item: item.parent):
        extended += same_file
        if isinstance(last := extended[-1], IPyNbCell):
            extended.append(controls_cell(last))
    items[:] = extended


def controls_cell(last):
    # run_path keeps the lesson's own variables, which its explorers read, as they are.
    cell = new_code_cell(f"__import__('runpy').run_path({str(IN_KERNEL)!r})['work_every_explorer']()")
    return IPyNbCell.from_parent(
        last.parent, name="Controls", cell_num=last.cell_num + 1, cell=cell, options=defaultdict(bool)
    )
