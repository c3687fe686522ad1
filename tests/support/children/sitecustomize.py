"""Runs first in each Python process that a test starts, and halves the time to import Ray Serve."""

import gc
import sys

# Imports make many objects and no garbage.
gc.set_threshold(20_000)
# Serve imports it if it can. Only Ray Data needs it, and a user's install has neither.
sys.modules["pandas"] = None
