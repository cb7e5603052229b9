-- Files, progress, retention, what outages need, and the Laravel hub. schema.sql explains them.

ALTER TABLE towline.jobs ADD files text, ADD name text COLLATE "C";
ALTER TABLE towline.ready ADD was_lost boolean;
ALTER TABLE towline.running ADD progress text, ADD alone boolean, ADD exclusive_until timestamptz,
    ADD came_back boolean, ADD given_up boolean;
ALTER TABLE towline.past_attempts
    ADD instance bigint, ADD claim_number bigint, ADD alone boolean, ADD exclusive_until timestamptz,
    ADD forgiven boolean NOT NULL DEFAULT false;
ALTER TABLE towline.workers ADD lapsed boolean NOT NULL DEFAULT false, ADD not_claiming text,
    ADD host text;
ALTER TYPE towline.outcome ADD VALUE 'released';

CREATE INDEX jobs_name ON towline.jobs (name, id) WHERE name IS NOT NULL;

CREATE INDEX past_attempts_lost ON towline.past_attempts (finished_at) WHERE outcome = 'lost';

CREATE TABLE towline.stopping (
    job_id bigint PRIMARY KEY,
    token bigint NOT NULL,
    instance bigint NOT NULL,
    until timestamptz NOT NULL
);

CREATE TABLE towline.cluster (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    leader bigint,
    leads_until timestamptz NOT NULL DEFAULT now()
);

INSERT INTO towline.cluster DEFAULT VALUES;

ALTER TABLE towline.ready SET (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000,
    autovacuum_vacuum_cost_delay = 0);

ALTER TABLE towline.running SET (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000,
    autovacuum_vacuum_cost_delay = 0);

ALTER TABLE towline.scheduled SET (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000,
    autovacuum_vacuum_cost_delay = 0);

ALTER TABLE towline.jobs SET (autovacuum_vacuum_scale_factor = 0.05);

ALTER TABLE towline.finished SET (autovacuum_vacuum_scale_factor = 0.05);

CREATE TABLE towline.files (
    id uuid PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    check_at timestamptz,
    job_id bigint, -- With token: the attempt whose output it is.
    token bigint,
    size bigint,
    ours boolean NOT NULL, -- False for an output saved to the user's key, which is never deleted.
    key text NOT NULL,
    name text NOT NULL,
    role text COLLATE "C" NOT NULL, -- For a producer's upload, the UUID that it chose to resume by.
    sha256 text, -- Set once all its bytes have arrived.
    upload text, -- The store's handle on those bytes, until they are published under the key.
    etag text -- At the user's key, to tell whether the file there is still this one.
);

CREATE UNIQUE INDEX files_place ON towline.files (job_id, token, role) NULLS NOT DISTINCT;

CREATE INDEX files_due ON towline.files (check_at) WHERE check_at IS NOT NULL;

CREATE TABLE towline.inputs (
    job_id bigint NOT NULL,
    file_id uuid NOT NULL REFERENCES towline.files,
    PRIMARY KEY (job_id, file_id)
);

CREATE INDEX inputs_file ON towline.inputs (file_id);

CREATE TABLE towline.trash (
    id uuid PRIMARY KEY,
    due_at timestamptz NOT NULL DEFAULT now(),
    ours boolean NOT NULL,
    key text NOT NULL,
    upload text
);

CREATE INDEX trash_due ON towline.trash (due_at);

CREATE FUNCTION towline.trash_file() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO towline.trash VALUES (OLD.id, now(), OLD.ours, OLD.key, OLD.upload)
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE TRIGGER trash_file AFTER DELETE ON towline.files
    FOR EACH ROW EXECUTE FUNCTION towline.trash_file();

CREATE FUNCTION towline.let_go_of_files() RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    job_ids bigint[] := ARRAY(SELECT id FROM removed);
BEGIN
    WITH unused AS (DELETE FROM towline.inputs WHERE job_id = ANY (job_ids) RETURNING file_id)
    UPDATE towline.files SET check_at = now()
    WHERE id = ANY (ARRAY(
        SELECT file_id FROM unused
        UNION SELECT id FROM towline.files WHERE job_id = ANY (job_ids)));
    RETURN NULL;
END $$;

CREATE TRIGGER let_go_of_files AFTER DELETE ON towline.jobs REFERENCING OLD TABLE AS removed
    FOR EACH STATEMENT EXECUTE FUNCTION towline.let_go_of_files();

CREATE TABLE towline.hub_jobs (
    job_id bigint PRIMARY KEY,
    received_at timestamptz NOT NULL DEFAULT now(),
    delay_s integer NOT NULL,
    key bytea UNIQUE, -- For its app and uuid; null once that uuid may make a new job.
    slug text COLLATE "C" NOT NULL,
    path text NOT NULL,
    backoff_s integer[] NOT NULL,
    repost_token bigint, -- The attempt during which it was posted again: a release, or a resend.
    repost_due_at timestamptz,
    repost_differs boolean
);

