"""Pairs with a known answer: grey boxes, and the same in a colour for each grey, with a dark rim and on a gradient."""

import numpy as np
from PIL import Image

COLOURS = {80: (220, 40, 40), 160: (40, 190, 60), 240: (250, 220, 30)}


def pair(random):
    labels, target = np.zeros((32, 64, 3), np.uint8), np.zeros((32, 64, 3), np.uint8)
    target[..., 2] = np.linspace(120, 250, 32)[:, None]
    for _ in range(4):
        top, left, height, width = random.integers([0, 0, 6, 8], [24, 52, 16, 28])
        grey = random.choice(list(COLOURS))
        labels[top : top + height, left : left + width] = grey
        target[top : top + height, left : left + width] = 20
        target[top + 1 : top + height - 1, left + 1 : left + width - 1] = COLOURS[grey]
    return np.hstack([labels, target])


def write_boxes(folder, count):
    random = np.random.default_rng(0)
    for split, number in (("train", count), ("test", 16)):
        (folder / split).mkdir(parents=True)
        for index in range(number):
            Image.fromarray(pair(random)).save(folder / split / f"{index}.png")
    return folder


def error_ratio(run, folder):
    """The mean absolute error on the test pairs, over that of always answering the mean training image."""
    train, test = (np.array([Image.open(path) for path in (folder / split).iterdir()]) for split in ("train", "test"))
    answers, targets = np.array([run.translate(image[:, :64]) for image in test]), test[:, :, 64:].astype(float)
    return np.abs(answers - targets).mean() / np.abs(train[:, :, 64:].mean(axis=0) - targets).mean()
