"""Group membership, in the classic protocol."""

from differential.conversation import Conversation, Request
from differential.members import (
    Member,
    await_coordinator,
    await_state,
    delete_groups,
    describe_groups,
    find_coordinator,
)
from differential.requests import only
from differential.schema import SERVED, Json, versions


def finding_coordinators(broker: Conversation) -> None:
    await_coordinator(broker, "found", "found-too", "")
    for version in versions("FindCoordinator"):
        broker.step("a group", find_coordinator("found").at(version))
    broker.step("two groups", find_coordinator("found", "found-too"))
    broker.step("no groups", find_coordinator())
    for version in (3, 4):
        broker.step("empty name", find_coordinator("").at(version))
        broker.step("unknown kind", find_coordinator("found", kind=9).at(version))


def one_member(broker: Conversation) -> None:
    for round_ in versions("JoinGroup"):

        def step(name: str, request: Request, round_: int = round_) -> Json:
            return broker.step(f"{name} ({round_})", request.at(min(round_, SERVED[request.api][1])))

        group = f"alone-{round_}"
        await_coordinator(broker, group)
        member = Member(broker, group, f"member {round_}")
        if round_ >= 4:
            member.learn(step("without an id", member.join()))
        member.learn(step("join", member.join()))
        step("sync", member.sync({member.id: b"all"}))
        step("stable", member.heartbeat())
        step("stable", describe_groups(group))
        step("leave", member.leave())
        if round_ <= 5:
            step("after leaving", member.heartbeat())
            step("after leaving", member.leave())
            step("after leaving", describe_groups(group))


def rebalancing(broker: Conversation) -> None:
    await_coordinator(broker, "pair")
    first = Member(broker, "pair", "first", offers=["sticky", "range"])
    second = Member(broker, "pair", "second", offers=["range"])
    described = describe_groups("pair")
    first.obtain_id()
    broker.step("with only an id given out", described)
    first.learn(broker.step("first", first.join()))
    broker.step("before the sync", described)
    broker.step("before the sync", first.heartbeat())
    broker.step("first", first.sync({first.id: b"all"}))
    broker.step("repeated", first.sync())

    second.obtain_id()
    joining = second.join()
    broker.send(joining, on="second")
    await_state(broker, "pair", "PreparingRebalance")
    broker.step("while joining", described)
    broker.step("while joining", first.heartbeat())
    broker.step("while joining", first.sync())
    broker.step("while joining", delete_groups("pair"))
    first.learn(broker.step("the leader of two", first.join()))
    second.learn(broker.receive("the follower", joining, on="second"))
    broker.step("the follower again, before the sync", second.join())
    broker.step("last generation", first.heartbeat(generationId=1))
    broker.send(second.sync(), on="second")
    broker.step("the leader of two", first.sync({first.id: b"left", second.id: b"right", "nobody": b"rest"}))
    broker.receive("the follower", second.sync(), on="second")
    broker.step("two members", described)
    broker.step("the follower again, unchanged", second.join())
    broker.step("still stable", first.heartbeat())

    joining = first.join()
    broker.send(joining, on="first")
    await_state(broker, "pair", "PreparingRebalance")
    second.learn(broker.step("the follower, after the leader joined again", second.join()))
    first.learn(broker.receive("the leader again", joining, on="first"))
    broker.step("leaving one out", first.sync({first.id: b"all"}))
    broker.step("left out", second.sync())

    broker.step("the leader", first.leave())
    broker.step("after the leader left", second.heartbeat())
    second.learn(broker.step("the new leader", second.join()))
    broker.step("the new leader", second.sync({second.id: b"all"}))
    broker.step("the last member", second.leave())
    broker.step("empty", described)


def rebalance_timeout(broker: Conversation) -> None:
    await_coordinator(broker, "late")
    late, prompt = Member(broker, "late", "late"), Member(broker, "late", "prompt")
    late.settle_alone(rebalanceTimeoutMs=3000)
    prompt.obtain_id()
    prompt.learn(broker.step("while another does not", prompt.join(rebalanceTimeoutMs=3000)))
    broker.step("dropped", late.heartbeat())


