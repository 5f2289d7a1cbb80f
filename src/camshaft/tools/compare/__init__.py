"""Runs two models or engines on the same inputs, and finds where they part."""

from camshaft.tools.compare.comparison import Comparison, Gap, compare
from camshaft.tools.compare.opening import feeds_for, open_sides
from camshaft.tools.compare.sides import EngineSide, ModelSide, Side

__all__ = ["Comparison", "EngineSide", "Gap", "ModelSide", "Side", "compare", "feeds_for", "open_sides"]
