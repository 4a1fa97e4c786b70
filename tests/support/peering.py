"""Scripted aggregators as peers. The test takes the place of the thread that dials."""

from emberfl_aggregator.service.access import memberships
from emberfl_aggregator.service.peers import dialling, exchange
from emberfl_aggregator.service.upkeep import background
from emberfl_shared.wire.peers import News
from emberfl_shared.wire.trust import hash_secret
from tests.support.scripted import ScriptedDevice, ok


class Line(ScriptedDevice):
    """From `caller`, which has been given a join token of `host`."""

    def __init__(self, caller, host, **token):
        super().__init__(host, None, None)
        self.caller, token = caller, host.token(**token)
        self.dialled = dialling.Dialler(caller.aggregator, None, token).name  # the host, there
        with caller.aggregator.database.write() as session:
            self.name = memberships.default_name(session)  # the caller, here
            key = exchange.membership_key(exchange.own_pin(host.aggregator))
            secrets = {"credential": self.credential, "token_sha256": hash_secret(token.secret)}
            trust = {"addresses": token.addresses, "ca": None, "server_name": None}
            memberships.save(session, key, memberships.Joined(name=self.name, **trust, **secrets))
        body = {"name": self.name, "credential": self.credential, "tasks": [], "peer": True}
        ok(host.http.post("/enrolment", json=body | {"join_secret": token.secret}))

    def _own_news(self):
        return exchange.tell(self.caller.aggregator, self.dialled)

    def say(self, news):
        return self.call("POST", "/peer/news", json=news.model_dump())

    def swap(self):
        """News both ways, and then one part of each model that is wanted. Gives the news."""
        news, here = News(**ok(self.say(self._own_news())).json()), self.caller.aggregator
        exchange.hear(here, self.dialled, news)
        for part in self._own_news().wants:
            content = ok(self.call("GET", part.path.removeprefix("/device"))).content
            exchange.accept_part(here, self.dialled, part, content)
        for part in news.wants:
            content = exchange.read_part(here, self.dialled, part)
            ok(self.call("PUT", part.path.removeprefix("/device"), content=content))
        return news, self._own_news()


def settle(*lines):
    """Until neither end has anything new to say."""
    servers = dict.fromkeys(server for line in lines for server in (line.caller, line.server))
    heard = []
    while len(heard) < 2 or heard[-1] != heard[-2]:
        heard.append([line.swap() for line in lines])
        for server in servers:
            background.do_chores(server.aggregator, collect=False)
