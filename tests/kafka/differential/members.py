"""The requests of a group's members."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from differential.conversation import Conversation, Request
from differential.requests import succeeded
from differential.schema import Json


def find_coordinator(*keys: str, kind: int = 0) -> Request:
    return Request("FindCoordinator", {"key": keys[0] if keys else "", "keyType": kind, "coordinatorKeys": list(keys)})


def describe_groups(*groups: str, **fields: object) -> Request:
    return Request("DescribeGroups", {"groups": list(groups), **fields})


def delete_groups(*groups: str) -> Request:
    return Request("DeleteGroups", {"groupsNames": list(groups)})


def await_coordinator(broker: Conversation, *groups: str) -> None:
    broker.wait(find_coordinator(*groups), succeeded)
    broker.wait(describe_groups(*groups), succeeded)
    broker.wait(Request("ListGroups"), succeeded)


def await_state(broker: Conversation, group: str, state: str) -> None:
    broker.wait(describe_groups(group), lambda response: response["groups"][0]["groupState"] == state)


@dataclass
class Member:
    """Keeps the id and generation that it was last given. Keyword arguments override fields of a request."""

    broker: Conversation
    group: str
    name: str
    instance: str | None = None
    offers: Sequence[str] = ("range",)
    id: str = ""
    generation: int = -1
    protocol_type: str | None = None
    protocol: str | None = None

    def join(self, **fields: object) -> Request:
        protocols = [{"name": name, "metadata": f"{name} of {self.name}".encode()} for name in self.offers]
        timeouts = {"sessionTimeoutMs": 60000, "rebalanceTimeoutMs": 60000}
        # Kafka looks inside the metadata of the type "consumer".
        body = {**self._who(), **timeouts, "protocolType": "scripted", "protocols": protocols}
        return Request("JoinGroup", {**body, **fields})

    def learn(self, joined: Json) -> None:
        self.id, self.generation = joined["memberId"], joined["generationId"]
        self.protocol_type, self.protocol = joined.get("protocolType"), joined["protocolName"]
        self.broker.alias(self.id, self.name)

    def obtain_id(self, **fields: object) -> None:
        self.learn(self.broker.ask(self.join(**fields)))
        # Kafka answers before it has committed a new group, and describes only what it has committed.
        self.broker.wait(describe_groups(self.group), lambda response: response["groups"][0]["groupState"] != "Dead")

    def settle_alone(self, **fields: object) -> None:
        """Becomes the only member of a stable group."""
        if self.instance is None:
            self.obtain_id(**fields)
        self.learn(self.broker.ask(self.join(**fields)))
        self.broker.ask(self.sync({self.id: b"all"}))

    def sync(self, shares: Mapping[str, bytes] | None = None, **fields: object) -> Request:
        assignments = [{"memberId": member, "assignment": share} for member, share in (shares or {}).items()]
        protocol = {"protocolType": self.protocol_type or "scripted", "protocolName": self.protocol}
        body = {**self._who(), **protocol, "generationId": self.generation, "assignments": assignments}
        return Request("SyncGroup", {**body, **fields})

    def heartbeat(self, **fields: object) -> Request:
        return Request("Heartbeat", {**self._who(), "generationId": self.generation, **fields})

    def leave(self, **fields: object) -> Request:
        who = {**self._who(), **fields}
        group = who.pop("groupId")
        return Request("LeaveGroup", {"groupId": group, "memberId": who["memberId"], "members": [who]})

    def commit(self, topic: str, *partitions: Json, **fields: object) -> Request:
        topics = [{"name": topic, "partitions": list(partitions)}]
        body = {**self._who(), "generationIdOrMemberEpoch": self.generation, "topics": topics}
        return Request("OffsetCommit", {**body, **fields})

    def _who(self) -> Json:
        return {"groupId": self.group, "memberId": self.id, "groupInstanceId": self.instance}
