"""Runs seeds of the cluster's simulation: python -m tests.simulation FIRST [COUNT]"""

import logging
import sys
import traceback
from collections import Counter
from hashlib import sha256

from tests.simulation.world import simulate


def main():
    first, count = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1
    logging.disable(logging.NOTSET if count == 1 else logging.CRITICAL)
    seen, failed, digest = Counter(), [], sha256()
    for seed in range(first, first + count):
        try:
            world = simulate(seed)
        except Exception:
            print(f"seed {seed} failed:\n{traceback.format_exc()}", flush=True)
            failed.append(seed)
            continue
        seen.update(world.seen.keys())
        digest.update(repr(world.history).encode())
        if count == 1:
            print(*world.history, sep="\n")
    print("seeds with each event:", dict(sorted(seen.items())))
    print(f"{count - len(failed)} passed, {len(failed)} failed; digest {digest.hexdigest()[:16]}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
