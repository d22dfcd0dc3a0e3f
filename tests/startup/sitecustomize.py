"""Every Python that a test starts runs this. Collecting torch's objects takes a third of its import and its exit."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
