"""Opens a model on the best backend and target that fits it and passes verification."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakSet

from runtime_host.executor import open_engine
from runtime_host.spec import (
    Artifact,
    Certificate,
    Device,
    DeviceBackend,
    Engine,
    EngineBackend,
    Graph,
    KVSpace,
    LoadError,
    Options,
    Program,
    Result,
    StateSpace,
    Strategy,
    Target,
    Weight,
    habits_of,
)
from runtime_host.verify.gate import Gate, Unverified
from runtime_host.verify.process import Site, rehearse
from runtime_host.verify.records import OPAQUE, Check, Record
from runtime_host.verify.signatures import spaces_of

from . import budget
from .budget import Allowance, Budget, Footprint
from .choice import Objection, by_name, refusal, screen, subject
from .engines import certify, check_engine
from .plugins import Listing, explain

if TYPE_CHECKING:
    from runtime_host.documents import Bundle


@dataclass
class Route:
    backend: str
    target: str | None
    budget: Budget
    record: Record
    engine: Engine | None = None
    """In a dry run it cannot tick, and an EngineBackend's is None."""
    certificate: Certificate | None = None
    notices: list[str] = field(default_factory=list)


class Unfit(LoadError):
    """Rules out a backend, whatever the target."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


@dataclass
class Router:
    artifact: Artifact
    options: Options
    name: str | None = None
    bundle: "Bundle | None" = None
    strategy: Strategy | None = None
    spare: bool = False
    """Whether to do without the strategy's draft model if it cannot run."""
    allowance: Allowance = Allowance()  # noqa: RUF009
    dry: bool = False
    """Verify, but load no weights."""
    objections: list[Objection] = field(default_factory=list)
    footprint: Footprint = Footprint()  # noqa: RUF009
    """Of the Engine that was opened last."""

    def open(self, listings: Sequence[Listing]) -> Route:
        """Raises LoadError. A fault of the model or the options is no backend's, so it is not routed around."""
        lacking = []
        for each in screen(listings, self.artifact, self.name, self.bundle):
            if isinstance(each, Objection):
                self.objections.append(each)
            elif route := self._try(each, insist=not self.name):
                return route
            elif self.objections[-1].remedy == by_name(each.name):
                lacking.append((each, self.objections[-1]))
        for listing, objection in lacking:
            self.objections.remove(objection)
            if route := self._try(listing, insist=False):
                return route
        raise refusal(self.artifact, self.name, self.objections)

    def others(self, listings: Sequence[Listing], chosen: Route | None) -> list[Objection]:
        """After `open`: why each other backend, and each target that was passed over, does not run the model."""
        seen = {chosen and chosen.backend, *(each.backend for each in self.objections)}
        rest = []
        for each in screen(listings, self.artifact, None, self.bundle):
            if isinstance(each, Listing):
                reason = (
                    f"{self.name} was named." if self.name else f"{chosen and chosen.backend} has a higher priority."
                )
                each = Objection(each.name, reason, by_name(each.name))
            if each.backend not in seen:
                rest.append(each)
        return self.objections + rest

    def news(self, chosen: Route) -> list[str]:
        """What the user must hear of how the model came to run as it does."""
        passed = [
            f"{subject(each.backend, each.target)} is not used. {each.reason}"
            for each in self.objections
            if each.surprising
        ]
        it = subject(chosen.backend, chosen.target)
        return [*passed, *[f"{it} takes over."] * bool(passed), *(f"{it}: {notice}" for notice in chosen.notices)]

    def run(self, gate: Gate, target: Target) -> tuple[Engine, Certificate | None, Budget]:
        """Open the model through a Gate, which the Engine then owns. Raises Unverified."""
        device = _Weighed(gate, self, accelerated=bool(target.hardware))
        engine = open_engine(cast(Device, device), self.artifact, self.options)
        with _closed_on_failure(engine):
            certificate = self._drafting(engine)
        self.footprint = device.footprint
        return engine, certificate, device.budgets[0]

    def _try(self, listing: Listing, insist: bool) -> Route | None:
        """With `insist`, a backend must have the manifest's required kernels."""
        name, again = listing.name, f"runtime-host verify MODEL --backend {listing.name}"
        try:
            if not isinstance(listing.backend, DeviceBackend):
                return self._open_engine(cast(EngineBackend, listing.backend))
            for site, target in targets(listing, self.options):
                try:
                    return self._open_device(open_gate(site, target), target, insist)
                except Unverified as failure:
                    self.objections.append(Objection(name, str(failure), again, target.name, surprising=True))
        except (Unfit, Unverified) as error:
            remedy = error.remedy if isinstance(error, Unfit) else again
            self.objections.append(Objection(name, str(error), remedy, surprising=True))
        return None

    def _open_device(self, gate: Gate, target: Target, insist: bool) -> Route:
        name, notices = gate.record.backend, []
        if lacking := [
            kernel for kernel in (self.bundle.required_kernels if self.bundle else ()) if not _has(gate, kernel)
        ]:
            notices.append(f"It lacks {', '.join(lacking)}, which the manifest requires.")
            if insist:
                gate.close()
                raise Unfit(notices[0], by_name(name))
        engine, certificate, memory = self.run(gate, target)
        if gate.claims_exact and (verdict := gate.exact) is not True:
            notices.append(f"It does not serve as exact. {verdict}")
        return Route(name, target.name, memory, gate.record, engine, certificate, notices + _warning(memory))

    def _open_engine(self, backend: EngineBackend) -> Route:
        memory = self.weigh(budget.of_files(self.artifact))
        if self.dry:
            return Route(backend.name, None, memory, opaque_record(backend.name), notices=_warning(memory))
        with _closed_on_failure(engine := backend.open(self.artifact, self.options)):
            if type(engine).__module__.startswith("runtime_host.executor"):
                raise LoadError(f"{backend.name} must list its Device in `targets`, so that it can be verified.")
            check_engine(engine, backend.name)
            certificate = self._drafting(engine)
        info = engine.describe()
        record = opaque_record(backend.name, info.arithmetic_id)
        self.footprint = Footprint(budget.file_bytes(self.artifact), info.pages * info.page_bytes)
        return Route(backend.name, None, memory, record, engine, certificate, _warning(memory))

    def _drafting(self, engine: Engine) -> Certificate | None:
        """Part of opening, since a drafter's kernels may fail too. `--draft` is for the models that give replies."""
        if engine.describe().capability("replies") is not True:
            return None
        try:
            return certify(engine, self.strategy) if self.strategy else None
        except LoadError as error:
            if not self.spare:
                raise
            print(f"The bundle's drafter is not loaded. {explain(error)}", file=sys.stderr)
            return certify(engine, Strategy("auto"))

    def weigh(self, implied: Budget) -> Budget:
        """The manifest's budget if there is one. Neither it nor the weights themselves may be too large."""
        declared = self.bundle and budget.declared(self.bundle.ram.min, self.bundle.ram.recommended)
        if declared and declared.fit == "wontfit":
            headroom = budget.DECLARED_HEADROOM_MB
            reason = (
                f"The model will not fit. {declared} {headroom:,} more are kept back, unless {budget.HEADROOM} is set."
            )
            raise Unfit(reason, f"{budget.HEADROOM}=0 runtime-host serve MODEL")
        if implied.fit == "wontfit":
            raise Unfit(f"The model will not fit. {implied}", "runtime-host serve MODEL --quantize q4_0")
        return declared or implied


