"""The job at the moment of one verdict: what each check is given."""

from collections.abc import Mapping
from functools import cached_property

from .failures.broken_waits import broken_waits
from .failures.deaths import Death, death_of
from .failures.expiry import Expiry, expiry
from .failures.fallout import follows_from, hidden_errors
from .failures.retries import is_caught, is_restarted, is_tried_again
from .job import Job, R
from .ranks import process_of
from .samples import TrainedModel
from .waits.delays import Delays
from .waits.proof import StuckWait
from .waits.standstills import standstills
from .world import Collective, Group, OpSequence, Process, Scope, World


class JobView:
    def __init__(
        self, job: Job, status: int | None, stall_after_s: float | None = None, test: str | None = None
    ) -> None:
        """`status` is the command's, once it has ended. With a `test`, only that test's processes are looked at."""
        self.job, self.scripts, self.status, self.stall_after_s = job, job.scripts, status, stall_after_s
        job.compare()
        self.standstills, self.suspects = standstills(job)
        views = [WorldView(self, world) for world in job.worlds]
        ranks = {process for view in views for process in view.processes}

        def counts(scope: Scope, processes: list[Process]) -> bool:
            return test in (None, scope.test) and not is_restarted(job, processes)

        self.worlds = [view for view in views if counts(view.world.scope, view.processes)]
        # Processes that never joined a world, and that no world was waiting for.
        self.loners = [each for each in job.processes if each not in ranks and counts(each.scope, [each])]
        for view in self.worlds:
            if not view.world.blind:
                view.world.kept(Delays).track(job, view.world, view.stuck)

    @property
    def is_final(self) -> bool:
        return self.status is not None


class WorldView:
    """What has gone wrong in one world, and which of it follows from the rest."""

    def __init__(self, whole: JobView, world: World) -> None:
        self.job, self.scripts, self.status, self.world = whole.job, whole.scripts, whole.status, world
        self.processes = [process for rank in range(world.size) if (process := process_of(self.job, world, rank))]
        waits = standstill.stuck_waits.values() if (standstill := whole.standstills.get(world)) else ()
        self.stuck = {each[0].operation.rank: each[0] for each in waits}  # the waits that can never end, by rank

    @property
    def is_final(self) -> bool:
        return self.status is not None

    def records(self, kind: type[R]) -> dict[int, list[R]]:
        """Of a kind that the model has no place of its own for, by rank."""
        by_rank: dict[int, list[R]] = {}
        for event in self.job.events(kind):
            process = event.moment.process
            if process.world is self.world and process.rank is not None:
                by_rank.setdefault(process.rank, []).append(event.record)
        return by_rank

    @property
    def is_over(self) -> bool:
        return self.is_final or all(each.is_over for each in self.processes)

    @property
    def models(self) -> list[tuple[Group, TrainedModel]]:
        return [(group, model) for group in self.world.groups.values() for model in group.models.values()]

    @cached_property
    def _all_deaths(self) -> list[Death]:
        return [death for each in self.processes if each.world in (self.world, None) and (death := death_of(each))]

    @cached_property
    def expiry(self) -> Expiry | None:
        """The backend's timeout, if that has ended the job."""
        return None if self.world.blind else expiry(self.job, self.world, self._all_deaths)

    @cached_property
    def deaths(self) -> list[Death]:
        """Less those of the ranks that were ended because of a timeout."""
        fallout = self.expiry.fallout if self.expiry else set()
        return [death for death in self._all_deaths if death.process not in fallout or death.is_transport_error]

    @cached_property
    def broken_off(self) -> Mapping[int, StuckWait]:
        """Waits that nobody answered, and that an error or a death has ended."""
        if self.world.blind:
            return {}
        if self.expiry and ((delay := self.expiry.delay).late or delay.unfinished or delay.stuck_waits):
            return delay.stuck_waits  # what happened after the timeout says no more than that
        return broken_waits(self.job, self.world, self.deaths, set(self.stuck), self.status)

    @cached_property
    def unanswered(self) -> dict[int, StuckWait]:
        return {**self.broken_off, **self.stuck}

    @cached_property
    def distinct_unanswered(self) -> list[StuckWait]:
        """Of the ranks that wait in one collective for the same others, the lowest."""
        descending = (wait for _, wait in sorted(self.unanswered.items(), reverse=True))
        return list({(wait.operation.collective, id(wait.on)): wait for wait in descending}.values())

    @cached_property
    def clashes(self) -> list[Collective]:
        """Collectives in which the members' calls disagree."""
        sequences = dict.fromkeys(() if self.world.blind else self.world.sequences.values())
        found = [Collective(each, clash.position) for each in sequences for clash in each.clashes]
        # Two ranks can clash in a collective that a third has not reached.
        unchecked = {Collective(each, each.checked) for each in sequences if each.kind == "collective"}
        unchecked |= {wait.operation.collective for wait in self.distinct_unanswered}
        unchecked |= {each.collective for process in self.processes for each in process.trouble.failed}
        fresh: dict[OpSequence, int] = {}
        for sequence, position in unchecked:
            is_new = sequence in sequences and not sequence.clashes and not sequence.is_loosely_matched
            if is_new and sequence.conflict_at(position):
                fresh[sequence] = min(position, fresh.get(sequence, position))
        return found + [Collective(*each) for each in fresh.items()]

    @cached_property
    def troubled(self) -> list[Collective]:
        """Collectives that clash or were not answered."""
        return list(dict.fromkeys([*self.clashes, *(wait.operation.collective for wait in self.unanswered.values())]))

    @cached_property
    def hidden_errors(self) -> list[Death]:
        return [death for collective in self.troubled for death in hidden_errors(collective)]

    @cached_property
    def causes(self) -> list[Death]:
        """Deaths that are not fallout of a closed connection, of a launcher's request, or of a failed collective."""
        awaited = {process_of(self.job, self.world, rank) for wait in self.distinct_unanswered for rank in wait.on}
        hiding = {each.process for each in self.hidden_errors}
        return [
            death
            for death in {death.process: death for death in [*self.hidden_errors, *self.deaths]}.values()
            if not death.is_transport_error and (not death.is_orderly or death.process in awaited)
            if death.process in hiding or not follows_from(death, self.clashes, self.unanswered)
        ]

    def is_survived(self, death: Death) -> bool:
        """Whether the command has gone on from this failure."""
        failed, job = death.process, self.job
        return not death.hidden_by and (
            is_caught(job, failed, death.time) or is_tried_again(job, self.world, failed, death.time)
        )