CREATE INDEX hub_jobs_slug ON towline.hub_jobs (slug);

CREATE TABLE towline.hub_environments (
    slug text COLLATE "C" PRIMARY KEY,
    since timestamptz NOT NULL DEFAULT now(), -- Its first job, or its last resume or drop.
    dropped_at timestamptz NOT NULL DEFAULT '-infinity',
    in_use boolean NOT NULL DEFAULT true
);

CREATE TABLE towline.hub_apps (
    host text,
    path text,
    worker text NOT NULL,
    checked_at timestamptz NOT NULL DEFAULT now(),
    missing_since timestamptz,
    present_since timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (host, path)
);

CREATE OR REPLACE VIEW towline.job_status AS
SELECT j.id, j.type, j.queue, j.group_name, j.priority, j.key,
       CASE WHEN f.status IS NOT NULL THEN f.status::text
            WHEN r.attempt IS NOT NULL THEN 'running'
            ELSE 'queued' END AS status,
       coalesce(f.attempts, r.attempt, s.attempts, q.attempts) AS attempts,
       j.max_attempts, j.timeout_s, j.created_at, s.due_at,
       coalesce(f.started_at, r.started_at) AS started_at, f.finished_at,
       coalesce(f.worker, r.worker) AS worker, j.meta, j.payload, f.result, f.error,
       j.files, r.progress, j.name
FROM towline.jobs j
LEFT JOIN towline.finished f ON f.job_id = j.id
LEFT JOIN towline.running r ON r.job_id = j.id
LEFT JOIN towline.scheduled s ON s.job_id = j.id
LEFT JOIN towline.ready q ON (q.type, q.queue, q.priority, q.seat, q.job_id)
                           = (j.type, j.queue, j.priority, towline.seat(j.group_name), j.id);

DROP FUNCTION towline.key_holders;
CREATE FUNCTION towline.key_holders(ids bigint[], types text[], keys text[]) RETURNS bigint[]
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN keys[i] IS NULL THEN ids[i] ELSE (
            SELECT j.id FROM towline.jobs j
            WHERE j.type = coalesce(types[i], types[1]) AND j.key = keys[i]) END
        FROM generate_subscripts(ids, 1) i);
END $$;

