"""The shape of a step: one call, no waiting, and buckets that leave while the rest is computed."""

import os
import threading

import numpy as np
import pytest
import tensorflow as tf
from helpers import MODELS, TINY, differing, job_for, metrics, slots, take_steps, vector

import gan_dist
from gan_dist.distributed.agreement import Vote
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.protocol.variables import read
from gan_dist.runtime import graphs, hardware
from gan_dist.step import division
from gan_dist.step.state import Kind


@pytest.fixture
def like_a_gpu(monkeypatch):
    monkeypatch.setattr(Cluster, "accelerated", True)


def overlap(monkeypatch):
    monkeypatch.setattr(Cluster, "overlaps", True)
    monkeypatch.setattr(Cluster, "compiles_steps", False)
    monkeypatch.setattr(division, "_LEAST_BUCKET", 64)
    monkeypatch.setattr("gan_dist.step.buckets._MOST_BUCKETS", 8)  # a tiny network is mostly one kernel


def graph_of(job):
    reals = [job.trainer.to_device(reals) for reals in job.feed.read(0)]
    step = tf.function(lambda *args: job.trainer.program(0).step(*args)[0], autograph=False)
    return step.get_concrete_function(reals, *job.trainer.controls(Vote.NONE, 0)).graph


def test_a_step_is_one_call_and_no_other_operation(monkeypatch):
    from tensorflow.python import pywrap_tfe

    job, calls = job_for(**TINY, n_critic=2), []
    take_steps(job, 1)
    reals = [job.trainer.to_device(reals) for reals in job.feed.read(1)]
    for name in ("TFE_Py_Execute", "TFE_Py_FastPathExecute"):
        original = getattr(pywrap_tfe, name)
        monkeypatch.setattr(pywrap_tfe, name, lambda *args, original=original: calls.append(1) or original(*args))
    job.trainer.take_step(reals)
    assert len(job.trainer.reports(wait=True)[0].outcomes) == 3 and len(calls) == 1


