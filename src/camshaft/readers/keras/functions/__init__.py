"""The functions of TensorFlow, keras.backend and keras.ops that Lambdas, operator layers and activations name."""

from camshaft.readers.keras.functions import activations, arithmetic, images, products, shaping
from camshaft.readers.keras.functions.library import FUNCTIONS, Library
from camshaft.readers.keras.functions.operands import plain

__all__ = ["FUNCTIONS", "Library", "activations", "arithmetic", "images", "plain", "products", "shaping"]
