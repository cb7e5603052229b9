-- Towline's tables and state changes, all in the schema "towline".
--
-- A job's row is written once. Its state is the one narrow table that holds its id: scheduled,
-- ready, running or finished. Each move deletes from one and inserts into another in one commit.
--
-- Those tables swing between empty and huge, so a plan made in one state is used in the other.
-- The hot functions therefore pin their plans to index probes: they switch the alternatives off,
-- and reach tables through "= ANY" or LATERAL ... LIMIT, which the planner cannot turn around.
-- Settings on a function, unlike those on a connection, also hold behind PgBouncer.

CREATE SCHEMA IF NOT EXISTS towline;

CREATE TABLE towline.migrations (
    version integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- JSON is kept as text: jsonb refuses \u0000, and json would parse it once more.
CREATE TABLE towline.jobs (
    id bigserial PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    timeout_s double precision NOT NULL,
    max_attempts integer NOT NULL,
    priority smallint NOT NULL,
    type text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    group_name text COLLATE "C",
    key text COLLATE "C",
    meta text,
    payload text NOT NULL,
    files text -- Its inputs, and the keys to save its outputs to.
);
CREATE UNIQUE INDEX jobs_key ON towline.jobs (type, key) WHERE key IS NOT NULL;
CREATE INDEX jobs_group ON towline.jobs (group_name, id) WHERE group_name IS NOT NULL;

-- Groups sit on a ring, and claims go round it. Seats come from a hash, not from the order of
-- names, where a stream of ever higher names would keep a claim from coming round again.
CREATE FUNCTION towline.seat(group_name text) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN coalesce(hashtextextended(group_name COLLATE "C", 0) & 4611686018427387903, 0);

CREATE TABLE towline.scheduled (
    job_id bigint PRIMARY KEY,
    due_at timestamptz NOT NULL,
    attempts integer NOT NULL
);
CREATE INDEX scheduled_due ON towline.scheduled (due_at);

-- A lane is the jobs of one type, queue, priority and group. A claim passes over a whole lane,
-- queue or type with one probe of the key.
CREATE TABLE towline.ready (
    job_id bigint NOT NULL,
    seat bigint NOT NULL,
    attempts integer NOT NULL,
    payload_bytes integer NOT NULL,
    priority smallint NOT NULL,
    type text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    PRIMARY KEY (type, queue, priority, seat, job_id)
) WITH (vacuum_truncate = false); -- Truncating takes a lock that would stall claims.

CREATE TABLE towline.running (
    job_id bigint PRIMARY KEY,
    token bigint NOT NULL, -- Random for each claim. Only its bearer can end the attempt.
    instance bigint NOT NULL,
    claim_number bigint NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    deadline timestamptz, -- Takes the place of the lease for a worker that sends no heartbeats.
    attempt integer NOT NULL,
    worker text NOT NULL,
    progress text
) WITH (vacuum_truncate = false);

CREATE TYPE towline.outcome AS ENUM (
    'done', 'failed', 'cancelled', 'lost', 'interrupted', 'returned'
);

-- A job's end, with its last attempt. A job that was cancelled in the queue has no token.
CREATE TABLE towline.finished (
    job_id bigint PRIMARY KEY,
    token bigint,
    started_at timestamptz,
    finished_at timestamptz NOT NULL DEFAULT now(),
    attempts integer NOT NULL,
    status towline.outcome NOT NULL,
    worker text,
    result text,
    error text
);
CREATE INDEX finished_badly ON towline.finished (status, job_id) WHERE status <> 'done';

-- Postgres's default compression is most of the cost of storing a large payload or result.
DO $$
BEGIN
    ALTER TABLE towline.jobs ALTER payload SET COMPRESSION lz4;
    ALTER TABLE towline.finished ALTER result SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN -- This server was built without lz4.
END $$;

-- Attempts after which their job went back to the queue.
CREATE TABLE towline.past_attempts (
    job_id bigint NOT NULL,
    token bigint NOT NULL,
    started_at timestamptz NOT NULL,
    finished_at timestamptz NOT NULL,
    attempt integer NOT NULL,
    outcome towline.outcome NOT NULL,
    worker text NOT NULL,
    error text,
    PRIMARY KEY (job_id, token)
);

-- Changes to the number of finished jobs. Appending them keeps reports from queueing on a counter,
-- and summing them keeps stats from scanning history. A chore folds them together.
CREATE TABLE towline.tallies (
    status towline.outcome NOT NULL,
    jobs bigint NOT NULL
) WITH (vacuum_truncate = false);

CREATE FUNCTION towline.tally() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO towline.tallies
    SELECT status, count(*) * TG_ARGV[0]::integer FROM changed GROUP BY status;
    RETURN NULL;
END $$;
CREATE TRIGGER tally_insert AFTER INSERT ON towline.finished REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION towline.tally(1);
CREATE TRIGGER tally_delete AFTER DELETE ON towline.finished REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION towline.tally('-1');

CREATE TABLE towline.pauses (
    scope text NOT NULL CONSTRAINT known_scope CHECK (scope IN ('type', 'queue', 'group')),
    name text COLLATE "C" NOT NULL,
    paused_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (scope, name)
);
CREATE INDEX pauses_seat ON towline.pauses (towline.seat(name)) WHERE scope = 'group';

-- One row for each start of a worker.
CREATE TABLE towline.workers (
    instance bigint PRIMARY KEY,
    name text NOT NULL,
    types text[] NOT NULL DEFAULT '{}',
    queues text[], -- Null for all.
    concurrency integer,
    definitions jsonb NOT NULL DEFAULT '{}',
    seen_at timestamptz NOT NULL DEFAULT now(),
    heartbeat_at timestamptz, -- Only this renews leases: a claim says nothing of what is held.
    stopped boolean NOT NULL DEFAULT false
);

-- What is in the store, or on its way there. A file is kept while it is a job's input, or the
-- output of an attempt that has won or still can. A chore looks at it when check_at comes.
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
    upload text -- The store's handle on those bytes, until they are published under the key.
);
CREATE UNIQUE INDEX files_place ON towline.files (job_id, token, role) NULLS NOT DISTINCT;
CREATE INDEX files_due ON towline.files (check_at) WHERE check_at IS NOT NULL;

