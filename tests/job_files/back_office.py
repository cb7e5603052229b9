"""A back office: a customer sends a scan in a chat, and gets an answer."""

import asyncio
import os
import re
from pathlib import Path

import aiohttp

from app.jobs import WebContext, job, on_done


async def gate(name):
    """Where the test stops the web in mid-job."""
    folder = Path(os.environ["TEST_GATES"])
    (folder / f"at-{name}").touch()
    while not (folder / f"open-{name}").exists():
        await asyncio.sleep(0.01)


@job("chat.received", side="web")
async def received(ctx: WebContext, payload):
    for event in payload["body"]["events"]:
        url = f"{os.environ['TEST_CHAT_API']}/message/{event['message']['id']}/content"
        async with aiohttp.ClientSession(raise_for_status=True) as chat, chat.get(url) as scan:
            source = await ctx.store(await scan.read(), "scan.png")
        await ctx.enqueue("doc.index", files={"source": source}, meta=event["source"])
    await gate("received")


@on_done("doc.index")
async def answer(ctx: WebContext, result):
    (number,) = re.findall(r"Invoice (\d+)", (await ctx.read("text")).decode())
    await ctx.db.execute("INSERT INTO payments VALUES ($1)", int(number))
    await ctx.send("crm", {"to": ctx.job.meta["userId"], "text": f"Invoice {number} is paid."})
    await gate("decision")