DROP FUNCTION towline.enqueue;
CREATE FUNCTION towline.enqueue(
    types text[], queues text[], priorities smallint[], max_attempts integer[],
    timeouts_s double precision[], group_names text[], keys text[], metas text[],
    delays_s double precision[], run_ats timestamptz[], files text[], names text[],
    payloads text[], OUT ids bigint[], OUT duplicates integer[]
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    fresh integer[];
    holders bigint[];
BEGIN
    SELECT array_agg(i), array_agg(nextval('towline.jobs_id_seq')) INTO fresh, ids
    FROM generate_subscripts(payloads, 1) i;

    IF keys IS NULL THEN -- ON CONFLICT would cost every row a second WAL record.
        INSERT INTO towline.jobs
        SELECT ids[i], now(), coalesce(timeouts_s[i], timeouts_s[1]),
               coalesce(max_attempts[i], max_attempts[1]), coalesce(priorities[i], priorities[1]),
               coalesce(types[i], types[1]), coalesce(queues[i], queues[1]),
               group_names[i], NULL, metas[i], payloads[i], files[i], names[i]
        FROM unnest(fresh) i;
    ELSE
        -- Someone's open transaction may hold a key. The caller then tries each request alone.
        SET LOCAL lock_timeout = '20ms';
        INSERT INTO towline.jobs
        SELECT ids[i], now(), coalesce(timeouts_s[i], timeouts_s[1]),
               coalesce(max_attempts[i], max_attempts[1]), coalesce(priorities[i], priorities[1]),
               coalesce(types[i], types[1]), coalesce(queues[i], queues[1]),
               group_names[i], keys[i], metas[i], payloads[i], files[i], names[i]
        FROM unnest(fresh) i
        ON CONFLICT (type, key) WHERE key IS NOT NULL DO NOTHING;

        holders := towline.key_holders(ids, types, keys);
        IF array_position(holders, NULL) IS NOT NULL THEN -- Its holder has just been removed.
            RAISE lock_not_available;
        END IF;
        SELECT array_agg(i) FILTER (WHERE holders[i] = ids[i]),
               array_agg(i) FILTER (WHERE holders[i] <> ids[i])
        INTO fresh, duplicates FROM unnest(fresh) i;
        ids := holders;
    END IF;

    IF files IS NOT NULL THEN
        INSERT INTO towline.inputs
        SELECT DISTINCT ids[i], (input.value ->> 'id')::uuid
        FROM unnest(fresh) i, json_each(files[i]::json -> 'inputs') input
        WHERE input.value ->> 'id' IS NOT NULL;
    END IF;

    IF delays_s IS NOT NULL OR run_ats IS NOT NULL THEN
        WITH timed AS (
            SELECT i, coalesce(run_ats[i], now() + make_interval(secs => delays_s[i]), now()) AS at
            FROM unnest(fresh) i
        ), later AS (
            INSERT INTO towline.scheduled SELECT ids[i], at, 0 FROM timed WHERE at > now()
        )
        SELECT array_agg(i) INTO fresh FROM timed WHERE at <= now();
    END IF;

    INSERT INTO towline.ready
    SELECT ids[i], towline.seat(group_names[i]), 0, octet_length(payloads[i]),
           coalesce(priorities[i], priorities[1]), coalesce(types[i], types[1]),
           coalesce(queues[i], queues[1])
    FROM unnest(fresh) i;
END $$;

CREATE FUNCTION towline.losses(id bigint) RETURNS SETOF towline.past_attempts LANGUAGE sql STABLE
AS $$
    SELECT * FROM towline.past_attempts WHERE job_id = id AND outcome = 'lost' AND NOT forgiven
$$;

DROP FUNCTION towline.make_ready;
CREATE FUNCTION towline.make_ready(job_ids bigint[], spent integer[]) RETURNS text[]
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    types text[];
BEGIN
    WITH placed AS (
        INSERT INTO towline.ready
        SELECT j.id, towline.seat(j.group_name), u.spent, octet_length(j.payload), j.priority,
               j.type, j.queue, (SELECT true FROM towline.losses(j.id) LIMIT 1)
        FROM unnest(job_ids, spent) u (job_id, spent),
             LATERAL (SELECT * FROM towline.jobs WHERE id = u.job_id LIMIT 1) j
        RETURNING type
    )
    SELECT array_agg(DISTINCT type) INTO types FROM placed;
    RETURN types;
END $$;

DROP FUNCTION towline.next_lanes;
CREATE FUNCTION towline.next_lanes(
    pairs towline.lane[], tier smallint, last_seat bigint, wanted integer, passed_over bigint[],
    open_apps bigint[], shut_apps bigint[]
) RETURNS towline.lane[] LANGUAGE plpgsql AS $$
DECLARE
    ring_end CONSTANT bigint := 4611686018427387903;
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE walk AS (
            SELECT p.type, p.queue, p.cost, last_seat AS seat, NULL::bigint AS first_id,
                   false AS wrapped, false AS open, 0 AS lanes_before
            FROM unnest(pairs) p
            UNION ALL
            SELECT w.type, w.queue, w.cost, next.seat, next.job_id, next.seat <= last_seat,
                   next.job_id <> ALL (passed_over) AND (
                       SELECT true FROM towline.pauses
                       WHERE scope = 'group' AND towline.seat(name) = next.seat LIMIT 1) IS NULL
                   AND (w.type <> 'laravel.job' OR coalesce(next.seat = ANY (open_apps), true)
                                               AND coalesce(next.seat <> ALL (shut_apps), true)),
                   w.lanes_before + w.open::integer
            FROM walk w, LATERAL (
                (SELECT r.seat, r.job_id FROM towline.ready r
                 WHERE (r.type, r.queue, r.priority) = (w.type, w.queue, tier) AND r.seat > w.seat
                   AND r.seat <= CASE WHEN w.wrapped THEN last_seat ELSE ring_end END
                 ORDER BY r.seat, r.job_id LIMIT 1)
                UNION ALL
                (SELECT r.seat, r.job_id FROM towline.ready r
                 WHERE (r.type, r.queue, r.priority) = (w.type, w.queue, tier)
                   AND r.seat <= last_seat AND NOT w.wrapped
                 ORDER BY r.seat, r.job_id LIMIT 1)
                LIMIT 1) next
            WHERE w.lanes_before + w.open::integer < wanted
        )
        SELECT (type, queue, cost, seat, (seat - last_seat - 1) & ring_end, first_id,
                NULL)::towline.lane
        FROM walk WHERE open);
END $$;

CREATE TYPE towline.claimed AS (
    job_id bigint, type text, attempt integer, timeout_s double precision, queue text,
    group_name text, payload text, files text, alone boolean, priority smallint, seat bigint
);

DROP FUNCTION towline.claim;
CREATE FUNCTION towline.claim(
    types text[], costs double precision[], queues text[],
    budget double precision, max_jobs integer, max_bytes bigint, last_seats bigint[],
    token bigint, instance bigint, claim_number bigint, worker text, grace_s double precision,
    open_apps bigint[] DEFAULT NULL, shut_apps bigint[] DEFAULT NULL -- Seats, for hub_claim.
) RETURNS SETOF towline.claimed LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
#variable_conflict use_column
DECLARE
    pairs towline.lane[];
    lanes towline.lane[];
    cheapest double precision;
    tier smallint;
    wanted integer;
    passed_over bigint[] := '{}'; -- First jobs of lanes that other claims are emptying just now.
    pass record;
    taken_ids bigint[];
    taken_attempts integer[];
    lost_ids bigint[];
    alone_ids bigint[];
