"""The faults of a chaos run. Each strikes, lasts a while, and is mended before the next."""

import time
from contextlib import contextmanager

from tests.support.waiting import wait_until

_CLAIMS = """
    WITH claim AS (
        SELECT * FROM witnessed_writes
        WHERE parent_id IS NULL AND invocation > coalesce(old_invocation, 0)
    )
"""
_STILL_HELD = f"""{_CLAIMS}
    SELECT run.id FROM executor_runs AS run
    JOIN claim ON (claim.run_id, claim.invocation) = (run.id, run.invocation)
    WHERE run.status = 'running' AND claim.writer = %s
"""
_TAKEN_AT = f"""{_CLAIMS}
    SELECT taken.at FROM claim AS taken
    JOIN claim ON (claim.run_id, claim.invocation) = (taken.run_id, taken.old_invocation)
    WHERE taken.old_status = 'running' AND claim.writer = %s AND taken.at > %s
"""


class Faults:
    def __init__(self, cluster, postgres, lease_seconds):
        self._cluster, self._postgres = cluster, postgres
        self._lease_seconds = lease_seconds
        # For each run of a killed or frozen executor, how long it was until another had it.
        self.takeover_seconds = []

    def kinds(self):
        """Each takes a source of chance, strikes before its `with` block, and is over after it."""
        return [
            self.executor_killed,
            self.accounting_killed,
            self.executor_frozen,
            self.database_restarted,
            self.executor_terminated,
            self.connections_cut,
            self.executor_cut_off_from_database,
            self.accounting_terminated,
            self.accounting_out_of_reach,
            self.acknowledgements_lost,
        ]

    @contextmanager
    def executor_killed(self, chance):
        victim = self._busiest()
        with self._timing_takeover(victim):
            victim.kill()
            yield
        victim.start()

    @contextmanager
    def executor_frozen(self, chance):
        victim = self._busiest()
        with self._timing_takeover(victim), _lasting(self._lease_seconds + chance.random()):
            victim.freeze()
            yield
        victim.wake()

    @contextmanager
    def executor_terminated(self, chance):
        yield from _terminate(self._busiest())

    @contextmanager
    def executor_cut_off_from_database(self, chance):
        """Its last statements take effect, and it never hears so."""
        link = self._busiest().to_database
        with _lasting(self._lease_seconds * chance.choice([0.3, 1.5])):
            link.hold_replies()
            yield
        link.cut()
        link.mend()

    @contextmanager
    def accounting_killed(self, chance):
        victims = chance.sample(self._cluster.accountants, chance.choice([1, 1, 2]))
        for victim in victims:
            victim.kill()
        yield
        for victim in [each.start(wait=False) for each in victims]:
            victim.wait_until_listening()

    @contextmanager
    def accounting_terminated(self, chance):
        yield from _terminate(chance.choice(self._cluster.accountants))

    @contextmanager
    def accounting_out_of_reach(self, chance):
        """Meanwhile an executor is replaced, so its events are left for another to ship."""
        victim = self._busiest()
        for replica in self._cluster.accountants:
            replica.front.sever()
        with _lasting(0.5 + chance.random()):
            yield
        chance.choice([victim.kill, victim.terminate])()
        time.sleep(chance.random())
        for replica in self._cluster.accountants:
            replica.front.mend()
        victim.wait_for_exit()
        victim.start()

    @contextmanager
    def acknowledgements_lost(self, chance):
        links = [each.front for each in self._cluster.accountants]
        if chance.random() < 0.5:
            links = [each.to_database for each in self._cluster.accountants]
        with _lasting(0.2 + chance.random() / 2):
            for link in links:
                link.hold_replies()
            yield
        for link in links:
            link.cut()
            link.mend()

    @contextmanager
    def database_restarted(self, chance):
        with _lasting(self._lease_seconds * chance.choice([0, 0, 1.2])):
            self._postgres.stop(crash=chance.random() < 0.5)
            yield
        self._postgres.start()

    @contextmanager
    def connections_cut(self, chance):
        yield
        for _ in range(8):
            for replica in self._cluster.replicas:
                chance.choice([replica.front, replica.to_database]).cut()
            time.sleep(chance.random() / 8)

    def _busiest(self):
        def runs_held(executor):
            return len(self._cluster.sql(_STILL_HELD, executor.name))

        return max(self._cluster.executors, key=runs_held)

    @contextmanager
    def _timing_takeover(self, victim):
        struck_at = time.time()
        yield
        wait_until(lambda: not self._cluster.sql(_STILL_HELD, victim.name), what="a takeover")
        taken = self._cluster.sql(_TAKEN_AT, victim.name, struck_at)
        self.takeover_seconds += [at - struck_at for (at,) in taken]


def _terminate(victim):
    victim.terminate()
    yield
    assert victim.wait_for_exit() == 0, victim.process.stderr
    victim.start()


@contextmanager
def _lasting(seconds):
    until = time.monotonic() + seconds
    yield
    time.sleep(max(0, until - time.monotonic()))
