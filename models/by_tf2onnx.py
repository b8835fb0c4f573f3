"""Convert a Keras model with tf2onnx. The weights are random."""

import sys

import numpy as np
import tensorflow as tf
import tf2onnx
import tf_keras as keras


def text_classifier() -> keras.Model:
    layers = [keras.layers.Embedding(30000, 128), keras.layers.Conv1D(128, 5, activation="relu")]
    layers += [keras.layers.MaxPooling1D(2), keras.layers.LSTM(128), keras.layers.Dense(4, activation="softmax")]
    return keras.Sequential([keras.Input([None], dtype="int32"), *layers])


def image_classifier(name: str) -> keras.Model:
    """With the BatchNorm statistics of one batch. Without those, the signal dies out through random weights."""
    model = getattr(keras.applications, name)(weights=None)
    for layer in (each for each in model.layers if isinstance(each, keras.layers.BatchNormalization)):
        layer.momentum = 0
    model(np.random.standard_normal((4, *(size or 224 for size in model.input_shape[1:]))), training=True)
    return model


def main(output: str, name: str) -> None:
    keras.utils.set_random_seed(0)
    model = text_classifier() if name == "text" else image_classifier(name)
    signature = [tf.TensorSpec(model.input_shape, model.input.dtype, "input")]
    tf2onnx.convert.from_keras(model, signature, output_path=output)


if __name__ == "__main__":
    main(*sys.argv[1:])
