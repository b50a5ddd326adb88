"""ACLs, passwords and logging in."""

from differential.conversation import Conversation, Request
from differential.requests import metadata
from differential.schema import Json, versions

ANY, TOPIC, GROUP, CLUSTER = 1, 2, 3, 4
MATCH, LITERAL, PREFIXED = 2, 3, 4
READ, WRITE, DESCRIBE = 3, 4, 8
DENY, ALLOW = 2, 3


def acl(name: str, **changes: object) -> Json:
    resource = {"resourceType": TOPIC, "resourceName": name, "resourcePatternType": LITERAL}
    return {**resource, "principal": "User:ann", "host": "*", "operation": READ, "permissionType": ALLOW, **changes}


def acl_filter(name: str | None, **changes: object) -> Json:
    resource = {"resourceTypeFilter": ANY, "resourceNameFilter": name, "patternTypeFilter": ANY}
    return {**resource, "principalFilter": None, "hostFilter": None, "operation": ANY, "permissionType": ANY, **changes}


def acls(broker: Conversation) -> None:
    def create(*creations: Json) -> Request:
        return Request("CreateAcls", {"creations": list(creations)})

    def describe(name: str | None, **changes: object) -> Request:
        return Request("DescribeAcls", acl_filter(name, **changes))

    for version in versions("CreateAcls"):
        name = f"acl-{version}"
        broker.step("one", create(acl(name)).at(version))
        broker.settled("one", describe(name).at(version), lambda response: response["resources"])
        broker.step("one", Request("DeleteAcls", {"filters": [acl_filter(name)]}).at(version))
        broker.settled("deleted", describe(name).at(version), lambda response: not response["resources"])

    several = [
        acl("sales.eu"),
        acl("sales.eu", principal="User:bo", host="10.0.0.1", operation=WRITE, permissionType=DENY),
        acl("sales.", resourcePatternType=PREFIXED),
        acl("*"),
        acl("sales.eu", resourceType=GROUP),
        acl("kafka-cluster", resourceType=CLUSTER, operation=DESCRIBE),
    ]
    broker.step("several", create(*several))
    broker.step("again", create(several[0]))
    broker.settled("all", describe(None), lambda response: len(response["resources"]) == 5)
    for name, request in {
        "by name": describe("sales.eu"),
        "all that bear on a topic": describe("sales.eu", resourceTypeFilter=TOPIC, patternTypeFilter=MATCH),
        "prefixes": describe(None, patternTypeFilter=PREFIXED),
        "by user": describe(None, principalFilter="User:bo"),
        "by host": describe(None, hostFilter="10.0.0.1"),
        "by operation": describe(None, operation=DESCRIBE),
        "denials": describe(None, permissionType=DENY),
        "no name": create(acl("")),
        "another cluster": create(acl("other", resourceType=CLUSTER)),
        "no kind of principal": create(acl("sales.eu", principal="ann")),
        "nothing to delete": Request("DeleteAcls", {"filters": [acl_filter("acl-missing")]}),
        "everything": Request("DeleteAcls", {"filters": [acl_filter(None)]}),
    }.items():
        broker.step(name, request)


def passwords(broker: Conversation) -> None:
    def set_password(name: str, mechanism: int = 1, iterations: int = 4096) -> Request:
        secret = {"salt": b"salt" * 4, "saltedPassword": b"k" * (64 if mechanism == 2 else 32)}
        new = {"name": name, "mechanism": mechanism, "iterations": iterations, **secret}
        return Request("AlterUserScramCredentials", {"upsertions": [new]})

    def delete(name: str, mechanism: int) -> Request:
        return Request("AlterUserScramCredentials", {"deletions": [{"name": name, "mechanism": mechanism}]})

    def describe(*names: str) -> Request:
        return Request("DescribeUserScramCredentials", {"users": [{"name": name} for name in names] or None})

    def has(count: int) -> None:
        name = f"with {count} passwords"
        broker.settled(name, describe("ann"), lambda found: len(found["results"][0]["credentialInfos"]) == count)

    broker.step("nobody", describe())
    broker.step("first", set_password("ann"))
    broker.step("second", set_password("ann", 2, 8192))
    has(2)
    for version in versions("DescribeClientQuotas"):
        of_ann = {"components": [{"entityType": "user", "match": "ann"}], "strict": True}
        broker.step("none", Request("DescribeClientQuotas", of_ann).at(version))
    for name, request in {
        "everybody": describe(),
        "unknown user": describe("ann", "bo"),
        "a user twice": describe("ann", "ann"),
        "no name": set_password(""),
        "unknown mechanism": set_password("bo", 9),
        "few iterations": set_password("bo", 1, 100),
        "many iterations": set_password("bo", 1, 1_000_000),
        "deleting an unknown user": delete("bo", 1),
        "deleting one": delete("ann", 1),
    }.items():
        broker.step(name, request)
    has(1)
    broker.step("deleting it again", delete("ann", 1))
    broker.step("deleting the last", delete("ann", 2))
    has(0)


def logging_in_late(broker: Conversation) -> None:
    broker.ask(metadata())
    for version in versions("SaslHandshake"):
        broker.step("late", Request("SaslHandshake", {"mechanism": "SCRAM-SHA-256"}).at(version))
    for version in versions("SaslAuthenticate"):
        broker.step("late", Request("SaslAuthenticate", {"authBytes": b"n,,n=ann,r=nonce"}).at(version))


SCRIPTS = [acls, passwords, logging_in_late]
