"""What a job is about to do, in a few lines."""

import socket
from collections import Counter

from gan_dist import console
from gan_dist.cluster import devices, join
from gan_dist.training.job import Job
from gan_dist.training.registry import short_name


def show_plan(job: Job) -> None:
    """All ranks call this together."""
    trainer = job.trainer
    s, cluster = trainer.settings, trainer.cluster
    hidden = devices.hidden_gpus() if s.device == "auto" and not s.tpu else None
    planned = (s.workers or 1) if cluster.size == 1 else 1
    device = (
        f"TPU {s.tpu}" if s.tpu else devices.describe(devices.thread_count(planned, s.bitwise) if planned > 1 else None)
    )
    ranks = cluster.gather((socket.gethostname(), device, hidden)) * planned
    library = join.library_for(s.comm, planned) if planned > 1 else cluster.name
    machines = list(dict.fromkeys(cluster.gather(devices.arithmetic()))) if s.bitwise else []
    kinds = "; ".join(f"{count} x {kind}" for kind, count in Counter(kind for _, kind, _ in ranks).items())
    hosts = len({host for host, _, _ in ranks})
    parameters = ", ".join(f"{name} {network.count_params():,}" for name, network in trainer.model.networks.items())
    lines = [("model", f"{short_name(s.model)}, preset {s.preset}, {s.image_size}x{s.image_size}x{s.channels}")]
    lines.append(("parameters", parameters))
    for dataset in job.datasets:
        summary = dataset.summary
        classes = f" in {len(summary.classes)} classes" * bool(summary.classes)
        lines.append(("data", f"{len(dataset):,} images{classes} from {summary.label}"))
        if summary.reading:
            lines.append(("", f"read {summary.reading}"))
        elif summary.converted or summary.ignored or summary.rejected or summary.left_out:
            lines.append(("", f"files: {summary.counts()}"))
    replicas = f" of {cluster.replicas} devices" * (cluster.replicas > 1)
    lines += [
        ("ranks", f"{len(ranks)}{replicas} on {hosts} host{'s' * (hosts > 1)}, {s.sync} over {library}"),
        ("devices", kinds + ", XLA" * cluster.accelerated),
        ("precision", s.precision + ", bitwise" * s.bitwise + ", exchanged as float16" * (s.compress == "float16")),
        *[("", f"the same bits need {machine}") for machine in machines[:1]],
        ("batch", f"{s.batch_size}, as {s.batch_size // s.group_size} groups of {s.group_size}"),
        *[("", job.remark)] * bool(job.remark),
        ("steps", f"{s.steps}" + f", resuming at {trainer.step}" * bool(trainer.step)),
        ("run folder", str(job.folder.path)),
    ]
    console.say("\n".join(f"{name:<11} {text}" for name, text in lines))
    if len(machines) > 1:
        console.warn(f"--bitwise needs ranks that round alike, and these differ: {'; '.join(machines)}.")
    for rank, (_, _, warning) in enumerate(ranks[: cluster.size]):
        if warning:
            console.warn(f"rank {rank}: {warning}")
    for dataset in job.datasets:
        for warning in dataset.summary.warnings():
            console.warn(warning)
