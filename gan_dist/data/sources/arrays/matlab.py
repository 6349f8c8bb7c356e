"""MATLAB files."""

import functools

import numpy as np

from gan_dist.data.sources.arrays import hdf5
from gan_dist.data.sources.arrays.stored import Members, StoredArray, explained
from gan_dist.data.storage.listing import Entry
from gan_dist.data.storage.tree import Tree


def members(tree: Tree, entry: Entry) -> Members:
    if hdf5.is_matlab(tree, entry):
        return hdf5.members(tree, entry)
    import scipy.io

    def load(name: str) -> np.ndarray:
        with explained(tree.describe(entry)), tree.stream(entry) as file:
            return scipy.io.loadmat(file, variable_names=[name])[name]

    try:
        with tree.stream(entry) as file:
            listed = scipy.io.whosmat(file)
    except NotImplementedError:
        return hdf5.members(tree, entry)
    except scipy.io.matlab.MatReadError as error:
        raise ValueError(error) from None
    stamp = tree.stamp_of(entry)
    return {n: functools.partial(StoredArray, stamp, shape, functools.partial(load, n)) for n, shape, _ in listed}
