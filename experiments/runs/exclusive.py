"""The lock by which the runs of one process take turns."""

import threading

ONE_RUN = threading.RLock()
"""A run seeds torch's generator and sets its number of threads, and those serve the whole process. So a run in another
thread waits until this one is over."""
