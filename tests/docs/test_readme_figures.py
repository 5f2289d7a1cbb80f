"""The speed figures in the README are those that docs/performance.md measures."""

import re

from support.pages import ROOT

RATIO = r"\d+\.\d+(?=x| times)"


def section(page, heading):
    """The text under a heading, up to the next heading of any level."""
    return re.search(rf"^## {heading}\n(.*?)(^#|\Z)", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)[1]


def rows(text):
    """The ratios of each line that has some, in the first table."""
    table = re.search(r"(^\|.*\n)+", text, re.M)[0]
    return [ratios for line in table.splitlines() if (ratios := re.findall(RATIO, line))]


def mean_and_worst(heading):
    """For each column of ratios, whose last row is the mean."""
    columns = zip(*rows(section("docs/performance.md", heading)), strict=True)
    return [[mean, min(others, key=float)] for *others, mean in columns]


def test_the_readme_s_speed_figures_are_the_measured_ones():
    headings = "GPU", "Today's networks on a GPU", "CPU", "INT8 and BF16"
    measured = [pair for heading in headings for pair in mean_and_worst(heading)]
    speed = section("README.md", "Speed")
    assert rows(speed) == measured
    assert len(re.findall(RATIO, speed)) == 2 * len(measured) == 14
