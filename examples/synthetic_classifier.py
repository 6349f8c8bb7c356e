"""Train a classifier on one set of small images, and score it on another: synthetic_classifier.py TRAIN.npz TEST.npz

`gan-dist prepare` writes both files. docs/generating.md uses this to judge a generated Fashion-MNIST.
"""

import sys

import keras
import numpy as np
from keras import layers

train, test = np.load(sys.argv[1]), np.load(sys.argv[2])
if list(train["classes"]) != list(test["classes"]):
    sys.exit(f"The classes differ: {train['classes']} and {test['classes']}.")

keras.utils.set_random_seed(0)
classifier = keras.Sequential(
    [
        keras.Input(train["images"].shape[1:]),
        layers.Rescaling(1 / 255),
        layers.Conv2D(24, 3, 2, activation="relu"),
        layers.Conv2D(48, 3, 2, activation="relu"),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(128, "relu"),
        layers.Dense(len(train["classes"]), "softmax"),
    ]
)
classifier.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
classifier.fit(train["images"], train["labels"], batch_size=128, epochs=5, verbose=0)
_, accuracy = classifier.evaluate(test["images"], test["labels"], batch_size=500, verbose=0)
print(f"Right on {accuracy:.1%} of {len(test['labels']):,} images.")
