"""Work that changes no result, and that the tests and their programs leave out. Launched commands do all of it."""

import functools

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow(lean=True)

from tensorflow.python.framework import ops  # noqa: E402
from tensorflow.python.ops import gen_resource_variable_ops  # noqa: E402

from gan_dist.job import inputs  # noqa: E402
from gan_dist.job.callbacks.health import Health  # noqa: E402
from gan_dist.job.callbacks.report import Report  # noqa: E402
from gan_dist.runtime.footprint import Footprint  # noqa: E402
from gan_dist.step.trainer import Trainer  # noqa: E402

FOOTPRINT = Trainer.footprint


def take():
    # The memory check builds each model a second time, and the plan traces steps that a test may never take.
    inputs.check_memory = lambda *arguments: None
    Trainer.footprint = lambda self: Footprint(0, 0)
    # For its error messages, TensorFlow stores the Python stack with each operation that it traces,
    ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
    # and compiles the operation that makes a variable anew for each variable's name.
    handle = gen_resource_variable_ops.var_handle_op
    gen_resource_variable_ops.var_handle_op = lambda **options: handle(**options | {"debug_name": ""})


def skip_report(setattr=setattr):
    """The report and the check of the samples take a second or more at the end of each run."""
    setattr(Report, "on_end", lambda self: None)
    setattr(Health, "on_state", lambda self, moment: None)