BEGIN
    -- The (type, queue) pairs that have jobs and are open to this claim, at one probe each.
    WITH RECURSIVE walk AS (
        SELECT t.type, t.cost, first.queue, first.priority
        FROM unnest(types, costs) t (type, cost), LATERAL (
            SELECT r.queue, r.priority FROM towline.ready r WHERE r.type = t.type
            ORDER BY r.queue, r.priority LIMIT 1) first
        UNION ALL
        SELECT w.type, w.cost, next.queue, next.priority
        FROM walk w, LATERAL (
            SELECT r.queue, r.priority FROM towline.ready r
            WHERE r.type = w.type AND r.queue > w.queue
            ORDER BY r.queue, r.priority LIMIT 1) next
    )
    SELECT array_agg((type, queue, cost, NULL, NULL, NULL, NULL)::towline.lane),
           min(cost), min(priority)
    INTO pairs, cheapest, tier
    FROM walk
    WHERE (queues IS NULL OR queue = ANY (queues))
      AND type NOT IN (SELECT name FROM towline.pauses WHERE scope = 'type')
      AND queue NOT IN (SELECT name FROM towline.pauses WHERE scope = 'queue');

    WHILE tier IS NOT NULL AND budget > 0 AND max_jobs > 0 AND max_bytes > 0 LOOP
        wanted := least(max_jobs, ceil(budget / cheapest));
        lanes := towline.next_lanes(
            pairs, tier, coalesce(last_seats[tier + 1], -1), wanted, passed_over, open_apps,
            shut_apps);
        IF cardinality(lanes) = 0 THEN
            SELECT min(next.priority) INTO tier FROM unnest(pairs) p, LATERAL (
                SELECT r.priority FROM towline.ready r
                WHERE (r.type, r.queue) = (p.type, p.queue) AND r.priority > tier
                ORDER BY r.priority LIMIT 1) next;
            CONTINUE;
        ELSIF cardinality(lanes) = 1 THEN
            lanes[1].quota := least(max_jobs, ceil(budget / lanes[1].cost));
        ELSE
            lanes := towline.share_out(lanes, tier, budget, wanted);
        END IF;

        WITH locked AS (
            SELECT r.*, l.cost, l.seat, l.distance,
                   row_number() OVER (
                       PARTITION BY l.distance ORDER BY r.job_id ROWS UNBOUNDED PRECEDING) AS turn
            FROM unnest(lanes) l, LATERAL (
                SELECT r.ctid, r.job_id, r.attempts + 1 AS attempt, r.payload_bytes, r.was_lost
                FROM towline.ready r
                WHERE (r.type, r.queue, r.priority, r.seat) = (l.type, l.queue, tier, l.seat)
                  AND r.job_id >= l.first_id
                ORDER BY r.job_id LIMIT l.quota FOR UPDATE SKIP LOCKED) r
        ), weighed AS (
            SELECT ctid, job_id, attempt, payload_bytes, was_lost, cost, seat,
                   sum(payload_bytes) OVER (ORDER BY turn, distance ROWS UNBOUNDED PRECEDING)
                       - payload_bytes AS bytes_before
            FROM locked
        )
        SELECT array_agg(ctid) AS places, array_agg(job_id) AS ids, array_agg(attempt) AS attempts,
               array_agg(seat) AS seats, sum(cost) AS cost, sum(payload_bytes) AS bytes,
               array_agg(job_id) FILTER (WHERE was_lost) AS lost_ids
        INTO pass FROM weighed WHERE bytes_before < max_bytes;

        IF pass.ids IS NULL THEN
            passed_over := passed_over || ARRAY(SELECT first_id FROM unnest(lanes));
            CONTINUE;
        END IF;
        DELETE FROM towline.ready WHERE ctid = ANY (pass.places);
        taken_ids := taken_ids || pass.ids;
        taken_attempts := taken_attempts || pass.attempts;
        lost_ids := lost_ids || pass.lost_ids;
        last_seats[tier + 1] := pass.seats[cardinality(pass.seats)];
        budget := budget - pass.cost;
        max_jobs := max_jobs - cardinality(pass.ids);
        max_bytes := max_bytes - pass.bytes;
    END LOOP;
    IF taken_ids IS NULL THEN RETURN; END IF;

    IF lost_ids IS NOT NULL THEN
        -- It may be taking a job that it is still running, or has finished.
        IF (SELECT lapsed OR stopped FROM towline.workers w WHERE w.instance = claim.instance) THEN
            RAISE object_not_in_prerequisite_state;
        END IF;
        alone_ids := ARRAY(
            SELECT id FROM unnest(lost_ids) id WHERE (SELECT count(*) FROM towline.losses(id)) >= 2);
    END IF;

    INSERT INTO towline.running
    SELECT t.id, token, instance, claim_number, now(),
           CASE WHEN grace_s IS NOT NULL THEN now() + make_interval(
               secs => grace_s + (SELECT timeout_s FROM towline.jobs WHERE id = t.id)) END,
           t.attempt, worker
    FROM (SELECT unnest(taken_ids) AS id, unnest(taken_attempts) AS attempt) t;

    RETURN QUERY
    SELECT j.id, j.type, t.attempt, j.timeout_s, j.queue, j.group_name, j.payload, j.files,
           j.id = ANY (alone_ids), j.priority, towline.seat(j.group_name)
    FROM (SELECT unnest(taken_ids) AS id, unnest(taken_attempts) AS attempt) t,
         LATERAL (SELECT * FROM towline.jobs WHERE id = t.id LIMIT 1) j;
