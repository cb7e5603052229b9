-- Summaries of the history, for lists and charts. Another index on jobs or finished would slow
-- every job, so a chore keeps these, a moment behind. Readers make up for what it has not seen.

-- One row for each statement that finished jobs, until the chore takes it. It commits with them,
-- so neither the order of ids nor that of commits matters.
CREATE TABLE towline.newly_finished (
    status towline.outcome, -- Null for jobs that were retried or removed.
    job_ids bigint[] NOT NULL
) WITH (vacuum_truncate = false, toast_tuple_target = 8160);
ALTER TABLE towline.newly_finished ALTER job_ids SET STORAGE EXTERNAL;

-- When a job last fell due or was retried by hand, so that a delay is not counted as a wait.
CREATE TABLE towline.due_times (
    job_id bigint PRIMARY KEY,
    due_at timestamptz NOT NULL
);

CREATE FUNCTION towline.note_finished() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO towline.newly_finished SELECT status, array_agg(job_id) FROM changed GROUP BY status;
    RETURN NULL;
END $$;
CREATE TRIGGER note_finished AFTER INSERT ON towline.finished REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION towline.note_finished();

CREATE FUNCTION towline.note_unfinished() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO towline.newly_finished
    SELECT NULL, array_agg(job_id) FROM changed HAVING count(*) > 0;
    -- A retry moves one job. Retention takes a thousand, and the chore clears up after a stray.
    INSERT INTO towline.due_times SELECT min(job_id), now() FROM changed HAVING count(*) = 1
    ON CONFLICT (job_id) DO UPDATE SET due_at = excluded.due_at;
    RETURN NULL;
END $$;
CREATE TRIGGER note_unfinished AFTER DELETE ON towline.finished REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION towline.note_unfinished();

CREATE FUNCTION towline.note_due() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO towline.due_times SELECT job_id, due_at FROM changed WHERE due_at <= now()
    ON CONFLICT (job_id) DO UPDATE SET due_at = excluded.due_at;
    RETURN NULL;
END $$;
CREATE TRIGGER note_due AFTER DELETE ON towline.scheduled REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION towline.note_due();

-- Since when each job has been, or last was, free to start.
CREATE VIEW towline.waits AS
SELECT id, type, queue, greatest(
    created_at, (SELECT due_at FROM towline.due_times WHERE job_id = id),
    (SELECT max(finished_at) FROM towline.past_attempts WHERE job_id = id)) AS since
FROM towline.jobs;

-- A block is 2,048 ids in a row: id >> 11. A list visits only the blocks that have what it wants.
CREATE TABLE towline.blocks (
    block bigint NOT NULL,
    first_id bigint NOT NULL,
    last_id bigint NOT NULL,
    jobs integer NOT NULL,
    type text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    status towline.outcome -- Null for jobs that have not ended.
);
CREATE INDEX blocks_block ON towline.blocks (block);

-- Blocks in which a status has changed since they were counted.
CREATE TABLE towline.stale_blocks (block bigint PRIMARY KEY);

CREATE VIEW towline.changed_blocks AS
SELECT block FROM towline.stale_blocks UNION SELECT unnest(job_ids) >> 11 FROM towline.newly_finished;

-- One row. Ids are taken before their jobs commit, so an id is settled only once the transactions
-- that were taking ids when it was seen have ended.
CREATE TABLE towline.block_progress (
    counted_to bigint NOT NULL DEFAULT 0,
    settled_to bigint NOT NULL DEFAULT 0,
    seen_to bigint NOT NULL DEFAULT 0,
    takers text[] NOT NULL DEFAULT '{}'
);
INSERT INTO towline.block_progress DEFAULT VALUES;

-- The rows of one block as they are now, for its ids up to a limit.
CREATE FUNCTION towline.count_block(wanted bigint, to_id bigint) RETURNS SETOF towline.blocks
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_nestloop = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    low bigint := wanted << 11;
    high bigint := least(low + 2047, to_id);
BEGIN
    RETURN QUERY
    SELECT wanted, min(id), max(id), count(*)::integer, type, queue, status
    FROM towline.jobs LEFT JOIN towline.finished ON job_id = id AND job_id BETWEEN low AND high
    WHERE id BETWEEN low AND high GROUP BY type, queue, status;
END $$;

