"""The processes of a job as the matching of ranks takes them, whichever host they are on."""

from __future__ import annotations

from dataclasses import dataclass

from hangsafe.diagnosis.graph import Node
from hangsafe.diagnosis.ranks.records import Member, members_of


@dataclass
class Seen:
    """One process's nodes, and what is known of it from outside."""

    pid: int  # as the process itself knows it
    nodes: list[Node]
    state: str = ""  # stopped, exited or dead
    ended_ns: int = 0
    host: str = ""
    salt: int = 0
    confirmed: bool = True  # for another host's: two reads in a row agree on its collectives

    def members(self, now_ns: int) -> list[Member]:
        members = members_of(self.nodes, self.pid, self.salt)
        for member in members:
            ended_ns = member.ending.data.get("since_ns", now_ns) if member.ending and member.ended else self.ended_ns
            if self.state and not (self.state == "stopped" and member.ended):
                member.state = "exited" if self.state == "dead" and member.ended else self.state
            member.ended_for = (now_ns - ended_ns) / 1e9 if member.ended else 0.0
            member.host = self.host
            member.complete &= self.confirmed
        return members
