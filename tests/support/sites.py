"""A real centre, with real sites below it."""

from tests.support.fleet import Fleet, wait_for


class Centre(Fleet):
    def site(self, name, devices=(), task="Tiny", *options, token=None, **how):
        """`devices` maps names to their numbers of samples. It returns once all are online."""
        joining = ("--upstream", token or self.token(), "--name", name)
        site = self.enter_context(Centre(self.folder / name, *joining, *options, **how))
        for device, samples in dict(devices).items():
            site.add(device, task, samples)
        if devices:
            self.await_online(name, len(devices))
        return site

    def link(self, name=None):
        """To that site, or else to the upstream."""
        links = self.client.links()
        return next(it for it in links if (it.name == name if name else it.role == "upstream"))

    def await_online(self, site, devices):
        wait_for(lambda: self.link(site).detail.startswith(f"{devices} of {devices} "))
        wait_for(lambda: self.device(site).tasks and self.device(site).state != "paused")

    def notices(self):
        return [event.message for event in self.client.events(limit=1000)]