END $$;

CREATE FUNCTION towline.hub_claim(
    types text[], costs double precision[], queues text[],
    budget double precision, max_jobs integer, max_bytes bigint, last_seats bigint[],
    token bigint, instance bigint, claim_number bigint, worker text, grace_s double precision,
    remote boolean, per_app integer
) RETURNS SETOF towline.claimed LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    open_apps bigint[] := CASE WHEN remote THEN ARRAY(
        SELECT towline.seat(substring(a.path FROM '[^/]*$'))
        FROM towline.hub_apps a JOIN towline.workers w USING (host)
        WHERE w.instance = hub_claim.instance AND a.missing_since IS NULL) END;
    job towline.claimed;
BEGIN
    IF per_app IS NULL THEN
        RETURN QUERY SELECT * FROM towline.claim(
            types, costs, queues, budget, max_jobs, max_bytes, last_seats, token, instance,
            claim_number, worker, grace_s, open_apps);
        RETURN;
    END IF;
    PERFORM pg_advisory_xact_lock(hashtext('towline.hub_claim'));
    FOR taken IN 1 .. max_jobs LOOP -- One at a time, since each may fill its app's share.
        SELECT * INTO job FROM towline.claim(
            types, costs, queues, budget, 1, max_bytes, last_seats, token, instance, claim_number,
            worker, grace_s, open_apps, ARRAY(
                SELECT towline.seat(h.slug) FROM towline.running r,
                    LATERAL (SELECT slug FROM towline.hub_jobs WHERE job_id = r.job_id LIMIT 1) h
                GROUP BY h.slug HAVING count(*) >= per_app));
        EXIT WHEN NOT FOUND;
        RETURN NEXT job;
        last_seats[job.priority + 1] := job.seat;
        budget := budget - costs[array_position(types, job.type)];
        max_bytes := max_bytes - octet_length(job.payload);
    END LOOP;
END $$;

CREATE FUNCTION towline.begin_attempt(
    its_job bigint, its_token bigint, is_alone boolean, margin_s double precision
) RETURNS TABLE (held boolean, paused boolean, retried boolean) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
BEGIN
    IF is_alone THEN
        UPDATE towline.running SET alone = NULL WHERE alone AND instance = (
            SELECT instance FROM towline.running WHERE job_id = its_job AND token = its_token);
    END IF;
    RETURN QUERY
    UPDATE towline.running
    SET alone = is_alone, exclusive_until = now() + make_interval(secs => timeout_s + margin_s)
    FROM towline.jobs WHERE id = its_job AND job_id = its_job AND token = its_token
    RETURNING true,
        type = 'laravel.job' AND EXISTS (
            SELECT FROM towline.pauses p WHERE scope = 'group' AND p.name = group_name),
        EXISTS (SELECT FROM towline.past_attempts WHERE job_id = its_job AND forgiven);
END $$;