CREATE TABLE towline.inputs (
    job_id bigint NOT NULL,
    file_id uuid NOT NULL REFERENCES towline.files,
    PRIMARY KEY (job_id, file_id)
);
CREATE INDEX inputs_file ON towline.inputs (file_id);

-- Files whose rows are gone, until the store has let go of them too.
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

CREATE VIEW towline.job_status AS
SELECT j.id, j.type, j.queue, j.group_name, j.priority, j.key,
       CASE WHEN f.status IS NOT NULL THEN f.status::text
            WHEN r.attempt IS NOT NULL THEN 'running'
            ELSE 'queued' END AS status,
       coalesce(f.attempts, r.attempt, s.attempts, q.attempts) AS attempts,
       j.max_attempts, j.timeout_s, j.created_at, s.due_at,
       coalesce(f.started_at, r.started_at) AS started_at, f.finished_at,
       coalesce(f.worker, r.worker) AS worker, j.meta, j.payload, f.result, f.error,
       j.files, r.progress
FROM towline.jobs j
LEFT JOIN towline.finished f ON f.job_id = j.id
LEFT JOIN towline.running r ON r.job_id = j.id
LEFT JOIN towline.scheduled s ON s.job_id = j.id
LEFT JOIN towline.ready q ON (q.type, q.queue, q.priority, q.seat, q.job_id)
                           = (j.type, j.queue, j.priority, towline.seat(j.group_name), j.id);

-- For each job, the id of the job that holds its key, if any does; with no key, its own.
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

-- Stores jobs, given as parallel arrays. The first five may stop after one value, which then holds
-- for all; the next six may be null. A job whose key is taken is not stored: it gets the id of the
-- key's holder, and its position is listed in "duplicates".
CREATE FUNCTION towline.enqueue(
    types text[], queues text[], priorities smallint[], max_attempts integer[],
    timeouts_s double precision[], group_names text[], keys text[], metas text[],
    delays_s double precision[], run_ats timestamptz[], files text[], payloads text[],
    OUT ids bigint[], OUT duplicates integer[]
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
               group_names[i], NULL, metas[i], payloads[i], files[i]
        FROM unnest(fresh) i;
    ELSE
        -- Someone's open transaction may hold a key. The caller then tries each request alone.
        SET LOCAL lock_timeout = '20ms';
        INSERT INTO towline.jobs
        SELECT ids[i], now(), coalesce(timeouts_s[i], timeouts_s[1]),
               coalesce(max_attempts[i], max_attempts[1]), coalesce(priorities[i], priorities[1]),
               coalesce(types[i], types[1]), coalesce(queues[i], queues[1]),
               group_names[i], keys[i], metas[i], payloads[i], files[i]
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

-- Puts jobs that have just left another state table in their lanes, and returns their types.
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
               j.type, j.queue
        FROM unnest(job_ids, spent) u (job_id, spent),
             LATERAL (SELECT * FROM towline.jobs WHERE id = u.job_id LIMIT 1) j
        RETURNING type
    )
    SELECT array_agg(DISTINCT type) INTO types FROM placed;
    RETURN types;
