"""Runs at the start of each process that the tests start.

Importing torch and Lightning makes a great many objects that never become garbage. Searching them for cycles, on the
way and again at exit, would take half of a short process's time.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