CREATE FUNCTION towline.release(
    job_ids bigint[], tokens bigint[], how towline.outcome, reasons text[],
    disk_pause_s double precision, OUT missed integer[], OUT ready_types text[],
    OUT instances bigint[]
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    live towline.running;
    full_disks integer;
    verdict text;
    spent integer;
    again_ids bigint[];
    again_spent integer[];
BEGIN
    FOR i IN 1 .. cardinality(job_ids) LOOP
        DELETE FROM towline.running WHERE job_id = job_ids[i] AND token = tokens[i]
        RETURNING * INTO live;
        IF NOT FOUND THEN
            missed := missed || i;
            CONTINUE;
        END IF;
        INSERT INTO towline.past_attempts
        VALUES (live.job_id, live.token, live.started_at, now(), live.attempt, how, live.worker,
                reasons[i], live.instance, live.claim_number, live.alone, live.exclusive_until);
        SELECT count(*) INTO full_disks FROM towline.past_attempts
        WHERE job_id = live.job_id AND outcome = 'interrupted' AND error IS NOT NULL
          AND NOT forgiven AND how = 'interrupted' AND reasons[i] IS NOT NULL;
        spent := live.attempt - 1;
        IF live.exclusive_until IS NOT NULL THEN
            -- A hub job goes on: at no cost if it had released itself, or else while it has tries.
            SELECT CASE WHEN h.repost_token = live.token AND h.repost_differs THEN spent
                        WHEN live.attempt < j.max_attempts THEN live.attempt END
            INTO spent FROM towline.hub_jobs h JOIN towline.jobs j ON j.id = h.job_id
            WHERE h.job_id = live.job_id;
        END IF;
        verdict := CASE
            WHEN spent IS NULL THEN format(
                'outcome unknown: it was %s on %s after it had begun, and has rerun = false; '
                'check what it did before you retry it', how, live.worker)
            WHEN (SELECT count(*) FROM towline.losses(live.job_id) WHERE alone) >= 5 THEN
                'worker lost: five times a worker died or went silent while it ran only this job'
            WHEN full_disks >= 8 THEN
                'disk full: eight times it needed more room than its worker had; make room there'
        END;
        IF verdict IS NOT NULL THEN
            INSERT INTO towline.finished
            VALUES (live.job_id, NULL, live.started_at, now(), live.attempt, 'failed', live.worker,
                    NULL, verdict);
        ELSIF full_disks > 0 THEN
            INSERT INTO towline.scheduled VALUES (
                live.job_id, now() + make_interval(secs => disk_pause_s * 2 ^ (full_disks - 1)),
                spent);
        ELSE
            again_ids := again_ids || live.job_id;
            again_spent := again_spent || spent;
        END IF;
        IF how = 'lost' AND (live.instance = ANY (instances)) IS NOT TRUE THEN
            instances := instances || live.instance;
        END IF;
    END LOOP;
    ready_types := towline.make_ready(again_ids, again_spent);
    UPDATE towline.workers SET lapsed = true WHERE instance = ANY (instances) AND concurrency > 0;
END $$;

CREATE FUNCTION towline.may_return(id bigint, lost_token bigint) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM towline.losses(id) l WHERE l.token = lost_token AND NOT EXISTS (
            SELECT FROM towline.past_attempts WHERE job_id = id AND finished_at > l.finished_at))
       AND NOT EXISTS (
        SELECT FROM towline.finished WHERE job_id = id AND (token IS NOT NULL OR status <> 'failed'))
$$;

CREATE FUNCTION towline.unqueue(id bigint, OUT spent integer) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM towline.scheduled WHERE job_id = id RETURNING attempts INTO spent;
    IF FOUND THEN RETURN; END IF;
    DELETE FROM towline.ready WHERE (type, queue, priority, seat, job_id) = (
        SELECT j.type, j.queue, j.priority, towline.seat(j.group_name), j.id
        FROM towline.jobs j WHERE j.id = unqueue.id)
    RETURNING attempts INTO spent;
END $$;

