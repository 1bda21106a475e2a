"""A run's settings, from the agent's defaults, a preset, a config file and flags. Later ones win."""

import os
import tomllib
import warnings
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tomli_w
from gymnasium.spaces import Box

from tandemrl._errors import InputError, unknown
from tandemrl.experiments.config import gpus
from tandemrl.experiments.config.agent_files import AGENT_COPY, AgentFile
from tandemrl.experiments.config.env_recipe import EnvRecipe, as_ranges
from tandemrl.experiments.config.options import Option, options_in_class, replaced_option
from tandemrl.experiments.config.toml_files import read_toml
from tandemrl.experiments.config.upgrade import upgraded
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS
from tandemrl.jaxenvs.registry import canonical_id, make


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that every run has, whatever its agent. Their docstrings are the texts of `--help`."""

    env_id: str = ""
    """The environment to train on. `tandemrl envs` lists the built-in ones."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments for the environment, as in size=9."""
    eval_env_id: str | None = None
    """Score the policy on this environment, whose spaces have to fit. It gets neither --env-kwargs nor --randomize."""
    eval_env_kwargs: dict[str, Any] | None = None
    """Score the policy on the environment with these arguments, in place of all of --env-kwargs."""
    self_play: bool = False
    """In a game of two players who take turns, let the policy move for both."""
    opponent: str | None = None
    """In a game, score the policy against the run in this folder, or against "random" moves (the default)."""
    frame_stack: int = 1
    """Observe the last N observations, stacked on a new leading axis. 1 leaves them as they are."""
    action_repeat: int = 1
    """Play each action N times, and sum the rewards. Steps and episode lengths then count the agent's actions."""
    randomize: dict[str, Any] = field(default_factory=dict)
    """Draw these parameters of the environment anew for each episode, as in g=8:12. The evaluation draws them too,
    except those that --eval-env-kwargs sets."""
    preset: str | None = None
    """A named set of the agent's options, or "none" (default: the one tuned for the environment)."""
    config: str | None = None
    """A TOML file of options. Give a run's config.toml to repeat that run."""
    run_dir: str | None = None
    """A new or empty folder for the run (default: runs/ENV-AGENT-SEED-TIME)."""
    track: bool = True
    """Log to MLflow: at MLFLOW_TRACKING_URI, or else in ./mlflow.db."""
    device: str | None = None
    """Where to run: cpu, cuda or cuda:N (default: cuda if both torch and JAX have it)."""
    cuda: bool = True
    """Use a GPU if there is one. --no-cuda means --device cpu."""
    torch_deterministic: bool = True
    """On a GPU, keep cuDNN and XLA to their deterministic algorithms."""
    exp_name: str | None = None
    """A name to use instead of the agent's, for the run's folder, its MLflow run and its saved model."""
    tensorboard: bool = False
    """Also write the metrics as TensorBoard events, in the run folder."""
    capture_video: bool = False
    """Save a GIF of the greedy policy at each fifth of the run, under videos/ in the run folder."""
    save_model: bool = False
    """Also save the networks in CleanRL's format (DQN, DDPG and TD3 only). checkpoint.pt is always saved."""
    eval_episodes: int = 100
    """Greedy episodes in the final evaluation."""
    eval_every: int | None = None
    """Also score the greedy policy every N steps, and keep the best one in best.pt."""
    init_from: str | None = None
    """Start from the networks and normalisers of the run in this folder, or from the policy in its best.pt."""
    quiet: bool = False
    """Print nothing but warnings and errors."""
    checkpoint_every: int | None = None
    """Steps between checkpoints (default: one every two minutes)."""
    threads: int | None = None
    """Torch's CPU threads (default: 1 for small networks and under --jit, otherwise torch's own choice)."""
    whole_rounds: bool | None = None
    """With --jit, compile a rollout and its updates as one program (default: on a GPU, or with 1e6 steps or more)."""
    legacy_spaces: bool = False
    """Choose encoders and action ranges as a run did whose config.toml lacks this option. Such a run turns it on."""
    shapes_only: bool = False
    """Guess the axis of stacked frames from the shape, and ignore a Gymnasium env's mask in info or action_masks().
    A stored run whose config.toml lacks this option was made that way, and turns it on."""

    def __post_init__(self) -> None:
        for name in ("frame_stack", "action_repeat", "eval_episodes", "eval_every", "checkpoint_every", "threads"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}.")
        if not self.cuda and self.device not in (None, "cpu"):
            raise InputError(f"--no-cuda and --device {self.device} contradict each other.")

    @property
    def any_gpu(self) -> bool:
        """Whether a worker may be given a GPU of its own."""
        return self.cuda and self.device in (None, "cuda")

    @property
    def on_the_cpu(self) -> bool:
        """Whether the run is to use the CPU, even if there is a GPU."""
        return not self.cuda or self.device == "cpu"

    @property
    def training_env(self) -> EnvRecipe:
        """The environment that the run trains on."""
        wrappers = self.frame_stack, self.action_repeat, self.randomize, self.shapes_only, self.self_play
        return EnvRecipe(self.env_id, self.env_kwargs, *wrappers)

    @property
    def evaluation_env(self) -> EnvRecipe:
        """The environment that the run is scored on."""
        recipe = self.training_env.for_scoring(self.eval_env_id, self.eval_env_kwargs)
        return replace(recipe, self_play=True) if self.opponent else recipe