def wrong_members(broker: Conversation) -> None:
    await_coordinator(broker, "strict", "strict-missing", "")
    member, stranger = Member(broker, "strict", "member"), Member(broker, "strict", "stranger")
    member.settle_alone()
    joins = {
        "empty group name": stranger.join(groupId=""),
        "session too short": stranger.join(sessionTimeoutMs=10),
        "session too long": stranger.join(sessionTimeoutMs=2**31 - 1),
        "unknown member": stranger.join(memberId="nobody"),
        "unknown member of an unknown group": stranger.join(groupId="strict-missing", memberId="nobody"),
        "other protocol type": stranger.join(protocolType="other"),
        "no protocol in common": stranger.join(protocols=[{"name": "other", "metadata": b""}]),
        "no protocols": stranger.join(protocols=[]),
        "no protocols in a new group": stranger.join(groupId="strict-missing", protocols=[]),
        "no protocol type in a new group": stranger.join(groupId="strict-missing", protocolType=""),
    }
    for name, request in joins.items():
        for version in (0, 9):
            broker.step(name, request.at(version))
    wrong: dict[str, Json] = {
        "unknown member": {"memberId": "nobody"},
        "no member": {"memberId": ""},
        "unknown group": {"groupId": "strict-unheard-of"},
        "empty group name": {"groupId": ""},
    }
    for name, fields in wrong.items():
        for request in (member.sync(**fields), member.heartbeat(**fields), member.leave(**fields)):
            broker.step(name, request.at(0))
            broker.step(name, request)
    for request in (member.sync(generationId=7), member.heartbeat(generationId=7)):
        broker.step("wrong generation", request.at(0))
        broker.step("wrong generation", request)
    broker.step("other protocol", member.sync(protocolName="other"))
    broker.step("other protocol type", member.sync(protocolType="other"))
    broker.step("no protocol", member.sync(protocolType=None, protocolName=None))
    broker.step("nobody", Request("LeaveGroup", {"groupId": "strict"}))
    broker.step("undisturbed", member.heartbeat())
    both = [{"memberId": member.id}, {"memberId": "nobody"}]
    broker.step("one known, one not", Request("LeaveGroup", {"groupId": "strict", "members": both}))


def static_members(broker: Conversation) -> None:
    await_coordinator(broker, "static")
    old = Member(broker, "static", "first life", "instance")
    old.learn(broker.step("needs no id", old.join()))
    broker.step("first life", old.sync({old.id: b"all"}))
    for version in (3, 4):
        broker.step("first life", describe_groups("static").at(version))
    new = old
    for version in (5, 9):
        new = Member(broker, "static", f"life with v{version}", "instance")
        new.learn(broker.step("restarted", new.join().at(version)))
        broker.step(f"restarted with v{version}", new.sync())
        broker.step(f"restarted with v{version}", new.heartbeat())
    for request in (old.join(), old.sync(), old.heartbeat(), old.leave()):
        broker.step("fenced", request)
    other: Json = {"groupInstanceId": "other"}
    for request in (new.join(**other), new.sync(**other), new.heartbeat(**other), new.leave(**other)):
        broker.step("unknown instance", request)
    broker.step("without its instance", new.heartbeat(groupInstanceId=None))
    changed = Member(broker, "static", "changed life", "instance", offers=["sticky", "range"])
    changed.learn(broker.step("restarted with another protocol", changed.join()))
    broker.step("by instance alone", changed.leave(memberId=""))
    broker.step("removed", describe_groups("static"))


def administering_groups(broker: Conversation) -> None:
    def listed(name: str, version: int = 5, **fields: object) -> None:
        request = Request("ListGroups", fields, version)
        broker.record(name, request, only(broker.ask(request), "groups", "groupId", "admin-"))

    def given_empty(group: str) -> None:
        member = Member(broker, group, f"member of {group}")
        member.settle_alone()
        broker.ask(member.leave())

    await_coordinator(broker, "admin-busy", "admin-empty", "admin-missing", "")
    Member(broker, "admin-busy", "busy").settle_alone()
    given_empty("admin-empty")
    for version in versions("ListGroups"):
        listed("all", version)
    listed("stable", 4, statesFilter=["Stable"])
    listed("state in lower case", statesFilter=["empty"])
    listed("unknown state", statesFilter=["Asleep"])
    listed("classic", typesFilter=["Classic"])
    listed("another type", typesFilter=["consumer"])
    for version in (0, 5):
        broker.step("unknown group", describe_groups("admin-missing").at(version))
    broker.step("several", describe_groups("admin-busy", "admin-empty", "admin-missing"))
    broker.step("empty name", describe_groups(""))
    broker.step("no groups", describe_groups())
    broker.step("authorized operations", describe_groups("admin-empty", includeAuthorizedOperations=True))
    for version in versions("DeleteGroups"):
        broker.step("empty, busy and unknown", delete_groups("admin-empty", "admin-busy", "admin-missing").at(version))
        listed(f"after DeleteGroups v{version}")
        given_empty("admin-empty")
    broker.step("empty name", delete_groups(""))
    broker.step("a group twice", delete_groups("admin-empty", "admin-empty"))
    broker.step("deleted", describe_groups("admin-empty"))


SCRIPTS = [
    finding_coordinators,
    one_member,
    rebalancing,
    rebalance_timeout,
    wrong_members,
    static_members,
    administering_groups,
]
