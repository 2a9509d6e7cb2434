"""Runs the code of the manual's pages."""

import re

from support import ROOT


def run_code(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(code, names)
    return names