RANDOM_PLAY = "random"
RUN_OPTIONS = options_in_class(RunOptions)
_TAKEN = {"agent", "callback", "seeds", "jobs", "ray", "vmap", *RUN_OPTIONS}
_COUNTS_OF_ENVS = "num_envs", "total_timesteps", "schedule_timesteps"
"""The options that count a team's envs and their steps, where the agent counts rows and transitions."""
_ALWAYS_STORED = {"preset", "env_kwargs", "eval_episodes"}
"""With all of an agent's options, these tell a run's config.toml or a study's best.toml from a user's own file."""


@dataclass(frozen=True)
class Settings:
    """Everything that defines one run: its agent, and the value of every option."""

    agent: AgentFile
    run: RunOptions
    values: dict[str, Any]
    """The values of the agent's own options, which are the fields of its Config."""
    chosen: frozenset[str] = field(default=frozenset(), compare=False)
    """The options that the user has set, by a flag or in a config file that is no record of all of a run's."""

    @property
    def seed(self) -> int:
        """The run's seed. Every agent's Config has this field."""
        return self.values["seed"]

    @property
    def total_steps(self) -> int:
        """The run's `total_timesteps`. Every agent's Config has this field."""
        return self.values["total_timesteps"]

    @property
    def num_envs(self) -> int:
        """The run's `num_envs`. Every agent's Config has this field."""
        return self.values["num_envs"]

    @property
    def jit(self) -> bool:
        """Whether the agent has the option `jit`, and it is on."""
        return bool(self.values.get("jit"))

    def compiled(self) -> "Settings":
        """These settings for a member of a population: with whole rounds, and with `jit` on if the agent has it."""
        values = self.values | {"jit": True} if "jit" in self.values else self.values
        return replace(self, run=replace(self.run, whole_rounds=True), values=values)

    @property
    def display_name(self) -> str:
        """What the agent is called in the names of folders and files."""
        return self.run.exp_name or self.agent.name

    def build_config(self, num_agents: int = 1) -> Any:
        """An instance of the agent's Config, which checks the values' ranges. This runs the agent's file.

        To the agent, each of a team's `num_agents` is an env of its own. So its run has that many times the steps.
        """
        counts = {name: self.values[name] * num_agents for name in _COUNTS_OF_ENVS if self.values.get(name)}
        return self.agent.module.Config(**self.values | counts)

    def record(self) -> dict[str, Any]:
        """The settings as config.toml holds them. What belongs to one command, such as its folder, is left out."""
        run = {name: value for name, value in vars(self.run).items() if name not in ("config", "run_dir", "quiet")}
        return {name: plain(value) for name, value in {"agent": self.agent.reference, **run, **self.values}.items()}

    def to_toml(self) -> str:
        """The text of config.toml."""
        try:
            return tomli_w.dumps(self.record())
        except TypeError as error:
            raise InputError(f"An option cannot be saved in config.toml: {error}") from None


def all_options(agent: AgentFile) -> dict[str, Option]:
    """The options of a new run: its own and the agent's. It refuses an agent that uses one of tandemrl's names."""
    if clashes := sorted(agent.options.keys() & _TAKEN):
        raise InputError(
            f"The Config in {agent.path} has fields that tandemrl sets itself: {', '.join(clashes)}. Rename them."
        )
    return RUN_OPTIONS | agent.options


