"""A visitor to the dashboard in this process, who sends what a browser would and runs no script."""

from html.parser import HTMLParser

from fastapi.testclient import TestClient

SAME_ORIGIN = {"sec-fetch-site": "same-origin"}


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self._pieces = [], []
        self.feed(html)
        self.text = " ".join(" ".join(self._pieces).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._pieces.append(data)

    def values(self, attribute, tag=None):
        chosen = (found for name, found in self.elements if tag in (None, name))
        return [found[attribute] for found in chosen if attribute in found]


class Visitor(TestClient):
    def __init__(self, app, address="https://localhost"):
        super().__init__(app, base_url=f"{address}/dashboard/", follow_redirects=False)

    def submit(self, path, **fields):
        return self.post(path, data=fields, headers=SAME_ORIGIN)

    def log_in(self, secret="the-operator"):
        assert self.submit("login", secret=secret).status_code == 303
        return self

    def steer(self, path, **fields):
        reply = self.submit(path, **fields)
        assert reply.status_code == 204, Document(reply.text).text

    def read(self, path):
        reply = self.get(path)
        assert reply.status_code == 200, reply.text
        return Document(reply.text)

    def is_logged_in(self):
        return self.get("fleet").status_code == 200
