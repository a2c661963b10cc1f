"""One truth about a job: its one watcher publishes what it finds, and every other watcher shows that."""

from __future__ import annotations

from dataclasses import replace

from hangsafe._diagnosis.published import About, Published

from ..evidence import procfs
from ..evidence.jobs import Job
from ..evidence.launchers import LABELS, MAX_NAME
from ..evidence.owners import locate
from ..evidence.state_files import RUN_STATE, StateFiles
from .job_incidents import JobIncidents

_FINDING_AGAIN_S = 5.0  # beyond twice the stall threshold, for a new watcher to come to an earlier one's verdict


class Publisher:
    def __init__(self, job: Job, incidents: JobIncidents) -> None:
        self._job, self._incidents, self._files = job, incidents, StateFiles(job.uid)
        self._theirs: Published | None = None
        self._about: tuple[About, About] | None = None  # as another watcher has published it, and as it is here
        self._has_looked = False

    def has_other_watcher(self) -> bool:
        """Call it on every look. When that watcher has gone, this one inherits the incidents."""
        job, earlier, is_first = self._job, self._theirs, not self._has_looked
        self._has_looked, self._theirs = True, None
        if not job.owned:
            self._files.release()
        elif not (earlier or is_first):
            return False
        paths = job.state_paths()
        found = self._files.read(list(dict.fromkeys([*paths, *(path.with_name(RUN_STATE) for path in paths[:1])])))
        if not job.owned and (current := [each.state for each in found if each.is_current]):
            self._theirs = self._merged(current)
            return True
        # The folder that ranks share may have been left by an earlier launch with the same address.
        if found and (earlier or (is_first and (job.discovered or not job.ranks))):
            earlier = self._merged([each.state for each in found])
        if earlier:
            self._incidents.inherit(earlier.incidents, 2 * job.stall_after + _FINDING_AGAIN_S)
            job.name = earlier.job.name
            job.about = earlier.job if job.discovered else replace(job.about, id=earlier.job.id, name=job.name)
        return False

    def shown(self) -> Published:
        return self._theirs or self._own()

    def publish(self) -> None:
        if self._job.owned:
            self._files.publish(self._own(), self._job.state_paths())

    def withdraw(self) -> None:
        self._files.release(remove=True)

    def _own(self) -> Published:
        job = self._job
        process, namespace = job.process, procfs.pid_namespace()
        about = replace(job.about, pid=process.pid, start_ticks=process.start_ticks, pid_namespace=namespace)
        return Published(about, job.stall_after, self._incidents.all, not job.discovered, job.is_partial)

    def _merged(self, states: list[Published]) -> Published:
        """Ranks that nobody watches as a whole have a reporter each."""
        incidents = list({each.id: each for state in states for each in state.incidents}.values())
        if whole := next((each for each in states if not each.is_partial), None):
            return replace(whole, job=self._localised(whole.job), incidents=incidents)
        return replace(self._own(), stall_after=states[0].stall_after, incidents=incidents)

    def _localised(self, about: About) -> About:
        """With the pid that this watcher knows the job by, and cut to size, since any user may have written it."""
        if not self._about or self._about[0] != about:
            pid = about.pid if about.pid_namespace == 0 else self._job.process.pid
            process = locate(about.pid, about.start_ticks, about.pid_namespace)
            labels = {name: text[:MAX_NAME] for name, text in about.labels.items() if name in LABELS}
            here = replace(about, pid=process.pid if process else pid, name=about.name[:MAX_NAME], labels=labels)
            self._about = about, here
        return self._about[1]