def resolve(agent: AgentFile, given: dict[str, Any]) -> Settings:
    """The settings that these flags or keywords ask for. Ranges are checked later, by the agent's Config."""
    options = all_options(agent)
    chosen = convert(given, options)
    users_own = set(chosen)
    if chosen.get("config"):
        from_file = _read_config(Path(chosen["config"]).expanduser(), agent, options)
        if not from_file:
            problem = f"The config file {chosen['config']} is empty: it sets no option."
            if not (chosen.get("env_id") or chosen.get("preset")):
                raise InputError(f'{problem} It needs at least a line such as env_id = "CartPole-v1".')
            warnings.warn(problem, stacklevel=3)
        if not _is_record(from_file, agent):
            users_own |= from_file.keys()
        tables = "env_kwargs", "randomize"  # These merge key by key.
        chosen = from_file | chosen | {name: from_file.get(name, {}) | chosen.get(name, {}) for name in tables}
    if not chosen.get("env_id") and chosen.get("preset"):
        chosen["env_id"] = agent.presets.get(_preset_name(agent, chosen) or "", {}).get("env_id")
    if not chosen.get("env_id"):
        raise InputError("Name an environment, as in --env-id CartPole-v1. `tandemrl envs` lists them.")
    chosen["env_id"] = canonical_id(chosen["env_id"])
    chosen.setdefault("env_kwargs", {})
    preset = chosen["preset"] = _preset_name(agent, chosen)

    values = {name: option.default for name, option in agent.options.items()}
    run = _run_options(chosen)
    if preset:
        values |= convert(_preset_values(agent, preset, run), agent.options, source=f"Preset {preset}")
    values |= {name: value for name, value in chosen.items() if name in agent.options}
    if run.init_from and "init_from" in users_own:
        values |= {name: value for name, value in _playing_by_the_policy(values).items() if name not in users_own}
    return Settings(agent, run, values, frozenset(users_own))


def _playing_by_the_policy(values: dict[str, Any]) -> dict[str, Any]:
    """The options with which an agent plays by a trained policy from its first step, and not at random."""
    changes: dict[str, Any] = {"random_warmup": False} if "random_warmup" in values else {}
    return changes | ({"start_e": values["end_e"]} if values.keys() >= {"start_e", "end_e"} else {})


def _pins_every_value(from_file: dict[str, Any], agent: AgentFile) -> bool:
    return upgraded(from_file, agent.options).keys() >= agent.options.keys()


def _is_record(from_file: dict[str, Any], agent: AgentFile) -> bool:
    """Whether a config file is one that tandemrl has written, with every option of a run."""
    return from_file.keys() >= _ALWAYS_STORED and _pins_every_value(from_file, agent)


def restore(agent: AgentFile, record: dict[str, Any], source: Path) -> Settings:
    """The inverse of `Settings.record`. Presets are not applied again, and a missing option takes its default."""
    options = {name: value for name, value in record.items() if name != "agent"}
    saved = convert(options, RUN_OPTIONS | agent.options, str(source))
    values = {name: saved.pop(name, option.default) for name, option in agent.options.items()}
    return Settings(agent, _run_options(saved), values)


def _run_options(chosen: dict[str, Any]) -> RunOptions:
    values = {name: value for name, value in chosen.items() if name in RUN_OPTIONS}
    if values.get("init_from"):  # so that the run can be resumed or repeated from another working folder
        values["init_from"] = str(Path(values["init_from"]).expanduser().absolute())
    if values.get("opponent"):
        values["opponent"] = opponent_named(values["opponent"], values.get("self_play", False))
    if values.get("eval_env_id"):
        values["eval_env_id"] = canonical_id(values["eval_env_id"])
    values["randomize"] = as_ranges(values.get("randomize", {}))
    values |= {name: as_saved(value) for name, value in values.items() if isinstance(value, dict)}
    return RunOptions(**values)


def opponent_named(name: str, self_play: bool) -> str | None:
    """The value of `opponent` in one spelling, which holds in any working folder."""
    if name.lower() == RANDOM_PLAY:
        return None if self_play else RANDOM_PLAY
    return str(Path(name).expanduser().resolve())


