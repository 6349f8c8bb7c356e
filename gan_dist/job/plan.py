"""Print a short summary of what a job is about to do."""

import socket
from collections import Counter
from collections.abc import Sequence

from gan_dist import console
from gan_dist.data.dataset import Decoded
from gan_dist.data.images.coding import sides_of_domains
from gan_dist.data.loading.cache_or_stream import amount
from gan_dist.distributed.cluster import join
from gan_dist.job.memory import planned_ranks
from gan_dist.job.planning import MemoryPlan
from gan_dist.job.prepare import Job
from gan_dist.protocol.registry import is_built_in, short_name
from gan_dist.runtime import devices, hardware
from gan_dist.runtime.threads import thread_count
from gan_dist.settings.training import Settings

_SMALL_SET = 10_000


def show_plan(job: Job, memory: MemoryPlan, of_callbacks: Sequence[tuple[str, str]]) -> None:
    """All ranks call this together."""
    s, cluster, state = job.settings, job.cluster, job.state
    hidden = devices.hidden_gpus() if s.device == "auto" and not s.tpu else None
    planned = planned_ranks(s, cluster)
    device = f"TPU {s.tpu}" if s.tpu else hardware.describe(thread_count(planned, s.bitwise) if planned > 1 else None)
    ranks = cluster.gather((socket.gethostname(), device, hidden)) * planned
    library = join.library_for(s.comm, planned) if planned > 1 else cluster.name
    library += " and shared memory" if job.trainer.sharding else ""
    machines = list(dict.fromkeys(cluster.gather(hardware.arithmetic()))) if s.bitwise else []
    kinds = "; ".join(f"{count} x {kind}" for kind, count in Counter(kind for _, kind, _ in ranks).items())
    hosts = len({host for host, _, _ in ranks})
    parameters = ", ".join(f"{name} {network.count_params():,}" for name, network in state.model.networks.items())
    height, width, channels = state.model.data_spec.shape
    lines = [("model", f"{short_name(s.model)}, preset {s.preset}, {width}x{height}x{channels}")]
    if job.choice:
        lines.append(("auto", f"{job.choice.reason}; a batch of {s.batch_size}"))
    lines.append(("parameters", parameters))
    for dataset in job.datasets:
        summary = dataset.summary
        names = ", ".join(summary.classes[:4]) + (", ..." if len(summary.classes) > 4 else "")
        classes = f" in {len(summary.classes)} classes ({names})" if summary.classes else ""
        lines.append(("data", f"{len(dataset):,} images{classes} from {summary.label}"))
        if summary.reading:
            lines.append(("", f"read {summary.reading}"))
        if summary.converted or summary.ignored or summary.rejected or summary.left_out:
            lines.append(("", f"files: {summary.counts()}"))
    if s.sides:
        lines.append(("direction", " to ".join(s.sides[side] for side in sides_of_domains(s, True, 2))))
    if s.background != Settings.background:
        lines.append(("background", f"{s.background}, under transparent pixels"))
    if s.patches_per_image:
        lines.append(("patches", f"{s.patches_per_image} from an image each time that it is read"))
    if s.flip:
        lines.append(("flips", "images are mirrored at random; --no-flip if left and right matter"))
    lines.append(("loading", _loading(job)))
    replicas = f" of {cluster.replicas} devices" if cluster.replicas > 1 else ""
    precision = s.precision + (", bitwise" if s.bitwise else "")
    if s.compress == "float16":
        precision += ", all-reduced as float16"
    lines += [
        ("ranks", f"{len(ranks)}{replicas} on {hosts} host{'s' if hosts > 1 else ''}, {s.sync} over {library}"),
        ("devices", f"{kinds}, XLA" if cluster.accelerated else kinds),
        ("precision", precision),
        *[("", f"the same bits need {machine}") for machine in machines[:1]],
        ("batch", f"{s.batch_size}, as {s.batch_size // s.group_size} groups of {s.group_size}"),
    ]
    if job.remark:
        lines.append(("", job.remark))
    lines += [("", remark) for remark in memory.remarks]
    lines += [("memory", str(estimate)) for estimate in memory.estimates]
    lines.append(("steps", f"{s.steps}, resuming at {state.step}" if state.step else str(s.steps)))
    phases = state.model.phases(state.stage)
    for start in sorted({phase.start for phase in phases if phase.trains and 0 < phase.start < s.steps}):
        losses = [name for phase in phases if phase.start == start for name in phase.trains]
        lines.append(("", f"the losses {' and '.join(losses)} begin after step {start}"))
    lines += of_callbacks
    lines.append(("run folder", str(job.folder.path)))
    if s.backup:
        lines.append(("backup", s.backup))
    if job.is_default_model and s.data:
        lines.append(("hint", f"{s.model} is only the default: --model auto picks a model and a size for this data"))
    elif _projected_would_do_better(job):
        lines.append(("hint", "on a small set of colour photos, --model projected learns far sooner"))
    console.say("\n".join(f"{name:<11} {text}" for name, text in lines))
    if len(machines) > 1:
        console.warn(f"--bitwise needs ranks that round alike, and these differ: {'; '.join(machines)}.")
    for rank, (_, _, warning) in enumerate(ranks[: cluster.size]):
        if warning:
            console.warn(f"rank {rank}: {warning}")
    for dataset in job.datasets:
        for warning in dataset.summary.warnings():
            console.warn(warning)


def _loading(job: Job) -> str:
    cached = [dataset for dataset in job.datasets if isinstance(dataset, Decoded)]
    if not cached:
        return f"streamed, {job.mode.reason}"
    size = amount(
        sum(dataset.pixels.nbytes + (dataset.wholes.rows.nbytes if dataset.wholes else 0) for dataset in cached)
    )
    return f"cached, {job.mode.reason} ({size})" if job.mode.reason else f"cached, as the decoded images take {size}"


def _projected_would_do_better(job: Job) -> bool:
    model, dataset = job.state.model, job.datasets[0]
    is_rival = is_built_in(job.model_class) and "generate" in model.abilities and not model.frozen_networks
    fits = len(dataset) <= _SMALL_SET and model.data_spec.shape[0] >= 32 and dataset.channels == 3
    return is_rival and fits and not (job.resumed or job.settings.init_from or job.choice)
