"""Fetch sessions."""

from differential.batches import batch
from differential.conversation import Conversation, Request
from differential.requests import fetch, given_topic, position, produce
from differential.schema import Json


def fetch_sessions(broker: Conversation) -> None:
    for version in (7, 12, 16):
        _one_session(broker, f"session-{version}", version)


def _one_session(broker: Conversation, topic: str, version: int) -> None:
    session, epoch = 0, 0

    def request(*positions: Json, **fields: object) -> Request:
        body = fetch(topic, topic_id, *positions).body if positions else {}
        return Request("Fetch", {**body, "sessionId": session, "sessionEpoch": epoch, **fields}, version)

    def step(name: str, *positions: Json, **fields: object) -> None:
        nonlocal epoch, session
        response = broker.step(name, request(*positions, **fields))
        if response["errorCode"] == 0:
            epoch, session = epoch + 1, response["sessionId"] or session

    def forget(*partitions: int) -> list[Json]:
        return [{"topic": topic, "topicId": topic_id, "partitions": list(partitions)}]

    topic_id = given_topic(broker, topic, 3)
    broker.ask(produce(topic, batch(2)))
    step("opens", position(0), position(0, 1))
    step("has not moved on")
    step("moves on", position(2))
    broker.ask(produce(topic, batch(), 1))
    step("has news")
    step("adds a partition", position(1, 1), position(0, 2))
    step("forgets a partition", forgottenTopicsData=forget(1))
    broker.ask(produce(topic, batch(), 1))
    step("has no news")
    step("asks too far", position(9))
    step("the error stays")
    step("adds an unknown partition", position(2), position(0, 7))
    step("repeats an epoch", sessionEpoch=1)
    broker.step(f"names topics in the other way than v{version}", request(position(2)).at(13 if version < 13 else 12))
    step("closes", position(2), sessionEpoch=-1)
    step("is closed")
    epoch = 0
    step("opens again", position(2))
    step("forgets all", forgottenTopicsData=forget(0))
    step("was emptied")


SCRIPTS = [fetch_sessions]