def convert(values: dict[str, Any], options: dict[str, Option], source: str = "") -> dict[str, Any]:
    """`values` under their Python names and in their options' types. `source` names their origin in an error."""
    converted = {}
    try:
        for key, value in values.items():
            name = key.replace("-", "_")
            if name not in options:
                raise replaced_option(name) or unknown("option", key, options)
            if name in converted:
                raise InputError(f"{name} is given twice.")
            if value is None and options[name] is RUN_OPTIONS.get(name):
                continue
            converted[name] = options[name].convert(value)
    except InputError as error:
        raise InputError(f"{source}: {error}" if source else str(error)) from None
    return converted


def as_saved(env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """An env's arguments as they would come back from config.toml, so that a repeat builds the same env."""
    saved = {}
    for key, value in env_kwargs.items():
        try:
            saved[key] = _tuples(tomllib.loads(tomli_w.dumps({key: value}))[key])
        except TypeError:
            raise InputError(
                f"env_kwargs {key}={value!r} cannot be saved in config.toml. Use numbers, text, booleans and lists, "
                "or register an environment that sets it."
            ) from None
    return saved


def _read_config(path: Path, agent: AgentFile, options: dict[str, Option]) -> dict[str, Any]:
    path = path / "config.toml" if path.is_dir() else path
    values = read_toml(path)
    of_users_agent = "agent" in values and values["agent"] not in BUILTIN_AGENTS
    written_for = str(values.pop("agent", agent.name)).lower()
    if agent.builtin and written_for in BUILTIN_AGENTS and written_for != agent.name:
        raise InputError(f"{path} is for the agent {written_for}, not {agent.name}.")
    chosen = convert(values, {name: options[name] for name in options if name != "config"}, source=str(path))
    if _is_record(chosen, agent):
        chosen = convert(upgraded(chosen, agent.options), options)
    if _pins_every_value(chosen, agent) and chosen.get("preset") not in agent.presets:
        chosen["preset"] = None  # It outlives its preset.
    copy = path.with_name(AGENT_COPY)
    if of_users_agent and path.name == "config.toml" and agent.differs_from(copy):
        warnings.warn(
            f"This trains {agent.reference} as it is now, which differs from the code of the run in {path.parent}. "
            f"To repeat that run, name {copy} as the agent.",
            stacklevel=4,
        )
    return chosen


def _preset_name(agent: AgentFile, chosen: dict[str, Any]) -> str | None:
    """The preset that was asked for, or else the one whose name matches the env's id most closely."""
    if "preset" not in chosen:
        ids = chosen["env_id"].lower(), chosen["env_id"].lower().removeprefix("gymnasium:")
        fitting = [name for name in agent.presets if any(fnmatchcase(env_id, name.lower()) for env_id in ids)]
        return max(fitting, key=lambda name: len(name.replace("*", "")), default=None)
    if chosen["preset"] is None:
        return None
    for name in agent.presets:
        if name.lower() == chosen["preset"].lower():
            return name
    raise unknown("preset", chosen["preset"], [*agent.presets, "none"])


def _preset_values(agent: AgentFile, name: str, run: RunOptions) -> dict[str, Any]:
    """A preset's options, over those of any that it `extends`.

    Its table `continuous` applies if the env has a Box action space, and then its table `cuda` on a GPU.
    """
    chain = [agent.presets[name]]
    while (base := chain[0].get("extends")) is not None:
        if not isinstance(base, str) or base not in agent.presets or len(chain) > len(agent.presets):
            raise InputError(f"Preset {name} must extend another preset of its file, with no circle, and not {base!r}.")
        chain.insert(0, agent.presets[base])
    applies = {
        "continuous": lambda: isinstance(make(run.env_id, **run.env_kwargs).action_space, Box),
        "cuda": lambda: not run.on_the_cpu and (run.device is not None or gpus.can_use_one()),
    }
    values = {key: value for own in chain for key, value in own.items() if key not in ("env_id", "extends", *applies)}
    for table, test in applies.items():
        parts = [own[table] for own in chain if table in own]
        if not all(isinstance(part, dict) for part in parts):
            raise InputError(f'In preset {name}, {table} must be a table of options, as in ["{name}".{table}].')
        for part in parts:  # A mistake shows on any machine.
            convert(part, agent.options, source=f"The table {table} of preset {name}")
        if parts and test():
            values |= {key: value for part in parts for key, value in part.items()}
    return values


def plain(value: Any) -> Any:
    """`value` in a form that TOML can hold."""
    if value is None:
        return "none"  # TOML has no null.
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    return value


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