END $$;

-- Moves jobs whose time has come to their lanes, and says how long it is until the next one's.
CREATE FUNCTION towline.promote(
    max_jobs integer, OUT ready_types text[], OUT next_due_s double precision
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    job_ids bigint[];
    spent integer[];
BEGIN
    WITH due AS (
        DELETE FROM towline.scheduled WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM towline.scheduled WHERE due_at <= now()
            ORDER BY due_at LIMIT max_jobs FOR UPDATE SKIP LOCKED))
        RETURNING job_id, attempts
    )
    SELECT array_agg(job_id), array_agg(attempts) INTO job_ids, spent FROM due;
    IF job_ids IS NOT NULL THEN
        ready_types := towline.make_ready(job_ids, spent);
    END IF;
    SELECT extract(epoch FROM due_at - clock_timestamp()) INTO next_due_s
    FROM towline.scheduled ORDER BY due_at LIMIT 1;
END $$;

CREATE TYPE towline.lane AS (
    type text, queue text, cost double precision, seat bigint,
    distance bigint, -- How far round the ring its group's turn is.
    first_id bigint,
    quota integer
);

-- The next lanes round the ring at one priority, after last_seat, among the given (type, queue)
-- pairs. Each costs one probe, and the walk ends once there are as many lanes as jobs are wanted.
CREATE FUNCTION towline.next_lanes(
    pairs towline.lane[], tier smallint, last_seat bigint, wanted integer, passed_over bigint[]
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
                       WHERE scope = 'group' AND towline.seat(name) = next.seat LIMIT 1) IS NULL,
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

-- Deals a claim's budget out among lanes, one job for each group in turn, and within a group to
-- its oldest job. It takes no locks, so that the claim locks only the rows that it will take.
CREATE FUNCTION towline.share_out(
    lanes towline.lane[], tier smallint, budget double precision, wanted integer
) RETURNS towline.lane[] LANGUAGE plpgsql AS $$
DECLARE
    share integer := (SELECT (wanted - 1) / count(DISTINCT seat) + 1 FROM unnest(lanes));
BEGIN
    RETURN ARRAY(
        WITH upcoming AS (
            SELECT l.ordinality AS lane, l.cost, l.distance,
                   row_number() OVER (PARTITION BY l.distance ORDER BY r.job_id) AS turn
            FROM unnest(lanes) WITH ORDINALITY l, LATERAL (
                SELECT r.job_id FROM towline.ready r
                WHERE (r.type, r.queue, r.priority, r.seat) = (l.type, l.queue, tier, l.seat)
                  AND r.job_id >= l.first_id
                ORDER BY r.job_id LIMIT share) r
        ), dealt AS (
            SELECT lane, sum(cost) OVER in_turn - cost AS spent_before
            FROM upcoming WHERE turn <= share
            WINDOW in_turn AS (ORDER BY turn, distance ROWS UNBOUNDED PRECEDING)
            ORDER BY turn, distance LIMIT wanted
        )
        SELECT ((l).type, (l).queue, (l).cost, (l).seat, (l).distance, (l).first_id,
                quota)::towline.lane
        FROM (SELECT lanes[lane] AS l, count(*) AS quota
              FROM dealt WHERE spent_before < budget GROUP BY lane) counted);
END $$;

