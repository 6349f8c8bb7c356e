"""Keep a run going as workers fail, come and go. The flags after -- are those of `train`:

gan-dist elastic --discover 'cat hosts.txt' --min-workers 2 --max-workers 8 -- --data photos --batch-size 128
"""

import threading
from collections.abc import Sequence

from gan_dist import cli
from gan_dist.distributed.supervision import signals
from gan_dist.distributed.supervision.elastic import ElasticSettings, Supervisor
from gan_dist.settings.flags import Parser
from gan_dist.settings.schema import check


def main(argv: Sequence[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    settings = ElasticSettings(
        **check(ElasticSettings, Parser("elastic", __doc__, ElasticSettings).given(argv[:split]))
    )
    stop = threading.Event()
    with signals.deferred(stop, *signals.STOPPING, *signals.WARNING):
        return Supervisor(settings, argv[split + 1 :], stop).run()


if __name__ == "__main__":
    cli.run(main)
