"""Using the dashboard by plain HTTP, as a browser with no script would."""

import html
import re
from dataclasses import dataclass
from urllib.parse import urlencode

from support import http, until

ADMIN_TOKEN = "admin-secret"
NASTY = "<img src=x onerror=alert(1)>\"'&amp; {{7*7}} ก"


def ask(url, method, path, form=None, **headers):
    body = form and urlencode(form, doseq=True).encode()
    return http(url, method, path, body, token="", headers=headers, allow_redirects=False)


def cookie_of(answer):
    return answer.headers["Set-Cookie"].partition(";")[0]


def words(answer):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", answer.text)).split())


@dataclass
class Visitor:
    url: str
    cookie: str

    @classmethod
    async def signed_in(cls, url):
        return cls(url, cookie_of(await ask(url, "POST", "/sign-in", {"token": ADMIN_TOKEN})))

    def get(self, path):
        return ask(self.url, "GET", path, Cookie=self.cookie)

    async def reads(self, path):
        answer = await self.get(path)
        assert answer.status == 200, answer.text
        return words(answer)

    async def waits_for(self, path, text):
        async def has_it():
            return text in await self.reads(path)

        await until(has_it)

    async def key(self):
        return re.search(r'name="key" value="(\w+)"', (await self.get("/workers")).text)[1]

    async def post(self, path, **form):
        form = {"key": await self.key(), **form}
        return await ask(self.url, "POST", path, form, Cookie=self.cookie)


async def fail(web, error="it broke", **options):
    """A job that has failed, by way of a worker in another language."""
    job_id = await web.client.enqueue("external", max_attempts=1, priority=0, **options)
    claim = await web.claim(types=["external"])
    await web.post(f"/worker/{claim['id']}/fail", {"error": error})
    return job_id
