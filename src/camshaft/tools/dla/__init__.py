"""Prepares a model for a Jetson's DLA, and says what a DLA would take of it. Only TensorRT can run it there."""

from camshaft.tools.dla.placement import Placement, place_on_dla, prepare_for_dla

__all__ = ["Placement", "place_on_dla", "prepare_for_dla"]
