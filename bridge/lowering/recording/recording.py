"""A recording: a graph, and its ties to the tensors and objects of torch that it stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tandemrl.bridge.interop import trees
from tandemrl.bridge.interop.stock import Source
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.capture.gradients import Gradients, Grads, load_gradients, store_gradients
from tandemrl.bridge.lowering.capture.nesting import Proxy, Report
from tandemrl.bridge.lowering.capture.optimizers import StepsTaken
from tandemrl.bridge.lowering.capture.random_ops import Draw
from tandemrl.bridge.lowering.capture.rebinding import Vacated
from tandemrl.bridge.lowering.capture.scopes import Unrolling
from tandemrl.bridge.lowering.capture.strides import as_own
from tandemrl.bridge.lowering.graph import Graph, Node
from tandemrl.bridge.lowering.guarding.search import Search
from tandemrl.bridge.lowering.guarding.tracing import Loop
from tandemrl.bridge.lowering.guarding.twins import Twin


@dataclass
class Recording:
    """A graph, and the tensors, draws and optimizer steps that it stands for."""

    graph: Graph
    body: tuple[Node, ...]
    """The function's own nodes, loops' steps included, without those that carry the gradients out."""
    spec: trees.TreeSpec
    """How the function's result is made of the graph's outputs."""
    written_inputs: list[int]
    """The inputs that it changes in place. Their new values are the graph's last outputs."""
    output_devices: list[torch.device]
    """Where each of the graph's outputs lay, which need not be where the program runs."""
    fixed: list[Tensor]
    mutable: list[Tensor]
    sources: dict[int, Tensor]
    """The tensors from outside that the body uses, by buffer."""
    returned: list[Tensor | None]
    """For each output, the tensor from outside that it is a view of, if any."""
    rebound: list[Tensor]
    """The tensors whose `.data` the function assigns to."""
    vacated: list[Vacated]
    """Those of them that eager torch would leave in other memory."""
    counted: list[Tensor]
    """The tensors whose writes autograd counts, as it does all but those through `.data`."""
    draws: list[Draw]
    draws_like_torch: bool
    """Whether one seed gives the draws the numbers that it gives eager torch."""
    steps: StepsTaken
    gradients: Gradients
    incoming_grads: Grads
    """The `.grad` that each parameter had when the recorded call began."""
    search: Search
    loops: list[Loop]
    unrolling: Unrolling
    proxies: dict[int, Proxy]
    """For the collectors, envs and replay memories that it uses."""
    reports: list[Report]
    """Their tensors are the graph's outputs between the result's and the written inputs."""

    @property
    def supplied(self) -> list[tuple[Tensor, Source]]:
        """See `Proxy.supplied`."""
        return [pair for proxy in self.proxies.values() for pair in proxy.supplied()]

    def outdated_by(self) -> str | None:
        """Which of the Python values that it was made with has changed, if any."""
        path = self.search.guards.changed()
        if path is not None:
            return f"`{path}`"
        for proxy in self.proxies.values():
            if cause := proxy.outdated_by():
                return cause
        return None if self.gradients.fit() else "which parameters have a .grad"


def load(recordings: Sequence[Recording]) -> None:
    """Before a call, brings into the graphs' tensors the hyperparameters, the gradients and the proxies' objects."""
    load_gradients(recording.gradients for recording in recordings)
    for recording in recordings:
        recording.steps.load()
        for proxy in recording.proxies.values():
            proxy.load()
        for vacated in () if is_recording() else recording.vacated:
            vacated.part_from_other_tensors()


def store(recordings: Sequence[Recording]) -> None:
    """Once the graphs' tensors have their new values, updates what they stand for."""
    store_gradients(recording.gradients for recording in recordings)
    for recording in recordings:
        adds_optimizer_state = bool(recording.steps.created)
        recording.steps.store()
        if is_recording():  # a check, which leaves no trace
            continue
        torch.autograd.graph.increment_version(recording.counted)
        for proxy in recording.proxies.values():
            proxy.store()
        if adds_optimizer_state:
            recording.search.accept([guard for guard in recording.search.guards.broken() if ".state" in guard.path])


def is_recording() -> bool:
    """Whether this thread is inside a function that is being recorded or checked."""
    return nesting.current() is not None


def shared_with(model: Recording, twin: Twin) -> Recording:
    """The recording of a function that equals that of `model`: the same graph, on its own tensors. Nothing runs."""
    other = twin.counterparts
    proxies = {id(other.by_id(owner)): proxy.moved(other) for owner, proxy in model.proxies.items()}
    steps, gradients = model.steps.moved(other), model.gradients.moved(other)
    windows = {id(tensor): tensor for tensor in (*model.fixed, *model.mutable, *model.sources.values())}
    views = {key: as_own(other.view(tensor)) for key, tensor in windows.items()}
    return replace(
        model,
        fixed=[views[id(tensor)] for tensor in model.fixed],
        mutable=[views[id(tensor)] for tensor in model.mutable],
        sources={buffer: views[id(tensor)] for buffer, tensor in model.sources.items()},
        returned=[None if tensor is None else as_own(other.view(tensor)) for tensor in model.returned],
        rebound=list(map(other.of, model.rebound)),
        vacated=[Vacated(other.of(vacated.tensor)) for vacated in model.vacated],
        counted=list(map(other.of, model.counted)),
        draws=[replace(draw, generator=other.generator(draw.generator)) for draw in model.draws],
        steps=steps,
        gradients=gradients,
        incoming_grads={
            other.of(parameter): None if grad is None else other.or_copy(grad)
            for parameter, grad in model.incoming_grads.items()
            if parameter in other
        },
        search=twin.search,
        proxies=proxies,
        reports=[report.moved(other) for report in model.reports],
    )
