"""Run another program with two virtual CPU devices."""

import runpy
import sys

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow(lean=True)

import tensorflow as tf  # noqa: E402

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