-- Moves jobs from ready to running, and returns them in the order in which they should start:
-- lowest priority first; within a priority, groups take turns; within a group, oldest first.
--
-- A job of types[i] uses up costs[i] of the budget. Jobs are taken while some is left of the
-- budget, max_jobs and max_bytes, so the last one may overdraw. last_seats[p + 1] is the seat
-- that was served last at priority p. Each pass of the loop takes jobs of one priority.
CREATE FUNCTION towline.claim(
    types text[], costs double precision[], queues text[],
    budget double precision, max_jobs integer, max_bytes bigint, last_seats bigint[],
    token bigint, instance bigint, claim_number bigint, worker text, grace_s double precision
) RETURNS TABLE (
    job_id bigint, type text, attempt integer, timeout_s double precision, queue text,
    group_name text, payload text, files text, priority smallint, seat bigint
) LANGUAGE plpgsql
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
            pairs, tier, coalesce(last_seats[tier + 1], -1), wanted, passed_over);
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
                SELECT r.ctid, r.job_id, r.attempts + 1 AS attempt, r.payload_bytes
                FROM towline.ready r
                WHERE (r.type, r.queue, r.priority, r.seat) = (l.type, l.queue, tier, l.seat)
                  AND r.job_id >= l.first_id
                ORDER BY r.job_id LIMIT l.quota FOR UPDATE SKIP LOCKED) r
        ), weighed AS (
            SELECT ctid, job_id, attempt, payload_bytes, cost, seat,
                   sum(payload_bytes) OVER (ORDER BY turn, distance ROWS UNBOUNDED PRECEDING)
                       - payload_bytes AS bytes_before
            FROM locked
        )
        SELECT array_agg(ctid) AS places, array_agg(job_id) AS ids, array_agg(attempt) AS attempts,
               array_agg(seat) AS seats, sum(cost) AS cost, sum(payload_bytes) AS bytes
        INTO pass FROM weighed WHERE bytes_before < max_bytes;

        IF pass.ids IS NULL THEN
            passed_over := passed_over || ARRAY(SELECT first_id FROM unnest(lanes));
            CONTINUE;
        END IF;
        DELETE FROM towline.ready WHERE ctid = ANY (pass.places);
        taken_ids := taken_ids || pass.ids;
        taken_attempts := taken_attempts || pass.attempts;
        last_seats[tier + 1] := pass.seats[cardinality(pass.seats)];
        budget := budget - pass.cost;
        max_jobs := max_jobs - cardinality(pass.ids);
        max_bytes := max_bytes - pass.bytes;
    END LOOP;
    IF taken_ids IS NULL THEN RETURN; END IF;

    INSERT INTO towline.running
    SELECT t.id, token, instance, claim_number, now(),
           CASE WHEN grace_s IS NOT NULL THEN now() + make_interval(
               secs => grace_s + (SELECT timeout_s FROM towline.jobs WHERE id = t.id)) END,
           t.attempt, worker
    FROM (SELECT unnest(taken_ids) AS id, unnest(taken_attempts) AS attempt) t;

    RETURN QUERY
    SELECT j.id, j.type, t.attempt, j.timeout_s, j.queue, j.group_name, j.payload, j.files,
           j.priority, towline.seat(j.group_name)
    FROM (SELECT unnest(taken_ids) AS id, unnest(taken_attempts) AS attempt) t,
         LATERAL (SELECT * FROM towline.jobs WHERE id = t.id LIMIT 1) j;
END $$;

