"""Check Fashion-MNIST runs against its test set: judge.py FASHION_MNIST_FOLDER RUN...

A classifier is trained for the purpose, so the classes that it gives are model-labelled.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import gan_dist
from gan_dist.data.dataset import Decoded
from gan_dist.data.loading import cache
from gan_dist.data.sources.opening import open_source
from gan_dist.settings.reading import ReadingSettings

SIZE = 32


def load(split: str) -> Decoded:
    return cache.load(open_source(str(Path(sys.argv[1], f"{split}-images-idx3-ubyte.gz")), ReadingSettings()), SIZE)


train, test = load("train"), load("t10k")
keras.utils.set_random_seed(0)
convolutions = [layers.Conv2D(filters, 3, 2, activation="relu") for filters in (24, 48)]
head = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10, "softmax")]
classifier = keras.Sequential([keras.Input([SIZE, SIZE, 1]), layers.Rescaling(1 / 255), *convolutions, *head])
classifier.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy")
classifier.fit(train.pixels, train.labels, batch_size=128, epochs=2, verbose=0)


def classify(images: np.ndarray) -> np.ndarray:
    return classifier.predict(
        keras.ops.image.resize(images.astype("float32"), (SIZE, SIZE), "lanczos3"), 500, 0
    ).argmax(1)


print(f"the classifier is right on {np.mean(classify(test.pixels) == test.labels):.1%} of the test set")
for path in sys.argv[2:]:
    run = gan_dist.load(path)
    pictures = run.generate(1000)
    found = classify(pictures)
    print(f"{path}: of 1000 images, by class: {np.bincount(found, minlength=10).tolist()}")
    if getattr(run.settings, "conditional", False):
        print(f"  the class that was asked for: {np.mean(found == np.arange(1000) % 10):.1%}")
        if pictures.shape[1:] == test.pixels.shape[1:]:
            ratios = [pictures[k::10].var(0).mean() / test.pixels[test.labels == k].var(0).mean() for k in range(10)]
            print(
                f"  pixel variance within a class, of the real one: {np.mean(ratios):.2f}, at least {min(ratios):.2f}"
            )
    if run.settings.model == "style-alae":
        unseen = test.pixels[:1000] / 255
        redrawn = np.array([run.reconstruct(image) for image in test.pixels[:1000]]) / 255
        errors = [np.mean((guess - unseen) ** 2) for guess in (redrawn, train.pixels.mean(axis=0) / 255)]
        print("  squared error on unseen images: {:.4f}; of the mean image: {:.4f}".format(*errors))
