"""Seeded schedules of cuts, duplicates, reordering and clock jumps, with invariants checked.

    python -m benchmarks.storms machine --count 10000
    python -m benchmarks.storms service --count 150
    python -m benchmarks.storms masked --count 50
    python -m benchmarks.storms repeating --count 50
    python -m benchmarks.storms service --first 17 --count 1 --trace

The service's stores are SQLite and a folder, or those of `tests.support.servers` if it runs under
that with EMBERFL_TEST_STORES=shared.
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from emberfl_aggregator.store.stores import Stores, StoreUrls
from tests.proof.machine_storm import MachineStorm
from tests.proof.masked_storm import MaskedStorm
from tests.proof.repeating_storm import RepeatingMaskedStorm, RepeatingStorm
from tests.proof.service_storm import ServiceStorm
from tests.support.servers import chosen_urls

ON_THE_SERVICE = {
    "service": ServiceStorm,
    "masked": MaskedStorm,
    "repeating": RepeatingStorm,
    "repeating-masked": RepeatingMaskedStorm,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("on", choices=["machine", *ON_THE_SERVICE])
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    options = parser.parse_args()
    seen, failed = Counter(), []
    with tempfile.TemporaryDirectory() as scratch:
        make = MachineStorm
        if options.on != "machine":
            kind = ON_THE_SERVICE[options.on]
            make = partial(kind, stores=Stores(StoreUrls(Path(scratch), **chosen_urls())))
        for seed in range(options.first, options.first + options.count):
            storm = make(seed)
            try:
                storm.run()
            except Exception:
                failed.append(seed)
                print(f"seed {seed}: {traceback.format_exc(limit=-4)}", flush=True)
            seen += storm.seen
            if options.trace:
                print(*storm.trace, sep="\n")
    print(*(f"{count:>9,} {what}" for what, count in sorted(seen.items())), sep="\n")
    print(f"{options.count:,} schedules in {time.process_time():.0f} CPU-s; failed: {failed}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