CREATE FUNCTION towline.give_back(
    job_ids bigint[], tokens bigint[], holder bigint, next_claim bigint
) RETURNS integer[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    held integer[] := '{}';
    past towline.past_attempts;
    had_failed boolean;
BEGIN
    FOR i IN 1 .. cardinality(job_ids) LOOP
        FOR look IN 1 .. 5 LOOP -- A job that is moving between tables is in none.
            UPDATE towline.running
            SET instance = coalesce(holder, instance),
                claim_number = CASE WHEN holder <> instance THEN next_claim ELSE claim_number END
            WHERE job_id = job_ids[i] AND token = tokens[i];
            IF FOUND THEN
                held := held || i;
                EXIT;
            END IF;
            EXIT WHEN NOT towline.may_return(job_ids[i], tokens[i]);
            BEGIN
                DELETE FROM towline.finished
                WHERE job_id = job_ids[i] AND token IS NULL AND status = 'failed';
                had_failed := FOUND;
                IF NOT had_failed THEN
                    CONTINUE WHEN towline.unqueue(job_ids[i]) IS NULL;
                END IF;
                -- Only now that the job is ours can nobody else run it or retry it.
                IF NOT towline.may_return(job_ids[i], tokens[i]) THEN RAISE no_data_found; END IF;
            EXCEPTION WHEN no_data_found THEN
                EXIT;
            END;
            DELETE FROM towline.past_attempts WHERE job_id = job_ids[i] AND token = tokens[i]
            RETURNING * INTO past;
            INSERT INTO towline.running
            VALUES (past.job_id, past.token, coalesce(holder, past.instance, 0),
                    coalesce(next_claim, past.claim_number, 0), past.started_at, NULL, past.attempt,
                    past.worker, NULL, past.alone, past.exclusive_until, true, had_failed);
            held := held || i;
            EXIT;
        END LOOP;
    END LOOP;
    RETURN held;
END $$;

CREATE FUNCTION towline.hold_lost_jobs(hold_s double precision) RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    id bigint;
    spent integer;
BEGIN
    FOR id IN
        SELECT job_id FROM towline.past_attempts JOIN towline.workers USING (instance)
        WHERE outcome = 'lost' AND finished_at > heartbeat_at AND lapsed AND NOT stopped
          AND towline.may_return(job_id, token)
          AND NOT EXISTS (SELECT FROM towline.scheduled s WHERE s.job_id = past_attempts.job_id)
        ORDER BY job_id
    LOOP
        spent := towline.unqueue(id);
        INSERT INTO towline.scheduled
        SELECT id, now() + make_interval(secs => hold_s), spent WHERE spent IS NOT NULL;
    END LOOP;
END $$;

DROP FUNCTION towline.cancel;
CREATE FUNCTION towline.cancel(id bigint, why text, OUT status text, OUT instance bigint)
LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    live towline.running;
BEGIN
    LOOP -- A job that is moving between tables is missed by all three deletes, so look again.
        SELECT f.status INTO status FROM towline.finished f WHERE f.job_id = id;
        IF status IS NOT NULL OR NOT EXISTS (SELECT FROM towline.jobs j WHERE j.id = cancel.id) THEN
            RETURN;
        END IF;

        live.attempt := towline.unqueue(id);
        EXIT WHEN live.attempt IS NOT NULL;
        DELETE FROM towline.running WHERE job_id = id RETURNING * INTO live;
        EXIT WHEN FOUND;
        -- In no table within one snapshot: someone has deleted its state by hand.
        EXIT WHEN (SELECT s.attempts IS NULL FROM towline.job_status s WHERE s.id = cancel.id);
    END LOOP;
    INSERT INTO towline.finished
    VALUES (id, live.token, live.started_at, now(), coalesce(live.attempt, 0), 'cancelled',
            live.worker, NULL, why);
    IF live.exclusive_until IS NOT NULL THEN
        DELETE FROM towline.stopping WHERE job_id = id;
        INSERT INTO towline.stopping VALUES (id, live.token, live.instance, live.exclusive_until);
    END IF;
    status := 'cancelled';
    instance := live.instance;
END $$;

DROP FUNCTION towline.retry;
CREATE FUNCTION towline.retry(id bigint) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    last towline.finished;
BEGIN
    DELETE FROM towline.finished WHERE job_id = id AND status <> 'done' RETURNING * INTO last;
    IF NOT FOUND THEN RETURN NULL; END IF;
    INSERT INTO towline.past_attempts
    SELECT id, last.token, last.started_at, last.finished_at, last.attempts, last.status,
           last.worker, last.error
    WHERE last.token IS NOT NULL;
    UPDATE towline.past_attempts SET forgiven = true WHERE job_id = id;
    INSERT INTO towline.scheduled
    SELECT id, until, 0 FROM towline.stopping WHERE job_id = id AND until > now() FOR UPDATE;
    IF FOUND THEN RETURN '{}'; END IF;
    RETURN towline.make_ready(ARRAY[id], ARRAY[0]);
END $$;

CREATE FUNCTION towline.confirm_stops(job_ids bigint[], tokens bigint[], instances bigint[])
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    freed bigint[];
BEGIN
    WITH stopped AS (
        DELETE FROM towline.stopping
        WHERE (job_id, token) IN (SELECT * FROM unnest(job_ids, tokens))
           OR instance = ANY (instances)
        RETURNING job_id, until
    )
    SELECT array_agg(job_id) INTO freed FROM stopped WHERE until > now();
    UPDATE towline.scheduled SET due_at = now() WHERE job_id = ANY (freed);
    RETURN FOUND;
END $$;

CREATE FUNCTION towline.attempt_counts(ids bigint[])
RETURNS TABLE (id bigint, type text, attempts integer, has_more boolean) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
BEGIN
    RETURN QUERY
    SELECT j.id, j.type, r.attempt, r.attempt < j.max_attempts AND r.given_up IS NOT TRUE
    FROM towline.running r, LATERAL (SELECT * FROM towline.jobs WHERE jobs.id = r.job_id LIMIT 1) j
    WHERE r.job_id = ANY (ids);
END $$;

CREATE FUNCTION towline.outputs(job_id bigint) RETURNS json LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off
AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_object_agg(f.role, json_build_object(
            'id', f.id, 'name', f.name, 'size', f.size, 'sha256', f.sha256,
            'key', CASE WHEN NOT f.ours THEN f.key END) ORDER BY f.role), '{}')
        FROM towline.finished won JOIN towline.files f USING (job_id, token)
        WHERE won.job_id = outputs.job_id AND won.status = 'done' AND f.upload IS NULL);
END $$;

CREATE FUNCTION towline.sweep_files(max_files integer) RETURNS integer LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    -- Locked in a statement of its own, so that the next one sees every job that has taken one up.
    due uuid[] := ARRAY(
        SELECT id FROM towline.files WHERE check_at <= now()
        ORDER BY check_at LIMIT max_files FOR UPDATE SKIP LOCKED);
