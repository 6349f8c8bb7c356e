"""A folder in the cache for one job's downloads."""

import contextlib
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from gan_dist.cache import holding, key_of
from gan_dist.files import cache_folder, locked, writing


class Scratch:
    """It is removed with this object, or after a kill by the next job, which finds its lock free.

    Each user has their own, since a cache may be shared.
    """

    def __init__(self) -> None:
        above, held = cache_folder(f"downloads-{key_of(os.path.expanduser('~'))[:8]}"), contextlib.ExitStack()
        with writing(above), holding(above / "lock"):
            for other in list(above.glob("job-*")):
                with contextlib.suppress(OSError), locked(other / "lock", wait=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(other, ignore_errors=True)
            own = Path(tempfile.mkdtemp(prefix="job-", dir=above))
            held.callback(shutil.rmtree, own, ignore_errors=True)
            held.enter_context(locked(own / "lock"))
        self.path = own / "run"
        self.close = weakref.finalize(self, held.close)
