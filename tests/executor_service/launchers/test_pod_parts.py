import asyncio
import json
import os
from collections import ChainMap
from pathlib import Path

import pytest
from msgspec.json import decode, encode

from executor_service.graph.model import Container, Step
from executor_service.graph.outcomes import Completed, Failed, Skipped
from executor_service.graph.targets import Target
from executor_service.launchers.folders import RunFolders, team_name
from executor_service.launchers.pods.cluster import PodState, state_from, state_without_pod
from executor_service.launchers.pods.manifest import PodOrder, check_template, job_manifest
from executor_service.launchers.pods.proxy import PodHost
from executor_service.launchers.pods.steps import StepChange, StepReceiver, StepSender
from executor_service.nodes.sessions import Session
from executor_service.processes.transcripts import TranscriptReader
from service_kit.errors import FailedPrecondition
from tests.support.stand_in_cluster import TEMPLATE


def test_every_team_has_a_name_of_its_own_that_is_safe_in_a_path():
    teams = ["", "default", "payments", "Payments", "../payments", "ann@x.com", "ä", "x" * 100]

    names = list(map(team_name, teams))

    assert (names[0], names[2], len(set(names))) == ("default", "payments", len(teams))
    assert all(name.replace("-", "").isalnum() and name.isascii() for name in names)
    assert max(map(len, names)) <= 63


def test_a_pod_gets_only_its_own_folders_and_its_teams_secrets():
    team = Path("/data/teams/payments")
    order = PodOrder(RunFolders(team / "r", "r", team), Container(), [], "holder")

    pod = job_manifest("job", TEMPLATE, order, Path("/data"))["spec"]["template"]["spec"]

    (container,) = pod["containers"]
    assert [mount["subPath"] for mount in container["volumeMounts"]] == [
        f"teams/payments/{name}"
        for name in ("r/runs", "r/workspaces", "r/locks", "state", "sessions")
    ]
    assert container["envFrom"][0]["secretRef"]["name"] == "providers.payments"
    assert pod["automountServiceAccountToken"] is False
    with pytest.raises(FailedPrecondition, match="must not mount it"):
        check_template({"spec": pod}, "template")


def container(**state):
    return {"containerStatuses": [{"name": "nodes", "state": state}]}


KILLED = container(terminated={"exitCode": 137, "reason": "Error"})


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (container(waiting={"reason": "ContainerCreating"}), PodState()),
        (
            container(waiting={"reason": "ErrImagePull", "message": "not found"}),
            PodState(False, "ErrImagePull: not found"),
        ),
        (container(terminated={"exitCode": 0}), PodState(True)),
        (KILLED, PodState(True, "Error (exit status 137)")),
        (KILLED | {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}, PodState(True)),
        (
            {"phase": "Failed", "reason": "Evicted", "message": "/tmp is over its limit"},
            PodState(True, "Evicted: /tmp is over its limit"),
        ),
    ],
)
def test_only_a_pod_that_was_taken_away_ends_without_a_fault(status, expected):
    assert state_from({"metadata": {}, "spec": TEMPLATE["spec"], "status": status}) == expected


def test_a_run_waits_for_a_quota_and_not_for_a_limit():
    refused = 'FailedCreate: Error creating: pods "p" is forbidden: '

    assert state_without_pod(f"{refused}maximum memory usage per Container is 16Gi").has_ended
    assert not state_without_pod(f"{refused}exceeded quota: runs").has_ended
    assert not state_without_pod("").has_ended