BEGIN
    WITH judged AS (
        SELECT f.id,
               EXISTS (SELECT FROM towline.inputs WHERE file_id = f.id)
                   OR f.upload IS NULL AND EXISTS (
                       SELECT FROM towline.finished
                       WHERE (job_id, token, status) = (f.job_id, f.token, 'done')) AS kept,
               EXISTS (SELECT FROM towline.running
                       WHERE (job_id, token) = (f.job_id, f.token))
                   OR towline.may_return(f.job_id, f.token) AS may_win
        FROM towline.files f WHERE f.id = ANY (due)
    ), spared AS (
        UPDATE towline.files f
        SET check_at = CASE WHEN NOT kept THEN now() + interval '10 minutes' END
        FROM judged WHERE judged.id = f.id AND (kept OR may_win)
    )
    DELETE FROM towline.files
    WHERE id = ANY (ARRAY(SELECT id FROM judged WHERE NOT (kept OR may_win)));
    RETURN cardinality(due);
END $$;

CREATE FUNCTION towline.prune(
    after_id bigint, max_jobs integer, keep_s double precision, keep_failed_s double precision
) RETURNS bigint LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    last_id bigint := (SELECT max(job_id) FROM (
        SELECT job_id FROM towline.finished WHERE job_id > after_id
        ORDER BY job_id LIMIT max_jobs) next);
    last_created_at timestamptz := (SELECT created_at FROM towline.jobs WHERE id = last_id);
    -- Before version 2 nothing was removed, so an upgrade starts the clock of what it finds.
    since timestamptz := (SELECT min(applied_at) FROM towline.migrations WHERE version >= 2);
    gone bigint[];
BEGIN
    WITH expired AS (
        DELETE FROM towline.finished WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM towline.finished
            WHERE job_id > after_id AND job_id <= last_id
              AND date_part('epoch', now() - greatest(finished_at, since))
                  > CASE status WHEN 'failed' THEN keep_failed_s ELSE keep_s END
            FOR UPDATE SKIP LOCKED))
        RETURNING job_id
    )
    SELECT array_agg(job_id) INTO gone FROM expired;
    IF gone IS NOT NULL THEN
        DELETE FROM towline.past_attempts WHERE job_id = ANY (gone);
        DELETE FROM towline.jobs WHERE id = ANY (gone);
    END IF;
    IF date_part('epoch', now() - greatest(last_created_at, since))
        < least(keep_s, keep_failed_s) THEN
        RETURN NULL;
    END IF;
    RETURN last_id;
END $$;

CREATE FUNCTION towline.hub_accept(
    post_key bytea, app_slug text, app_path text, queue text, name text, tries integer,
    timeout_s integer, backoff integer[], delay integer, payload text, window_s double precision
) RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    first towline.hub_jobs;
    job record;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('towline.hub_accept'), hashtext(post_key::text));
    SELECT * INTO first FROM towline.hub_jobs WHERE key = post_key;
    IF FOUND THEN
        UPDATE towline.hub_jobs h
        SET repost_token = r.token, repost_due_at = now() + make_interval(secs => delay),
            repost_differs = delay <> h.delay_s
        FROM towline.running r WHERE h.job_id = first.job_id AND r.job_id = first.job_id
          AND (h.repost_token IS DISTINCT FROM r.token OR delay <> h.delay_s);
        SELECT status INTO job FROM towline.jobs_by_id(ARRAY[first.job_id]);
        IF job.status IN ('queued', 'running')
           OR first.received_at > now() - make_interval(secs => window_s) THEN
            RETURN false;
        END IF;
        UPDATE towline.hub_jobs SET key = NULL WHERE job_id = first.job_id;
    END IF;
    INSERT INTO towline.hub_environments VALUES (app_slug) ON CONFLICT DO NOTHING;
    UPDATE towline.hub_environments SET in_use = true WHERE slug = app_slug AND NOT in_use;
    INSERT INTO towline.hub_jobs
    SELECT ids[1], now(), delay, post_key, app_slug, app_path, backoff FROM towline.enqueue(
        '{laravel.job}', ARRAY[queue], '{5}', ARRAY[tries], ARRAY[timeout_s], ARRAY[app_slug], NULL,
        NULL, ARRAY[delay], NULL, NULL, ARRAY[name], ARRAY[payload]);
    RETURN true;
END $$;

CREATE FUNCTION towline.hub_runs(job_ids bigint[], tokens bigint[]) RETURNS TABLE (
    job_id bigint, token bigint, slug text, path text, runs bigint,
    reposted_for_s double precision, surely_released boolean
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT u.id, u.token, h.slug, h.path,
           (SELECT count(*) + 1 FROM towline.past_attempts p
            WHERE p.job_id = u.id AND NOT p.forgiven),
           CASE WHEN h.repost_token = u.token
                THEN greatest(date_part('epoch', h.repost_due_at - now()), 0) END,
           h.repost_differs
    FROM unnest(job_ids, tokens) u (id, token),
         LATERAL (SELECT * FROM towline.hub_jobs j WHERE j.job_id = u.id LIMIT 1) h;
END $$;
