"""Build a Noto-to-Twemoji set for CycleGAN from two npm packages:

    npm pack emoji-datasource-google@16.0.0 emoji-datasource-twitter@16.0.0
    python examples/make_emoji_set.py emoji-datasource-{google,twitter}-16.0.0.tgz noto2twemoji.zip

Noto Emoji is by Google (Apache-2.0). Twemoji is by Twitter and contributors (CC BY 4.0).
"""

import random
import sys
import tarfile
import zipfile
from pathlib import PurePosixPath


def pictures(package: str) -> dict[str, bytes]:
    """The 64-pixel emoji of one code point, which leaves out flags and skin tones."""
    found = {}
    with tarfile.open(package) as archive:
        for member in archive:
            path = PurePosixPath(member.name)
            if (
                path.parent.name == "64"
                and "-" not in path.stem.removesuffix("-fe0f")
                and (file := archive.extractfile(member))
            ):
                found[path.name] = file.read()
    return found


noto, twemoji = pictures(sys.argv[1]), pictures(sys.argv[2])
names = sorted(noto.keys() & twemoji.keys())
random.Random(0).shuffle(names)
# No emoji is in both training folders, so the model never sees a pair.
splits = {"testA": names[:200], "testB": names[:200], "trainA": names[200::2], "trainB": names[201::2]}
with zipfile.ZipFile(sys.argv[3], "w") as out:
    for folder, chosen in splits.items():
        for name in chosen:
            out.writestr(f"{folder}/{name}", (noto if folder.endswith("A") else twemoji)[name])
        print(folder, len(chosen))