class _Weighed:
    """Sees that the first Graph's state can be kept, and that it fits, before it is verified or loaded.

    It counts all that is loaded, and shows the Engine no more memory than its allowance.
    """

    def __init__(self, gate: Gate, router: Router, accelerated: bool) -> None:
        self._gate, self._router, self._accelerated = gate, router, accelerated
        self.budgets: list[Budget] = []
        self.footprint = Footprint(accelerator_free=gate.free_bytes() if accelerated else None)
        habits = habits_of(cast(Device, gate))
        self.habits = habits._replace(pool_share=min(habits.pool_share, router.allowance.pool_share))
        self._counted: WeakSet[Weight] = WeakSet()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gate, name)

    def free_bytes(self) -> int:
        free, most = self._gate.free_bytes(), self._router.allowance.most
        return free if most is None else max(0, min(free, most - self.footprint.weights - self.footprint.pools))

    def compile(self, graph: Graph, most_rows: int, most_picks: int) -> Program:
        router = self._router
        if not self.budgets:
            try:
                for space in spaces_of(graph):
                    self._gate.page_bytes(space)
            except LoadError as error:
                raise Unfit(
                    str(error), f"runtime-host serve MODEL --backend {self._gate.record.backend} --kv-cache f32"
                ) from error
            implied = budget.of_graph(graph, cast(Device, self._gate), router.options.context, self._accelerated)
            self.budgets.append(router.weigh(implied))
        new = [weight for weight in graph.weights if weight not in self._counted]
        self._counted.update(new)
        self.footprint = self.footprint._replace(weights=self.footprint.weights + sum(each.size for each in new))
        most, size = router.allowance.most, self.footprint.weights
        if most is not None and size > most and not self.footprint.pools:
            raise LoadError(f"The weights take {size >> 20:,} MiB, and --memory leaves {most >> 20:,} for them.")
        if not router.dry:
            return self._gate.compile(graph, most_rows, most_picks)
        self._gate.verify([graph])
        return lambda batch: Result({})

    def allocate(self, space: StateSpace, pages: int) -> None:
        self.footprint = self.footprint._replace(pools=self.footprint.pools + pages * self._gate.page_bytes(space))
        if not self._router.dry:
            self._gate.allocate(space, pages)


