"""gan_dist against its peers: the same networks, batch and ranks, in turn, for several rounds."""

import argparse
import os
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from common import HERE, TRAIN, call, horovodrun, rate, train
from network import hidden_share

# The flags of each case, and the steps that are timed.
CASES = {
    "mnist": ("--preset mnist --batch-size 128", 45),
    "radford": ("--preset radford --updates simultaneous --max-images 1000", 9),
    "cyclegan": ("--model cyclegan --preset paper --image-size 128 --batch-size 2 --max-images 100", 6),
    "stylegan2": (
        "--model stylegan2 --channels 3 --no-conditional --base 2048 --most-width 128 --batch-size 32 "
        "--augment none --r1 0 --lazy-every 1 --path-weight 0",
        18,
    ),
    "default": ("", 300),
}
CPU = Path("/proc/cpuinfo").read_text()
PRECISIONS = ["bfloat16", "float32"] if re.search(r"avx512_bf16|amx_bf16", CPU) else ["float32"]
AVX2 = ["env", "ONEDNN_MAX_CPU_ISA=AVX2", "ATEN_CPU_CAPABILITY=avx2", "MKL_ENABLE_INSTRUCTIONS=AVX2"]
FASTEST = f"gan_dist {PRECISIONS[0]}"
RATIOS = [
    ("gan_dist fastest", "PyTorch fastest"),
    *((f"gan_dist {kind}", f"PyTorch {kind}") for kind in (*PRECISIONS, "float32 AVX2")),
    ("gan_dist float32", "plain Horovod float32"),
    ("gan_dist float32", "MultiWorker float32"),
    ("bitwise", "gan_dist float32"),
    (FASTEST, "no exchange"),
    ("4 ranks", FASTEST),
]


def contenders(case: str, scale: int) -> dict[str, Callable[[], float]]:
    """Those that are compared run one after the other."""
    flags, steps = f"{CASES[case][0]} --device cpu", CASES[case][1] * scale
    flags += f" --steps {steps + steps // 3 + 1} --log-every {steps // 3}"

    def ours(
        more: str = "", ranks: int = 2, program: Sequence[object] = TRAIN, env: Sequence[str] = ()
    ) -> Callable[[], float]:
        def measure() -> float:
            with tempfile.TemporaryDirectory() as out:
                return rate(train([*env, *horovodrun(ranks)], f"{flags} {more}", Path(out), program))

        return measure

    def peer(*command: object) -> Callable[[], float]:
        return lambda: float(re.findall(r"images_per_second (\S+)", call(*command, steps))[0])

    def pytorch(precision: str, env: Sequence[str] = ("env",)) -> Callable[[], float]:
        launcher = [HERE.parent / ".venv-torch/bin/torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        return peer(*env, "GLOO_SOCKET_IFNAME=lo", *launcher, HERE / "peers/pytorch.py", case, precision, "cpu")

    if case == "default":
        return {FASTEST: ours(), "4 ranks": ours(ranks=4)}
    found = {"no exchange": ours(program=[HERE / "altered.py", "no-exchange"])} if case == "mnist" else {}
    for precision in PRECISIONS:
        found |= {f"gan_dist {precision}": ours(f"--precision {precision}"), f"PyTorch {precision}": pytorch(precision)}
    if case == "mnist":
        found["plain Horovod float32"] = peer(*horovodrun(2), HERE / "peers/stock_keras.py", "horovod")
        found["MultiWorker float32"] = peer(*horovodrun(2), HERE / "peers/stock_keras.py", "multi-worker")
        found["bitwise"] = ours("--bitwise")
    if case in ("mnist", "radford"):
        found |= {"gan_dist float32 AVX2": ours(env=AVX2), "PyTorch float32 AVX2": pytorch("float32", AVX2)}
    return found


def figures(case: str, scale: int) -> dict[str, float]:
    """Of one round."""
    if case == "overhead":
        return {
            "empty calls a step": float(
                call("taskset", "-c", min(os.sched_getaffinity(0)), sys.executable, HERE / "overhead.py").split()[-1]
            )
        }
    if case == "overlap":
        return {"hidden share of the exchange": hidden_share(CASES["radford"][0])} if os.geteuid() == 0 else {}
    rates = {name: measure() for name, measure in contenders(case, scale).items()}
    found = {f"{name}, images/s": value for name, value in rates.items()}
    for who in ("gan_dist", "PyTorch") if case != "default" else ():
        rates[f"{who} fastest"] = max(rates[f"{who} {precision}"] for precision in PRECISIONS)
    return found | {
        f"{top} / {bottom}": rates[top] / rates[bottom] for top, bottom in RATIOS if {top, bottom} <= set(rates)
    }


def main() -> None:
    cases = [*CASES, "overlap", "overhead"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="time this many times as many steps")
    parser.add_argument("--cases", nargs="+", default=cases, choices=cases, help="overlap needs root and sshd")
    options = parser.parse_args()
    rows: dict[tuple[str, str], list[float]] = defaultdict(list)
    for number in range(1, options.rounds + 1):
        for case in options.cases:
            for name, value in figures(case, options.scale).items():
                rows[case, name].append(value)
                print(f"round {number}  {case:<10}{name:<46}{value:8.2f}", flush=True)
    print("\nMedian (least to most) on", *re.findall(r"model name\s*: (.*)", CPU)[:1], "in", " and ".join(PRECISIONS))
    for (case, name), values in rows.items():
        print(f"{case:<10}{name:<46}{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
