"""Turns speculation off. A reply to random tokens soon loops, so drafts would flatter its speed."""

import json

NO_DRAFTS = json.dumps({"num_speculative_tokens": 0}, separators=(",", ":"))
