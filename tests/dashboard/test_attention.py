"""The overview must neither hide trouble nor keep showing what has been mended."""

from visitor import ADMIN_TOKEN, ask, fail, words

from app.web.dashboard import attention

AN_HOUR_OLD = "UPDATE towline.jobs SET created_at = created_at - interval '1 hour'"


async def test_every_page_says_that_towline_is_down(web, visitor, sql):
    job_id = await web.client.enqueue("external")
    await sql.execute(AN_HOUR_OLD)
    await web.post("/v1/down", token=ADMIN_TOKEN)
    for path in ("/", "/jobs", f"/jobs/{job_id}", "/queues", "/workers"):
        assert (await visitor.reads(path)).count("Towline is down for maintenance") == 1, path
    assert "job queued" not in await visitor.reads("/")  # Maintenance is its only cause.
    assert "maintenance" not in words(await ask(web.url, "GET", "/sign-in"))
    await web.post("/v1/up", token=ADMIN_TOKEN)
    text = await visitor.reads("/")
    assert "maintenance" not in text and "1 external job queued" in text


async def test_a_paused_group_hides_no_other_wait(web, visitor):
    await web.client.pause(group="held")
    await web.client.enqueue("external", group="held")
    assert "no online worker" not in await visitor.reads("/")
    await web.client.enqueue("external", group="free")
    assert "Waiting: no online worker runs external" in await visitor.reads("/")


async def test_a_job_whose_type_has_gone_needs_attention_at_once(web, visitor, sql):
    await web.client.enqueue("external")
    await sql.execute("UPDATE towline.jobs SET type = 'old'; UPDATE towline.ready SET type = 'old'")
    assert "1 old job queued" in await visitor.reads("/")


async def test_an_old_failure_does_not_stand_in_for_one_that_was_retried(web, visitor, sql):
    await fail(web)
    await sql.execute("UPDATE towline.finished SET finished_at = now() - interval '3 days'")
    job_id = await fail(web)
    await visitor.waits_for("/", "0 done 1 failed")
    assert "1 job failed in the last 24 hours" in await visitor.reads("/")
    await web.client.retry(job_id)
    assert "in the last 24 hours" not in await visitor.reads("/")


async def test_failures_that_the_charts_never_saw_need_attention(web, visitor, sql, monkeypatch):
    """As those from before an upgrade."""
    await sql.execute("ALTER TABLE towline.finished DISABLE TRIGGER note_finished")
    for _ in range(3):
        await fail(web)
    assert "3 jobs failed in the last 24 hours 3 external" in await visitor.reads("/")
    monkeypatch.setattr(attention, "MOST_FAILURES", 2)
    assert "At least 2 jobs failed in the last 24 hours" in await visitor.reads("/")
