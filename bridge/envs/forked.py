"""Lets a forked process step a JAX env, which it cannot do itself: JAX's threads do not survive a fork.

Gymnasium's async vector env and SB3's `SubprocVecEnv` may fork their workers. Such a worker starts a fresh Python, and
sends it each call through a pipe.
"""

import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

from tandemrl._errors import RunError
from tandemrl.bridge.envs.numpy_batch import JaxBatch
from tandemrl.jaxenvs.gymnasium_ids import REGISTERED_IN
from tandemrl.jaxenvs.registry import make


def open_batch(env_id: str, kwargs: dict[str, Any], num_envs: int, limit: int | None) -> JaxBatch:
    """A `JaxBatch` of a built-in env or, in a forked process, something that acts as one."""
    if os.getpid() == REGISTERED_IN:
        return JaxBatch(make(env_id, **kwargs), num_envs, limit)
    return _RemoteBatch(env_id, kwargs, num_envs, limit)  # type: ignore[return-value]


class _RemoteBatch:
    """Stands for a `JaxBatch` in another process, which ends when this one closes the pipe or ends itself."""

    def __init__(self, *arguments: Any) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps Ctrl-C from it. The path makes it import what this process has.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "JAX_PLATFORMS": "cpu"},
                start_new_session=True,
            )
        self._pipe = Connection(ours.detach())
        self.num_envs = self._call("open", *arguments)

    def __getattr__(self, method: str) -> Any:
        return lambda *args, **kwargs: self._call(method, *args, **kwargs)

    def close(self) -> None:
        self._pipe.close()
        self._process.wait()

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            self._pipe.send((method, args, kwargs))
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RunError(f"The env's process has ended, with status {self._process.wait()}.") from None
        if error is not None:
            raise error
        return result


def _serve(pipe: Connection) -> None:
    while True:
        try:
            method, args, kwargs = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            if method == "open":
                batch = open_batch(*args)
            reply = batch.num_envs if method == "open" else getattr(batch, method)(*args, **kwargs), None
        except Exception as error:
            pipe.send((None, error))
        else:
            pipe.send(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
