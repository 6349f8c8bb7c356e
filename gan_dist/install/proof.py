"""One rank of the job that tests a Horovod build. Its arguments are CPU or GPU, and the number of ranks."""

import sys


def prove(kind: str, ranks: int) -> None:
    import tensorflow as tf  # isort: skip
    import horovod.tensorflow as hvd

    hvd.init()
    if hvd.size() != ranks:
        sys.exit(f"proof: error: {ranks} ranks were started, and Horovod sees {hvd.size()}.")
    gpus = tf.config.list_physical_devices("GPU") if kind == "GPU" else []
    if kind == "GPU" and len(gpus) < ranks:
        sys.exit(f"proof: error: the driver has {ranks} GPUs, and TensorFlow sees {len(gpus)}.")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    tf.config.set_visible_devices(gpus[hvd.local_rank() : hvd.local_rank() + 1], "GPU")

    # A convolution under XLA, as in a training step, needs a cuDNN and a ptxas that know the card.
    @tf.function(jit_compile=True)
    def convolve(images: tf.Tensor) -> tf.Tensor:
        return tf.nn.conv2d(images, tf.ones((2, 2, 8, 8)) / 32, 1, "VALID")

    with tf.device(f"{kind}:0"):
        # Outside XLA, Cast, Mul and AddV2 use TensorFlow's own kernels, which an old driver cannot load on a new GPU.
        images = tf.cast(tf.fill((4, 16, 16, 8), tf.constant(hvd.rank() / 2, tf.float16)), tf.float32) * 2 + 1
        total = hvd.mpi_ops._allreduce(convolve(images), "proof", hvd.Sum)
    if f"device:{kind}" not in total.device:
        sys.exit(f"proof: error: the all-reduce ran on {total.device}.")
    if not abs(total.numpy() - ranks * (ranks + 1) / 2).max() < 0.01:
        sys.exit("proof: error: the all-reduce gave a wrong sum.")


if __name__ == "__main__":
    prove(sys.argv[1], int(sys.argv[2]))