@pytest.mark.slow
def test_on_a_gpu_reports_come_a_step_late_and_the_log_has_each_at_its_own_step(tmp_path, monkeypatch):
    def losses(name):
        run = gan_dist.fit(**TINY, steps=5, log_every=2, out=tmp_path / name)
        return [(line["step"], line["loss/d"], line["loss/g"]) for line in metrics(run)]

    plain = losses("plain")
    monkeypatch.setattr(Cluster, "accelerated", True)
    np.testing.assert_allclose(losses("late"), plain, rtol=2e-3)
    job = job_for(**TINY, eager=True)
    counts = []
    for _ in range(3):
        job.trainer.take_step([job.trainer.to_device(reals) for reals in job.feed.read(0)])
        counts.append(len(job.trainer.reports()))
    assert counts == [0, 1, 1] and len(job.trainer.reports(wait=True)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("settings", [TINY | dict(spectral_norm=True), MODELS["cyclegan"]])
def test_under_xla_an_update_that_is_not_finite_changes_nothing(like_a_gpu, settings):
    job = job_for(**settings | dict(precision="float16"))
    job.state.loss_scale.value.assign(np.inf)
    before = read(job.state.variables(Kind.SAVED))
    assert not take_steps(job, 1)[0].outcomes[0].finite
    assert not differing(before, read(job.state.variables(Kind.SAVED)))
    job.state.loss_scale.value.assign(1)
    assert take_steps(job, 1)[0].outcomes[0].finite and differing(before, read(job.state.variables(Kind.SAVED)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "xla"),
    [(TINY | dict(n_critic=2, loss="wgan-gp"), True), (MODELS["cyclegan"], False), (MODELS["style-alae"], False)],
)
def test_a_step_in_buckets_and_stages_is_the_same_step(monkeypatch, settings, xla):
    def gradient():
        job = job_for(**settings)
        take_steps(job, 1)
        return vector(slots(job))

    plain = gradient()
    overlap(monkeypatch)
    monkeypatch.setattr(Cluster, "accelerated", xla)
    assert np.linalg.norm(gradient() - plain) < 1e-3 * np.linalg.norm(plain)


@pytest.mark.parametrize("updates", ["simultaneous", "alternating"])
def test_there_is_work_that_need_not_wait_for_an_exchange(monkeypatch, updates):
    overlap(monkeypatch)
    monkeypatch.setattr(Cluster, "allreduce", lambda self, tensor: tf.identity(tensor, "exchange"))
    operations = graph_of(job_for(**TINY, updates=updates)).get_operations()
    before = {}
    for op in operations:
        sources = {*op.control_inputs, *(tensor.op for tensor in op.inputs)}
        before[op] = sources.union(*(before.get(source, ()) for source in sources))
    exchanges = [op for op in operations if op.name.startswith("exchange")]
    stages = [op for op in operations if op.type.endswith("PartitionedCall")]
    alone = [op for op in exchanges if all(op in before[stage] or stage in before[op] for stage in stages)]
    assert len(exchanges) >= 4 and alone == exchanges[-1:]


def test_the_discriminators_weights_are_prepared_once_for_real_and_generated_images():
    job = job_for(**TINY, spectral_norm=True)
    kernel = job.state.weights["network/discriminator/down0/kernel"].value.handle
    graph = graph_of(job)
    (inner,) = (inner for outer, inner in graph.captures if outer is kernel)
    assert [op.type for op in inner.consumers()].count("ReadVariableOp") == 1


def test_with_profile_no_pass_begins_before_the_clock_is_read():
    first, *_ = (op for op in graph_of(job_for(**TINY, profile=True)).get_operations() if op.type == "Timestamp")
    assert "Identity" in {op.type for op in first._control_outputs}


def test_the_host_does_not_wait_for_a_gpus_all_reduce():
    assert os.environ["HOROVOD_ENABLE_ASYNC_COMPLETION"] == "1"


def test_a_function_with_a_side_effect_is_not_cut():
    counter = tf.Variable(0.0)
    staged = graphs.Staged(lambda x: ([x + counter.assign_add(1), 2 * x], None), xla=False)
    call = tf.function(lambda x: staged(x)[0], autograph=False)
    assert [[float(y) for y in call(tf.constant(1.0))] for _ in range(2)] == [[2, 2], [3, 2]]


@pytest.mark.cpu
def test_a_cpu_without_bfloat16_gets_float32_from_onednn(monkeypatch):
    from tensorflow.python.util import _pywrap_util_port

    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert hardware.fast_precisions() == set()
    assert _pywrap_util_port.IsMklEnabled() or hardware.platform.machine() != "x86_64"


def test_a_gpus_step_takes_only_tensors_that_another_thread_sent_before_the_last_step_began(like_a_gpu, monkeypatch):
    job, made = job_for(**TINY, steps=9), []
    reals, plain = [job.trainer.to_device(reals) for reals in job.feed.read(0)], tf.constant
    take_steps(job, 1)
    monkeypatch.setattr(tf, "constant", lambda *args: made.append(threading.current_thread()) or plain(*args))
    for _ in range(4):
        job.trainer.take_step(reals)
        assert [one.step - job.state.step for one in job.trainer._stage.controls._coming] == [0, 1]
    assert made and threading.main_thread() not in made


@pytest.mark.parametrize("more", [{}, dict(micro_batch=2), dict(bitwise=True), dict(precision="float16")])
def test_between_a_gpus_programs_no_value_goes_through_the_host(like_a_gpu, monkeypatch, more):
    """The wheel lists its GPU kernels, with the arguments that they keep in the host's memory."""
    from tensorflow.python.framework import kernels

    def is_on_the_device(op):
        types = {name: value.type for name, value in op.node_def.attr.items()}
        data = {arg.name for arg in op.op_def.input_arg if arg.type_attr == "T"}
        return any(
            kernel.device_type in ("GPU", "DEFAULT")
            and all(types[c.name] in c.allowed_values.list.type for c in kernel.constraint)
            and not data & set(kernel.host_memory_arg)
            for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
        )

    overlap(monkeypatch)
    graph = graph_of(job_for(**TINY | more))
    computed = [op for op in graph.get_operations() if any(x.op.type != "Const" for x in op.inputs)]
    assert {op.type for op in computed if not is_on_the_device(op)} == set()
    assert tf.int32 not in {x.dtype for x in graph.inputs}  # which is always on the host