def targets(listing: Listing, options: Options) -> Iterator[tuple[Site, Target]]:
    """A DeviceBackend's targets, the best first. Raises Unverified if it has none."""
    site = Site(listing.plugin, listing.name, options)
    if (mishap := rehearse(site)) and not mishap.listed:
        raise Unverified(f"When asked for its targets, {mishap.report}.")
    try:
        found = cast(DeviceBackend, listing.backend).targets(options)
    except Exception as error:
        raise Unverified(explain(error)) from error
    if not found:
        raise Unverified("It lists no targets.")
    return ((site._replace(target=index), target) for index, target in enumerate(found))


def open_gate(site: Site, target: Target, again: bool = False) -> Gate:
    """Raises Unverified for a Device that cannot be opened."""
    if mishap := rehearse(site):
        raise Unverified(f"As it was opened, {mishap.report}.")
    try:
        return Gate(target.open(), site, target, again)
    except Exception as error:
        raise Unverified(f"It cannot be opened: {explain(error)}") from error


@contextmanager
def _closed_on_failure(engine: Engine) -> Iterator[None]:
    try:
        yield
    except BaseException:
        getattr(engine, "close", lambda: None)()  # Its failure may be that it lacks this very hook.
        raise


def opaque_record(backend: str, arithmetic_id: str = "unknown") -> Record:
    record = Record.of(backend, None, arithmetic_id)
    if not record.checks:
        record.add({"Engine": Check(status="skipped", report=OPAQUE)})
    return record


def _has(gate: Gate, kernel: Any) -> bool:
    """The manifests' kernels are formats of keys and values, for heads of 128."""
    try:
        return bool(gate.page_bytes(KVSpace(kernel, 1, 1, 128, kernel)))
    except (LoadError, KeyError):
        return False


def _warning(memory: Budget) -> list[str]:
    return [f"Memory is tight. {memory}"] if memory.fit == "tight" else []
