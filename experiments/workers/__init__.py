"""Workers train runs on behalf of a driver: inside its process, in processes of their own, or on a Ray cluster.

The driver is the process that the user started. It decides what is trained and keeps the files. It hands `Job`s to
the `Worker`s of a `Pool`, and behind each worker a `Trainer` does the training. Only `trainer` imports torch and JAX.
"""
