"""Reinforcement learning in PyTorch, on environments that run as compiled JAX programs.

Public names are imported on first use, so `import tandemrl` loads neither torch nor JAX. It does enter the built-in
envs in Gymnasium's registry.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from tandemrl._moved import forward_moved_modules as _forward_moved_modules
from tandemrl._version import __version__ as __version__
from tandemrl.jaxenvs.gymnasium_ids import register_all as _register_with_gymnasium

if TYPE_CHECKING:
    from tandemrl._errors import DivergedError as DivergedError
    from tandemrl._errors import LoweringError as LoweringError
    from tandemrl._errors import RunError as RunError
    from tandemrl.agents.progress import Progress as Progress
    from tandemrl.agents.replay import ReplayBuffer as ReplayBuffer
    from tandemrl.bridge.collector import Collector as Collector
    from tandemrl.bridge.envs.cleanrl import make_cleanrl_vec as make_cleanrl_vec
    from tandemrl.bridge.interop.dlpack import to_jax as to_jax
    from tandemrl.bridge.interop.dlpack import to_torch as to_torch
    from tandemrl.bridge.jit import jit as jit
    from tandemrl.bridge.scan import scan as scan
    from tandemrl.bridge.vector import make_vec as make_vec
    from tandemrl.bridge.vmap import vmap as vmap
    from tandemrl.experiments.api import resume as resume
    from tandemrl.experiments.api import train as train
    from tandemrl.experiments.evaluation.api import evaluate as evaluate
    from tandemrl.experiments.runs.exporting import export as export
    from tandemrl.experiments.runs.loading import load as load
    from tandemrl.experiments.tuning.study import tune as tune
    from tandemrl.jaxenvs.checker import check_env as check_env
    from tandemrl.jaxenvs.core import Env as Env
    from tandemrl.jaxenvs.core import Step as Step
    from tandemrl.jaxenvs.registry import make as make
    from tandemrl.jaxenvs.registry import register as register
    from tandemrl.jaxenvs.wrappers.base import Wrapper as Wrapper
    from tandemrl.jaxenvs.wrappers.frame_stack import FrameStack as FrameStack
    from tandemrl.jaxenvs.wrappers.randomize import Randomize as Randomize
    from tandemrl.jaxenvs.wrappers.repeat import ActionRepeat as ActionRepeat
    from tandemrl.jaxenvs.wrappers.sticky import StickyActions as StickyActions
    from tandemrl.jaxenvs.wrappers.transform import TransformObservation as TransformObservation
    from tandemrl.jaxenvs.wrappers.transform import TransformReward as TransformReward

_HOMES = {
    "ActionRepeat": "jaxenvs.wrappers.repeat",
    "Collector": "bridge.collector",
    "DivergedError": "_errors",
    "Env": "jaxenvs.core",
    "FrameStack": "jaxenvs.wrappers.frame_stack",
    "LoweringError": "_errors",
    "Progress": "agents.progress",
    "Randomize": "jaxenvs.wrappers.randomize",
    "ReplayBuffer": "agents.replay",
    "RunError": "_errors",
    "Step": "jaxenvs.core",
    "StickyActions": "jaxenvs.wrappers.sticky",
    "TransformObservation": "jaxenvs.wrappers.transform",
    "TransformReward": "jaxenvs.wrappers.transform",
    "Wrapper": "jaxenvs.wrappers.base",
    "check_env": "jaxenvs.checker",
    "evaluate": "experiments.evaluation.api",
    "export": "experiments.runs.exporting",
    "jit": "bridge.jit",
    "load": "experiments.runs.loading",
    "make": "jaxenvs.registry",
    "make_cleanrl_vec": "bridge.envs.cleanrl",
    "make_vec": "bridge.vector",
    "register": "jaxenvs.registry",
    "resume": "experiments.api",
    "scan": "bridge.scan",
    "to_jax": "bridge.interop.dlpack",
    "to_torch": "bridge.interop.dlpack",
    "train": "experiments.api",
    "tune": "experiments.tuning.study",
    "vmap": "bridge.vmap",
}
__all__ = list(_HOMES)

_forward_moved_modules()
_register_with_gymnasium()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tandemrl' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(f"tandemrl.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
