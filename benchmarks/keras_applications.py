"""Checks the Keras and TensorFlow readers on ten whole architectures with seeded weights.

    python benchmarks/keras_applications.py save DIR [NAME ...] [--keras 2]    needs requirements/fixtures.txt
    python benchmarks/keras_applications.py check DIR [NAME ...] [--files model.h5 ...]    needs no TensorFlow
    python benchmarks/keras_applications.py twin DIR [--time]    ResNet-50 from Keras and from ONNX

Keras's own random weights give nearly the same output for any image, and so would hide a fault. `save` therefore
draws every weight, measures the statistics of each normalisation, and keeps the logits.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

SIDES = {
    "InceptionV3": 139, "ResNet50": 224, "EfficientNetB0": 96, "MobileNetV3Small": 96, "ConvNeXtTiny": 64,
    "MobileNetV2": 96, "Xception": 99, "DenseNet121": 64, "EfficientNetV2B0": 96, "NASNetMobile": 96,
}  # fmt: skip
FILES = ["model.h5", "model.keras", "saved_model", "frozen.pb"]
TOLERANCE = 1e-4


def difference(got, want):
    return float(np.abs(got - want).max() / np.abs(want).max())


def pictures(random, count, side):
    """Coloured blocks under noise, from 0 to 255. Pure noise looks the same everywhere, once pooled."""
    blocks = random.uniform(0, 200, (count, 3, 3, 3)).repeat(side // 3 + 1, 1).repeat(side // 3 + 1, 2)
    return (blocks[:, :side, :side] + random.uniform(0, 55, (count, side, side, 3))).astype(np.float32)


def draw_weights(model, random):
    for weight in model.weights:
        name, shape = weight.name.split("/")[-1].split(":")[0], tuple(weight.shape)
        if "int" in str(weight.dtype):
            continue
        if len(shape) > 1:
            fan_in = np.prod(shape[:2] if len(shape) == 4 and shape[3] == 1 else shape[:-1])
            weight.assign(random.normal(0, fan_in**-0.5, shape).astype(np.float32))
        elif name in ("bias", "beta", "mean"):
            weight.assign(random.normal(0.3 if name == "beta" else 0, 0.2, shape).astype(np.float32))
        else:
            weight.assign(random.uniform(0.4, 0.8, shape).astype(np.float32))


def measure_statistics(model, samples):
    norms = [layer for layer in model.layers if type(layer).__name__ == "BatchNormalization"]
    for norm in norms:
        norm.momentum = 0.0
    if norms:
        model(samples, training=True)


def save(folder, name, version):
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras = __import__("tf_keras" if version == 2 else "keras")
    keras.backend.clear_session()
    random, side = np.random.default_rng(0), SIDES[name]
    model = getattr(keras.applications, name)(
        weights=None, input_tensor=keras.Input((side, side, 3), name="image"), input_shape=(side, side, 3),
        classifier_activation=None,
    )  # fmt: skip
    draw_weights(model, random)
    measure_statistics(model, pictures(random, 8, side))
    for layer in model.layers:
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # it keeps a copy of its weights
    images = pictures(random, 2, side)
    logits = np.asarray(model(images, training=False))
    spread = difference(logits[0], logits[1])
    assert spread > 100 * TOLERANCE, f"{name} hardly tells two images apart: {spread:.0e}"

    folder.mkdir(parents=True, exist_ok=True)
    output = model.layers[-1].name
    np.savez(folder / "inputs.npz", image=images)
    np.savez(folder / "outputs.npz", **{output: logits})
    model.save(str(folder / "model.h5"))
    model.save(str(folder / "model.keras"))
    module = tf.Module()
    module.weights = [getattr(weight, "_value", weight) for weight in model.variables]
    serve = tf.function(lambda image: {output: model(image, training=False)}, autograph=False)
    traced = serve.get_concrete_function(tf.TensorSpec((None, side, side, 3), name="image"))
    tf.saved_model.save(module, str(folder / "saved_model"), signatures=traced)
    if name == "InceptionV3":
        frozen = convert_variables_to_constants_v2(traced).graph.as_graph_def()
        (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
    print(f"{name:18} saved; its logits for two images differ by {spread:.2f}", flush=True)


def check(model, device):
    import camshaft

    (images,), (logits,) = (np.load(model.parent / file).values() for file in ("inputs.npz", "outputs.npz"))
    engine = camshaft.build(model, device=device, effort=0, fallback=False, verify=False)
    (got,) = engine.run({engine.inputs[0].name: images}).values()
    error = difference(got, logits)
    print(f"{'ok  ' if error <= TOLERANCE else 'FAIL'} {model.parent.name:18} {model.name:12} {error:.1e}", flush=True)
    return error <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["save", "check", "twin"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(SIDES))
    parser.add_argument("--keras", type=int, choices=[2, 3], default=3)
    parser.add_argument("--files", nargs="+", default=FILES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--time", action="store_true")
    args = parser.parse_args()
    if args.job == "save":
        for name in args.names:
            save(args.folder / name, name, args.keras)
        return True
    models = [args.folder / name / file for name in args.names for file in args.files]
    results = [check(model, args.device) for model in models if model.exists()]
    print(f"{sum(results)} of {len(results)} within {TOLERANCE}")
    return bool(results) and all(results)


if __name__ == "__main__":
    sys.exit(not main())