def test_steps_arrive_whole_and_each_output_travels_once():
    sender, receiver, travelled = StepSender(), StepReceiver(None), []

    def send(outcomes, **variables):
        step = Step(None, outcomes, variables)
        change = sender.pack(step)
        travelled.extend(name for added in change.added.values() for name in added)
        assert receiver.unpack(decode(encode(change), type=StepChange)) == step

    outer = {"a": Completed("x", session_id="s"), "b": Failed("no")}
    send(outer, text="t", item={"n": [1]}, empty={}, none=None, session=Session("claude", "s"))
    left, right = {"a": Skipped("hides the outer one")}, {"r": Completed("z")}
    send(ChainMap(left, outer), previous=ChainMap({}, {}))
    send(ChainMap(right, outer), previous=ChainMap(left, {}), latest=left)
    outer["c"], left["l"] = Completed("y"), Completed("w")
    send(ChainMap(left, ChainMap(right, outer)))
    assert sorted(travelled) == ["a", "a", "b", "c", "l", "r"]

    # The tables of a long loop are let go, and one that is needed after that travels again.
    for number in range(100):
        send(ChainMap({"inner": Completed(str(number))}, outer))
    send(ChainMap(left, outer))
    assert travelled[6:] == ["inner"] * 100 + ["a", "l"]
    assert len(sender._sent) == len(receiver._tables) < 50


def test_an_output_whose_secret_is_gone_fails_the_node():
    change = StepSender().pack(Step(None, {"a": Completed("[hidden:123456]")}, {}))

    with pytest.raises(FailedPrecondition, match="resume with --from a"):
        StepReceiver(None).unpack(change)


class Frames:
    def __init__(self, frame):
        self.incoming, self.written = asyncio.Queue(), asyncio.Queue()
        self.incoming.put_nowait(frame)
        self.read, self.write = self.incoming.get, self.written.put


@pytest.mark.parametrize(
    "frame",
    [
        b"not JSON",
        b'{"type": "_Call", "method": "_sessions_of", "arguments": ["run"]}',
        b'{"type": "_Call", "method": "news", "arguments": [1, "text"]}',
        b'{"type": "_Answer", "number": 7}',
    ],
)
async def test_a_message_that_was_not_offered_ends_the_link(frame):
    link = PodHost(Path(), object, object).link

    with pytest.raises((FailedPrecondition, ValueError, KeyError)):
        await link.exchange(Frames(frame))


async def test_a_pod_cannot_ask_about_another_run():
    call = {"type": "_Call", "method": "load_session", "arguments": ["run", "key"], "number": 1}
    frames = Frames(json.dumps(call).encode())
    exchange = asyncio.create_task(PodHost(Path(), object, object).link.exchange(frames))

    assert b"does not work for that run" in await frames.written.get()
    frames.incoming.put_nowait(None)
    await exchange


def test_what_a_node_puts_among_the_transcripts_is_passed_over(tmp_path):
    text = '{"node_id": "a", "iteration": "", "invocation": 1, "attempt": 1}\n'
    for run in ("own", "other"):
        (tmp_path / run / "attempts").mkdir(parents=True)
        (tmp_path / run / "attempts/9.log").write_text(text + run)
    attempts = tmp_path / "own/attempts"
    (attempts / "1.log").symlink_to(tmp_path / "other/attempts/9.log")
    os.mkfifo(attempts / "2.log")
    (attempts / "3.log").write_text("[]\n")
    (tmp_path / "linked").symlink_to("other")

    assert [part.text for part in TranscriptReader(tmp_path / "own", "").new_parts()] == ["own"]
    assert not list(TranscriptReader(tmp_path / "linked", "").new_parts())


@pytest.mark.parametrize(
    ("keys", "reads"),
    [
        ({"url": "https://example.com/hook?channel=ci"}, False),
        ({"url": "slack://a/b/c"}, False),
        ({"command": "true"}, True),
        ({"url": "https://example.com/$PGPASSWORD"}, True),
        ({"url": "https://example.com/", "secret": "${KEY}"}, True),
        ({"url": "workflows://example.com/a/b?template=/etc/key.json"}, True),
    ],
)
def test_which_notify_targets_could_read_the_executor(keys, reads):
    assert Target(**keys).can_read_its_machine == reads