-- Ends attempts, given as parallel arrays in order of job id, and returns the positions of those
-- that no longer held their job. A null outcome is "done", and the last four arrays may be null.
-- With a retry delay a job goes back to the queue; without, it is finished. Everything is written
-- from the deleted running row, so a job has only one outcome.
CREATE FUNCTION towline.end_attempts(
    job_ids bigint[], tokens bigint[], outcomes text[], results text[], errors text[],
    retry_delays_s double precision[], OUT missed integer[], OUT ready_types text[]
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    hit integer[];
    again_ids bigint[];
    again_spent integer[];
BEGIN
    -- width_bucket is a binary search: it finds a row's position in the arrays without a join.
    WITH ended AS (
        DELETE FROM towline.running
        WHERE job_id = ANY (job_ids) AND token = tokens[width_bucket(job_id, job_ids)]
        RETURNING job_id, token, started_at, attempt, worker, width_bucket(job_id, job_ids) AS i
    ), finish AS (
        INSERT INTO towline.finished
        SELECT job_id, token, started_at, now(), attempt,
               coalesce(outcomes[i]::towline.outcome, 'done'), worker, results[i], errors[i]
        FROM ended WHERE retry_delays_s[i] IS NULL
    ), again AS (
        SELECT *, attempt - (outcomes[i] <> 'failed')::integer AS spent
        FROM ended WHERE retry_delays_s[i] IS NOT NULL
    ), remember AS (
        INSERT INTO towline.past_attempts
        SELECT job_id, token, started_at, now(), attempt, outcomes[i]::towline.outcome, worker,
               errors[i]
        FROM again WHERE outcomes[i] <> 'returned'
    ), later AS (
        INSERT INTO towline.scheduled
        SELECT job_id, now() + make_interval(secs => retry_delays_s[i]), spent
        FROM again WHERE retry_delays_s[i] > 0
    )
    SELECT ARRAY(SELECT i FROM ended), array_agg(job_id), array_agg(spent)
    INTO hit, again_ids, again_spent
    FROM again WHERE retry_delays_s[i] = 0;

    IF again_ids IS NOT NULL THEN
        ready_types := towline.make_ready(again_ids, again_spent);
    END IF;
    IF cardinality(hit) < cardinality(job_ids) THEN
        missed := ARRAY(SELECT generate_subscripts(job_ids, 1) EXCEPT SELECT unnest(hit));
    END IF;
END $$;

-- Finishes a job as cancelled, unless it has ended. Returns its status afterwards (null if there
-- is no such job), and the worker that has to stop it.
CREATE FUNCTION towline.cancel(id bigint, OUT status text, OUT instance bigint)
LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    job towline.jobs;
    live towline.running;
BEGIN
    LOOP -- A job that is moving between tables is missed by all three deletes, so look again.
        SELECT * INTO job FROM towline.jobs j WHERE j.id = cancel.id;
        SELECT f.status INTO status FROM towline.finished f WHERE f.job_id = id;
        IF job.id IS NULL OR status IS NOT NULL THEN RETURN; END IF;

        DELETE FROM towline.scheduled WHERE job_id = id RETURNING attempts INTO live.attempt;
        EXIT WHEN FOUND;
        DELETE FROM towline.ready
        WHERE (type, queue, priority, seat, job_id)
            = (job.type, job.queue, job.priority, towline.seat(job.group_name), id)
        RETURNING attempts INTO live.attempt;
        EXIT WHEN FOUND;
        DELETE FROM towline.running WHERE job_id = id RETURNING * INTO live;
        EXIT WHEN FOUND;
        -- In no table within one snapshot: someone has deleted its state by hand.
        EXIT WHEN (SELECT s.attempts IS NULL FROM towline.job_status s WHERE s.id = cancel.id);
    END LOOP;
    INSERT INTO towline.finished
    VALUES (id, live.token, live.started_at, now(), coalesce(live.attempt, 0), 'cancelled',
            live.worker);
    status := 'cancelled';
    instance := live.instance;
END $$;

-- Queues a failed or cancelled job again, with all its attempts. Returns its type in an array,
-- or null if it is not such a job.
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
    RETURN towline.make_ready(ARRAY[id], ARRAY[0]);
END $$;

CREATE FUNCTION towline.jobs_by_id(ids bigint[]) RETURNS SETOF towline.job_status
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
BEGIN
    RETURN QUERY SELECT s.* FROM unnest(ids) wanted,
        LATERAL (SELECT * FROM towline.job_status WHERE id = wanted LIMIT 1) s;
END $$;

-- A job's ended attempts, oldest first.
CREATE FUNCTION towline.history(id bigint) RETURNS json LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off SET timezone = 'UTC'
AS $$
BEGIN
    RETURN (SELECT coalesce(json_agg(a ORDER BY started_at), '[]') FROM (
        SELECT attempt, outcome, worker, started_at, finished_at, error
        FROM towline.past_attempts WHERE job_id = id
        UNION ALL
        SELECT attempts, status, worker, started_at, finished_at, error
        FROM towline.finished WHERE job_id = id AND token IS NOT NULL) a);
END $$;

-- The outputs of the attempt that finished a job, by role.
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

-- Looks at files whose time has come, deletes those that nothing needs, and returns how many it saw.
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
                       WHERE (job_id, token) = (f.job_id, f.token)) AS may_win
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

-- Removes those of the next finished jobs after an id that are past their time. Returns the id to
-- go on from, or null once the rest are too young. An index on the time would slow every report.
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

INSERT INTO towline.migrations (version) VALUES (2);
