"""Abreast answers scripted requests as Apache Kafka does. Under `--broker kafka`, two Kafkas are compared."""

from collections import defaultdict
from contextlib import closing

import pytest

from differential.conversation import Conversation, Request
from differential.deliberate import DELIBERATE
from differential.schema import SERVED, api_key
from differential.scripts import SCRIPTS
from differential.transcript import Transcript, compact
from harness.admin import Admin
from harness.cluster import Abreast, Kafka


def one_node(broker):
    with broker.running(1) as cluster:
        Admin(cluster).await_health()
        yield cluster


@pytest.fixture(scope="module")
def reference():
    yield from one_node(Kafka)


@pytest.fixture(scope="module")
def subject(broker):
    yield from one_node(broker)


@pytest.fixture(scope="module")
def transcripts(reference, subject, relay, pytestconfig):
    """Runs each script once, when it is first asked for."""
    done = {}

    def of(script):
        if script not in done:
            done[script] = [Transcript(SCRIPTS[script], relay, side.port(1)) for side in (reference, subject)]
        return done[script]

    yield of
    if folder := pytestconfig.getoption("transcripts"):
        folder.mkdir(parents=True, exist_ok=True)
        for side, name in enumerate(["reference.txt", "subject.txt"]):
            lines = [f"{script}: {line}\n" for script, pair in done.items() for line in pair[side].lines()]
            (folder / name).write_text("".join(lines))


@pytest.mark.parametrize("script", SCRIPTS)
def test_same_answers(script, transcripts, subject):
    expected, found = transcripts(script)
    assert expected.failure is None, expected.failure
    assert not [name for name, step in expected.steps.items() if "unreadable" in step.response.get("outcome", "")]

    differences = list(expected.differences(found))
    allowed = [entry for entry in DELIBERATE if entry.script == script and isinstance(subject, Abreast)]
    # The same difference in several steps is shown once.
    steps = defaultdict(list)
    for difference in differences:
        if not any(entry.covers(difference) for entry in allowed):
            values = f"Kafka {compact(difference.expected)[:400]}, here {compact(difference.found)[:400]}"
            steps[f"{difference.field or 'all'}: {values}"].append(difference.step)
    problems = [f"{what}\n    in {' | '.join(where)}" for what, where in steps.items()]
    if found.failure:
        problems.append(f"the script stopped after {len(found.steps)} of {len(expected.steps)} steps\n{found.failure}")
    problems += [f"no longer differs: {entry}" for entry in allowed if not any(map(entry.covers, differences))]
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


def test_scripts_cover_every_served_version(transcripts):
    requests = [step.request for script in SCRIPTS for step in transcripts(script)[0].steps.values()]
    served = {(api, version) for api, (lowest, highest) in SERVED.items() for version in range(lowest, highest + 1)}
    assert {(request.api, request.chosen_version) for request in requests} == served
    assert {entry.script for entry in DELIBERATE} <= SCRIPTS.keys()


def test_advertises_what_the_scripts_cover(subject, relay):
    with closing(Conversation(relay, subject.port(1))) as broker:
        listed = broker.ask(Request("ApiVersions", version=0))["apiKeys"]
    advertised = {each["apiKey"]: (each["minVersion"], each["maxVersion"]) for each in listed}
    served = {api_key(api): span for api, span in SERVED.items()} | {api_key("Produce"): (0, SERVED["Produce"][1])}
    if not isinstance(subject, Abreast):
        advertised = {key: (advertised[key][0], min(advertised[key][1], served[key][1])) for key in served}
    assert advertised == served


def test_tells_a_client_that_is_too_new_what_to_ask(subject, relay):
    with closing(Conversation(relay, subject.port(1))) as broker:
        response = broker.step("too new", Request("ApiVersions"), claimed=99)
    assert response["errorCode"] == 35
    (own,) = [each for each in response["apiKeys"] if each["apiKey"] == api_key("ApiVersions")]
    assert own["minVersion"] == 0 and own["maxVersion"] >= SERVED["ApiVersions"][1]
