"""gan_dist against its peers: the same networks, batch and ranks, in turn, for several rounds."""

import argparse
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from common import HERE, TRAIN, call, horovodrun, rate, train

# The flags of each case, and the steps that are timed.
CASES = {
    "mnist": ("--preset mnist --batch-size 128", 45),
    "radford": ("--preset radford --updates simultaneous --max-images 1000", 9),
    "cyclegan": ("--model cyclegan --preset paper --image-size 128 --batch-size 2 --max-images 100", 6),
    "default": ("", 300),
}
RATIOS = [
    *(("mnist", "gan_dist", peer) for peer in ("PyTorch", "plain Horovod", "MultiWorker", "no exchange")),
    ("mnist", "bitwise", "float32"),
    ("radford", "gan_dist", "PyTorch"),
    ("cyclegan", "gan_dist", "PyTorch"),
    ("default", "4 ranks", "gan_dist"),
]


def contenders(case: str, scale: int, precisions: Sequence[str]) -> dict[str, Callable[[], float]]:
    flags, steps = CASES[case][0], CASES[case][1] * scale

    def ours(more: str = "", ranks: int = 2, program: Sequence[object] = TRAIN) -> float:
        with tempfile.TemporaryDirectory() as out:
            length = f"--steps {steps + steps // 3 + 1} --log-every {steps // 3}"
            return rate(train(horovodrun(ranks), f"{flags} {length} {more}", Path(out), program))

    def peer(*command: object) -> float:
        return float(re.findall(r"images_per_second (\S+)", call(*command, steps))[0])

    def pytorch(precision: str) -> Callable[[], float]:
        launcher = [HERE.parent / ".venv-torch/bin/torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        return lambda: peer("env", "GLOO_SOCKET_IFNAME=lo", *launcher, HERE / "peers/pytorch.py", case, precision)

    if case == "default":
        return {"gan_dist": ours, "4 ranks": lambda: ours(ranks=4)}
    found = {"gan_dist": ours, **{f"PyTorch {precision}": pytorch(precision) for precision in precisions}}
    if case == "mnist":
        found["no exchange"] = lambda: ours(program=[HERE / "altered.py", "no-exchange"])
        found["plain Horovod"] = lambda: peer(*horovodrun(2), HERE / "peers/stock_keras.py", "horovod")
        found["MultiWorker"] = lambda: peer(*horovodrun(2), HERE / "peers/stock_keras.py", "multi-worker")
        found["float32"] = lambda: ours("--precision float32")
        found["bitwise"] = lambda: ours("--bitwise")
    return found


def spread(values: Sequence[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=int, default=1, help="time this many times as many steps")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    options = parser.parse_args()
    narrow = re.search(r"avx512_bf16|amx_bf16", Path("/proc/cpuinfo").read_text())
    precisions = ["bfloat16", "float32"] if narrow else ["float32"]
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    for number in range(1, options.rounds + 1):
        for case in options.cases:
            for name, measure in contenders(case, options.scale, precisions).items():
                rates[case, name].append(measure())
                print(f"round {number}  {case:<9}{name:<18}{rates[case, name][-1]:8.2f} images/s", flush=True)
    print("\nImages a second: median (least to most)")
    for (case, name), values in rates.items():
        print(f"{case:<9}{name:<18}{spread(values, 2)}")
    print("\nRatios within a round, against PyTorch's better precision in that round")
    for case, top, bottom in RATIOS:
        if case in options.cases:
            rivals = [values for (c, name), values in rates.items() if c == case and name.startswith(bottom)]
            ratios = [own / max(others) for own, *others in zip(rates[case, top], *rivals, strict=True)]
            print(f"{case:<9}{f'{top} / {bottom}':<28}{spread(ratios, 2)}")


if __name__ == "__main__":
    main()