-- Counts new blocks, then stale ones. Says how many it counted, and how many ids are new.
CREATE FUNCTION towline.count_blocks(max_blocks integer, OUT counted integer, OUT new_ids bigint)
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    was towline.block_progress;
    progress towline.block_progress;
    newest bigint;
    takers text[] := '{}';
    due bigint[] := '{}';
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('towline.summaries'));
    SELECT * INTO was FROM towline.block_progress;
    progress := was;
    newest := greatest((SELECT max(id) FROM towline.jobs), was.seen_to);
    new_ids := newest - was.seen_to;
    IF newest > was.settled_to THEN
        -- nextval keeps this lock until its transaction ends. A prepared one has no process.
        takers := ARRAY(
            SELECT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END FROM pg_locks
            WHERE relation = 'towline.jobs_id_seq'::regclass AND mode = 'RowExclusiveLock'
              AND database = (SELECT oid FROM pg_database WHERE datname = current_database()));
        IF NOT takers && (was.takers || '{prepared}') THEN
            progress.settled_to := CASE WHEN takers = '{}' THEN newest ELSE was.seen_to END;
            progress.seen_to := newest;
            progress.takers := takers;
        END IF;
    END IF;

    IF progress.settled_to > was.counted_to THEN
        -- From the next job, since retention leaves a long stretch of unused ids.
        SELECT coalesce(min(id), progress.settled_to) INTO newest
        FROM towline.jobs WHERE id > was.counted_to;
        progress.counted_to := least(progress.settled_to, ((newest >> 11) + max_blocks << 11) - 1);
        due := ARRAY(SELECT generate_series(newest >> 11, progress.counted_to >> 11));
    END IF;
    due := due || ARRAY(
        SELECT block FROM towline.stale_blocks
        WHERE block <> ALL (due) AND block <= progress.counted_to >> 11
        ORDER BY block LIMIT max_blocks - cardinality(due));
    counted := cardinality(due);

    IF counted > 0 THEN
        DELETE FROM towline.stale_blocks WHERE block = ANY (due);
        DELETE FROM towline.blocks WHERE block = ANY (due);
        INSERT INTO towline.blocks
        SELECT c.* FROM unnest(due) block, towline.count_block(block, progress.counted_to) c;
        DELETE FROM towline.due_times WHERE job_id = ANY (ARRAY(
            SELECT d.job_id FROM unnest(due) block, LATERAL (
                SELECT job_id FROM towline.due_times
                WHERE job_id BETWEEN block << 11 AND (block << 11) + 2047 OFFSET 0) d
            WHERE (SELECT id FROM towline.jobs WHERE id = d.job_id) IS NULL));
    END IF;
    IF progress <> was THEN
        UPDATE towline.block_progress
        SET counted_to = progress.counted_to, settled_to = progress.settled_to,
            seen_to = progress.seen_to, takers = progress.takers;
    END IF;
END $$;

-- What ended in each step of time. A measure is a status, or else "wait" or "run", whose jobs are
-- in buckets: bucket b is for about 2 ^ (b / 4) milliseconds.
CREATE TABLE towline.activity (
    step_s integer NOT NULL,
    starts_at timestamptz NOT NULL,
    type text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    measure text COLLATE "C" NOT NULL,
    bucket smallint NOT NULL,
    jobs bigint NOT NULL,
    PRIMARY KEY (step_s, starts_at, type, queue, measure, bucket)
);

-- Moves rows of newly_finished into activity and stale_blocks, and says how many rows and jobs.
-- Past max_looks jobs it looks at every nth of each row, which then stands for n.
CREATE FUNCTION towline.fold_finished(
    max_rows integer, max_looks integer, steps_s integer[], kept_steps integer,
    OUT rows_taken bigint, OUT jobs_taken bigint
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('towline.summaries'));
    WITH taken AS (
        DELETE FROM towline.newly_finished
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM towline.newly_finished LIMIT max_rows))
        RETURNING status, job_ids || '{}' AS ids -- A copy, or each subscript would read it again.
    ), stale AS (
        INSERT INTO towline.stale_blocks SELECT DISTINCT unnest(ids) >> 11 FROM taken
        ON CONFLICT DO NOTHING
    ), strides AS (
        SELECT status, ((sum(cardinality(ids)) - 1) / max_looks + 1)::integer AS n
        FROM taken GROUP BY status
    ), sample AS MATERIALIZED (
        SELECT status, weight, ids[i + floor(random() * weight)::integer] AS id
        FROM taken JOIN strides USING (status), generate_series(1, cardinality(ids), n) i,
             least(n, cardinality(ids) - i + 1) weight
    ), looked AS MATERIALIZED (
        SELECT s.status, s.weight, j.type, j.queue, coalesce(f.finished_at, now()) AS ended_at,
               f.finished_at - f.started_at AS ran, f.started_at - j.since AS waited
        FROM sample s
        CROSS JOIN LATERAL (SELECT * FROM towline.waits WHERE id = s.id LIMIT 1) j
        LEFT JOIN LATERAL (
            SELECT CASE WHEN status <> 'cancelled' THEN started_at END AS started_at, finished_at
            FROM towline.finished WHERE job_id = s.id LIMIT 1) f ON true
    ), minutes AS (
        SELECT date_bin('1 minute', ended_at, 'epoch') AS minute, type, queue, measure,
               round(4 * ln(greatest(1000 * date_part('epoch', took), 1)) / ln(2::float8)) AS bucket,
               sum(weight) AS jobs
        FROM looked, LATERAL (
            VALUES (status::text, interval '0'), ('wait', waited), ('run', ran)) m (measure, took)
        WHERE took IS NOT NULL GROUP BY 1, 2, 3, 4, 5
    ), added AS (
        INSERT INTO towline.activity AS a
        SELECT step_s, date_bin(make_interval(secs => step_s), minute, 'epoch'), type, queue,
               measure, bucket, sum(jobs)
        FROM minutes, unnest(steps_s) step_s
        WHERE minute > now() - make_interval(secs => step_s * kept_steps) GROUP BY 1, 2, 3, 4, 5, 6
        ON CONFLICT (step_s, starts_at, type, queue, measure, bucket)
        DO UPDATE SET jobs = a.jobs + excluded.jobs
    )
    SELECT count(*), coalesce(sum(cardinality(ids)), 0) INTO rows_taken, jobs_taken FROM taken;

    FOR i IN 1 .. cardinality(steps_s) LOOP
        DELETE FROM towline.activity WHERE step_s = steps_s[i]
           AND starts_at < now() - make_interval(secs => steps_s[i] * (kept_steps + 1));
    END LOOP;
END $$;
