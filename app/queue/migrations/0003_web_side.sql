-- Adds what the web decides and sends, limits, live output, summaries, tokens and maintenance.
-- No stored row is rewritten.

ALTER TYPE towline.outcome ADD VALUE 'snoozed';
ALTER TABLE towline.ready ADD since timestamptz;
ALTER TABLE towline.running ADD watched text COLLATE "C";
ALTER TABLE towline.stopping ADD watched text COLLATE "C";
ALTER TABLE towline.cluster
    ADD max_payload_bytes integer, ADD max_json_depth integer, ADD storage_prefixes text[];
DROP TRIGGER tally_insert ON towline.finished;
DROP TRIGGER tally_delete ON towline.finished;

DROP FUNCTION towline.tally;

CREATE INDEX running_watched ON towline.running (watched) WHERE watched IS NOT NULL;

CREATE INDEX finished_failing ON towline.finished (finished_at) WHERE status = 'failed';

CREATE TABLE towline.job_types (
    name text COLLATE "C" PRIMARY KEY,
    timeout_s double precision NOT NULL,
    max_attempts integer NOT NULL,
    inputs text[] NOT NULL,
    internal boolean NOT NULL,
    max_running integer,
    rate_jobs integer,
    rate_window_s double precision,
    watched boolean NOT NULL, -- It has a limit, a rate or a decision. Other types pay nothing.
    defined boolean NOT NULL -- False once it has left the job files.
);

CREATE TABLE towline.starts (
    type text COLLATE "C" NOT NULL,
    at timestamptz NOT NULL,
    count_before bigint NOT NULL,
    count_after bigint NOT NULL,
    PRIMARY KEY (type, at)
);

CREATE TABLE towline.links (
    job_id bigint PRIMARY KEY,
    parent_id bigint,
    chain_id bigint, -- The first job of its chain, if it is a later one.
    step integer NOT NULL,
    last_step integer NOT NULL,
    notify text,
    steps jsonb -- Those still to come. They move on to the next job.
);

CREATE INDEX links_parent ON towline.links (parent_id, job_id) WHERE parent_id IS NOT NULL;

CREATE INDEX links_chain ON towline.links (chain_id, job_id) WHERE chain_id IS NOT NULL;

CREATE FUNCTION towline.unlink() RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off
AS $$
BEGIN
    DELETE FROM towline.links WHERE job_id = ANY (ARRAY(SELECT id FROM removed));
    RETURN NULL;
END $$;

CREATE TRIGGER unlink AFTER DELETE ON towline.jobs REFERENCING OLD TABLE AS removed
    FOR EACH STATEMENT EXECUTE FUNCTION towline.unlink();

CREATE TABLE towline.schedules (
    name text PRIMARY KEY,
    cron text NOT NULL,
    timezone text NOT NULL,
    next_at timestamptz NOT NULL,
    last_at timestamptz,
    last_job_id bigint,
    skipped_at timestamptz -- The last tick that made no job, since the one before had not ended.
);

CREATE TABLE towline.alerts (
    name text PRIMARY KEY,
    since timestamptz NOT NULL DEFAULT now(),
    text text NOT NULL
);

CREATE FUNCTION towline.store_jobs(
    types text[], queues text[], priorities smallint[], max_attempts integer[],
    timeouts_s double precision[], group_names text[], keys text[], metas text[],
    delays_s double precision[], run_ats timestamptz[], files text[], names text[],
    links text[], payloads text[], patient boolean, OUT ids bigint[], OUT duplicates integer[]
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    fresh integer[];
    stored integer;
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
        IF NOT patient THEN SET LOCAL lock_timeout = '20ms'; END IF;
        INSERT INTO towline.jobs
        SELECT ids[i], now(), coalesce(timeouts_s[i], timeouts_s[1]),
               coalesce(max_attempts[i], max_attempts[1]), coalesce(priorities[i], priorities[1]),
               coalesce(types[i], types[1]), coalesce(queues[i], queues[1]),
               group_names[i], keys[i], metas[i], payloads[i], files[i], names[i]
        FROM unnest(fresh) i
        ON CONFLICT (type, key) WHERE key IS NOT NULL DO NOTHING;
        GET DIAGNOSTICS stored = ROW_COUNT;
    END IF;

    IF stored < cardinality(ids) THEN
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

    IF links IS NOT NULL THEN
        WITH linked AS (
            INSERT INTO towline.links
            SELECT ids[i], l.parent_id, l.chain_id, coalesce(l.step, 1),
                   coalesce(l.step, 1) + coalesce(jsonb_array_length(l.steps), 0), l.notify, l.steps
            FROM unnest(fresh) i, jsonb_populate_record(NULL::towline.links, links[i]::jsonb) l
            WHERE links[i] IS NOT NULL
            RETURNING job_id, steps
        )
        INSERT INTO towline.inputs -- Each step keeps the uploads that later ones have named.
        SELECT job_id, (input.value ->> 'id')::uuid
        FROM linked, jsonb_array_elements(steps) step,
             json_each((step ->> 'files')::json -> 'inputs') input
        WHERE input.value ->> 'id' IS NOT NULL
        ON CONFLICT DO NOTHING;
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
               j.type, j.queue, (SELECT true FROM towline.losses(j.id) LIMIT 1), now()
        FROM unnest(job_ids, spent) u (job_id, spent),
             LATERAL (SELECT * FROM towline.jobs WHERE id = u.job_id LIMIT 1) j
        RETURNING type
    )
    SELECT array_agg(DISTINCT type) INTO types FROM placed;
    RETURN types;
END $$;

DROP FUNCTION towline.share_out;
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
                SELECT l.first_id AS job_id -- So a share of one costs no probe.
                UNION ALL
                (SELECT r.job_id FROM towline.ready r
                 WHERE (r.type, r.queue, r.priority, r.seat) = (l.type, l.queue, tier, l.seat)
                   AND r.job_id > l.first_id
                 ORDER BY r.job_id LIMIT share - 1)) r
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

CREATE FUNCTION towline.room(t towline.job_types, OUT by_limit integer, OUT by_rate integer)
LANGUAGE plpgsql AS $$
DECLARE
    window_start timestamptz := clock_timestamp() - make_interval(secs => t.rate_window_s);
BEGIN
    IF t.max_running IS NOT NULL THEN
        by_limit := t.max_running - (SELECT count(*) FROM towline.running WHERE watched = t.name)
            - (SELECT count(*) FROM towline.stopping WHERE watched = t.name AND until > now());
    END IF;
    IF t.rate_jobs IS NOT NULL THEN
        by_rate := t.rate_jobs - coalesce(
            (SELECT count_after FROM towline.starts WHERE type = t.name ORDER BY at DESC LIMIT 1)
            - (SELECT count_before FROM towline.starts WHERE type = t.name AND at > window_start
               ORDER BY at LIMIT 1), 0);
    END IF;
END $$;

CREATE FUNCTION towline.take_rooms(types text[], OUT limited text[], OUT rooms integer[])
LANGUAGE plpgsql AS $$
DECLARE
    t towline.job_types;
    room integer;
BEGIN
    FOR t IN SELECT * FROM towline.job_types WHERE name = ANY (types) ORDER BY name LOOP
        SELECT least(by_limit, by_rate) INTO room FROM towline.room(t);
        CONTINUE WHEN room IS NULL;
        IF room > 0 THEN
            PERFORM pg_advisory_xact_lock(hashtext('towline.room'), hashtext(t.name));
            SELECT least(by_limit, by_rate) INTO room FROM towline.room(t);
        END IF;
        limited := limited || t.name;
        rooms := rooms || room;
    END LOOP;
END $$;

CREATE FUNCTION towline.within_rooms(lanes towline.lane[], limited text[], rooms integer[])
RETURNS towline.lane[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT (type, queue, cost, seat, distance, first_id, least(quota, room))::towline.lane
        FROM (SELECT *, rooms[array_position(limited, type)] + quota - sum(quota) OVER (
                  PARTITION BY type ORDER BY distance, first_id) AS room
              FROM unnest(lanes)) dealt
        WHERE least(quota, room) > 0);
END $$;

CREATE FUNCTION towline.count_starts(types text[], jobs integer[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO towline.starts
    SELECT t.name, greatest(clock_timestamp(), last.at + interval '1 microsecond'),
           coalesce(last.count_after, 0), coalesce(last.count_after, 0) + u.jobs
    FROM unnest(types, jobs) u (name, jobs) JOIN towline.job_types t USING (name)
    LEFT JOIN LATERAL (
        SELECT * FROM towline.starts WHERE type = t.name ORDER BY at DESC LIMIT 1) last ON true
    WHERE t.rate_jobs IS NOT NULL AND u.jobs > 0;
END $$;

CREATE FUNCTION towline.uncount_starts(their_type text, claimed_at timestamptz, jobs bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    counted_at timestamptz;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('towline.room'), hashtext(their_type));
    SELECT at INTO counted_at FROM towline.starts
    WHERE type = their_type AND at >= claimed_at AND count_after - count_before >= jobs
      AND at < claimed_at + interval '1 second'
    ORDER BY at LIMIT 1;
    UPDATE towline.starts
    SET count_after = count_after - jobs,
        count_before = count_before - CASE WHEN at > counted_at THEN jobs ELSE 0 END
    WHERE type = their_type AND at >= counted_at;
END $$;

CREATE FUNCTION towline.are_close(ids bigint[]) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN ids[cardinality(ids)] - ids[1] < 3 * cardinality(ids);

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
    in_a_run boolean;
    taken_attempts integer[];
    lost_ids bigint[];
    alone_ids bigint[];
    watched_types text[];
    limited text[];
    rooms integer[];
    rooms_left integer[];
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
           min(cost), min(priority), array_agg(type) FILTER (
               WHERE (SELECT t.watched FROM towline.job_types t WHERE t.name = type))
    INTO pairs, cheapest, tier, watched_types
    FROM walk
    WHERE (queues IS NULL OR queue = ANY (queues))
      AND type NOT IN (SELECT name FROM towline.pauses WHERE scope = 'type')
      AND queue NOT IN (SELECT name FROM towline.pauses WHERE scope = 'queue');
    IF watched_types IS NOT NULL THEN
        SELECT t.limited, t.rooms, t.rooms INTO limited, rooms, rooms_left
        FROM towline.take_rooms(watched_types) t;
    END IF;

    WHILE tier IS NOT NULL AND budget > 0 AND max_jobs > 0 AND max_bytes > 0 LOOP
        IF limited IS NOT NULL THEN
            pairs := ARRAY(SELECT p FROM unnest(pairs) p
                           WHERE coalesce(rooms_left[array_position(limited, p.type)], 1) > 0);
        END IF;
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
        IF limited IS NOT NULL THEN
            lanes := towline.within_rooms(lanes, limited, rooms_left);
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
        in_a_run := taken_ids IS NULL AND cardinality(lanes) = 1 AND towline.are_close(pass.ids);
        taken_ids := taken_ids || pass.ids;
        taken_attempts := taken_attempts || pass.attempts;
        lost_ids := lost_ids || pass.lost_ids;
        last_seats[tier + 1] := pass.seats[cardinality(pass.seats)];
        budget := budget - pass.cost;
        max_jobs := max_jobs - cardinality(pass.ids);
        max_bytes := max_bytes - pass.bytes;
        IF limited IS NOT NULL THEN
            rooms_left := ARRAY(
                SELECT u.room - (SELECT count(*) FROM towline.jobs j
                                 WHERE j.id = ANY (pass.ids) AND j.type = u.name)
                FROM unnest(limited, rooms_left) u (name, room));
        END IF;
    END LOOP;
    IF taken_ids IS NULL THEN RETURN; END IF;
    IF limited IS NOT NULL THEN
        PERFORM towline.count_starts(
            limited, ARRAY(SELECT was - now FROM unnest(rooms, rooms_left) u (was, now)));
    END IF;

    IF lost_ids IS NOT NULL THEN
        -- It may be taking a job that it is still running, or has finished.
        IF (SELECT lapsed OR stopped FROM towline.workers w WHERE w.instance = claim.instance) THEN
            RAISE object_not_in_prerequisite_state;
        END IF;
        alone_ids := ARRAY(
            SELECT id FROM unnest(lost_ids) id WHERE (SELECT count(*) FROM towline.losses(id)) >= 2);
    END IF;

    INSERT INTO towline.running (
        job_id, token, instance, claim_number, started_at, deadline, attempt, worker, watched)
    SELECT t.id, token, instance, claim_number, now(),
           CASE WHEN grace_s IS NOT NULL THEN now() + make_interval(
               secs => grace_s + (SELECT timeout_s FROM towline.jobs WHERE id = t.id)) END,
           t.attempt, worker,
           CASE WHEN watched_types IS NOT NULL THEN (
               SELECT j.type FROM towline.jobs j WHERE j.id = t.id AND j.type = ANY (watched_types)
           ) END
    FROM (SELECT unnest(taken_ids) AS id, unnest(taken_attempts) AS attempt) t;

    RETURN QUERY
    SELECT j.id, j.type, taken_attempts[i], j.timeout_s, j.queue, j.group_name, j.payload, j.files,
           j.id = ANY (alone_ids), j.priority, towline.seat(j.group_name)
    FROM ((SELECT *, width_bucket(id, taken_ids) AS i FROM towline.jobs
           WHERE in_a_run AND id BETWEEN taken_ids[1] AND taken_ids[cardinality(taken_ids)]
             AND id = taken_ids[width_bucket(id, taken_ids)]
           ORDER BY id)
          UNION ALL
          SELECT j.*, i FROM generate_subscripts(taken_ids, 1) i,
              LATERAL (SELECT * FROM towline.jobs WHERE id = taken_ids[i] LIMIT 1) j
          WHERE NOT in_a_run) j;
END $$;

DROP FUNCTION towline.end_attempts;
CREATE FUNCTION towline.end_attempts(
    job_ids bigint[], tokens bigint[], outcomes text[], results text[], errors text[],
    retry_delays_s double precision[], OUT missed integer[], OUT ready_types text[]
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    in_a_run boolean := towline.are_close(job_ids);
    hit integer[];
    again_ids bigint[];
    again_spent integer[];
    followed bigint[];
    failed_again bigint[]; -- Their failure has been followed up already.
    refunded towline.starts[];
    watched_types text[];
BEGIN
    -- width_bucket is a binary search: it finds a row's position in the arrays without a join.
    WITH by_range AS (
        DELETE FROM towline.running
        WHERE in_a_run AND job_id BETWEEN job_ids[1] AND job_ids[cardinality(job_ids)]
          AND job_id = job_ids[width_bucket(job_id, job_ids)]
          AND token = tokens[width_bucket(job_id, job_ids)]
        RETURNING *
    ), by_probes AS (
        DELETE FROM towline.running
        WHERE NOT in_a_run AND job_id = ANY (job_ids)
          AND token = tokens[width_bucket(job_id, job_ids)]
        RETURNING *
    ), ended AS (
        SELECT job_id, token, started_at, attempt, worker, watched, given_up,
               width_bucket(job_id, job_ids) AS i
        FROM (TABLE by_range UNION ALL TABLE by_probes) deleted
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
    SELECT e.*, a.* INTO hit, followed, watched_types, failed_again, refunded, again_ids, again_spent
    FROM (SELECT coalesce(array_agg(i), '{}'),
                 array_agg(job_id) FILTER (WHERE watched IS NOT NULL AND retry_delays_s[i] IS NULL),
                 array_agg(watched) FILTER (WHERE watched IS NOT NULL),
                 array_agg(job_id) FILTER (WHERE given_up AND outcomes[i] = 'failed'),
                 array_agg((watched, started_at, 0, 0)::towline.starts)
                     FILTER (WHERE watched IS NOT NULL AND outcomes[i] = 'returned')
          FROM ended) e,
         (SELECT array_agg(job_id), array_agg(spent) FROM again WHERE retry_delays_s[i] = 0) a;

    IF again_ids IS NOT NULL THEN
        ready_types := towline.make_ready(again_ids, again_spent);
    END IF;
    IF watched_types IS NOT NULL THEN -- These have more room now.
        ready_types := ready_types || ARRAY(
            SELECT name FROM towline.job_types
            WHERE name = ANY (watched_types) AND max_running IS NOT NULL);
    END IF;
    -- One probe clears a whole batch that has no links.
    IF EXISTS (SELECT FROM towline.links
               WHERE job_id BETWEEN job_ids[1] AND job_ids[cardinality(job_ids)]) THEN
        followed := followed || ARRAY(
            SELECT job_id FROM towline.links
            WHERE job_id = ANY (ARRAY(
                SELECT job_ids[i] FROM unnest(hit) i WHERE retry_delays_s[i] IS NULL))
              AND (notify IS NOT NULL OR steps IS NOT NULL));
    END IF;
    IF cardinality(followed) > 0 THEN
        ready_types := ready_types || towline.follow(
            ARRAY(SELECT unnest(followed) EXCEPT SELECT unnest(failed_again)));
    END IF;
    IF refunded IS NOT NULL THEN
        PERFORM towline.uncount_starts(type, at, count(*)) FROM unnest(refunded)
        GROUP BY type, at ORDER BY type;
    END IF;
    IF 'snoozed' = ANY (outcomes) THEN -- A job may snooze for ever, so only the last few are kept.
        DELETE FROM towline.past_attempts WHERE ctid = ANY (ARRAY(
            SELECT old.ctid FROM unnest(hit) i, LATERAL (
                SELECT p.ctid FROM towline.past_attempts p
                WHERE p.job_id = job_ids[i] AND p.outcome = 'snoozed'
                ORDER BY p.finished_at DESC OFFSET 10) old
            WHERE outcomes[i] = 'snoozed'));
    END IF;
    IF cardinality(hit) < cardinality(job_ids) THEN
        missed := ARRAY(SELECT generate_subscripts(job_ids, 1) EXCEPT SELECT unnest(hit));
    END IF;
END $$;

DROP FUNCTION towline.release;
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
            IF live.given_up IS NOT TRUE THEN
                ready_types := ready_types || towline.follow(ARRAY[live.job_id]);
            END IF;
        ELSIF full_disks > 0 THEN
            INSERT INTO towline.scheduled VALUES (
                live.job_id, now() + make_interval(secs => disk_pause_s * 2 ^ (full_disks - 1)),
                spent);
        ELSE
            again_ids := again_ids || live.job_id;
            again_spent := again_spent || spent;
        END IF;
        ready_types := ready_types || array_remove(ARRAY[live.watched], NULL);
        IF how = 'lost' AND (live.instance = ANY (instances)) IS NOT TRUE THEN
            instances := instances || live.instance;
        END IF;
    END LOOP;
    ready_types := ready_types || towline.make_ready(again_ids, again_spent);
    UPDATE towline.workers SET lapsed = true WHERE instance = ANY (instances) AND concurrency > 0;
END $$;

DROP FUNCTION towline.give_back;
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
                    past.worker, NULL, past.alone, past.exclusive_until, true, had_failed, (
                        SELECT t.name FROM towline.jobs j JOIN towline.job_types t ON t.name = j.type
                        WHERE j.id = past.job_id AND t.watched));
            held := held || i;
            EXIT;
        END LOOP;
    END LOOP;
    RETURN held;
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
    IF live.exclusive_until IS NOT NULL OR EXISTS (
        SELECT FROM towline.job_types WHERE name = live.watched AND max_running IS NOT NULL
    ) THEN
        DELETE FROM towline.stopping WHERE job_id = id;
        INSERT INTO towline.stopping
        VALUES (id, live.token, live.instance,
                coalesce(live.exclusive_until, live.deadline, now() + interval '1 minute'),
                live.watched);
    END IF;
    PERFORM towline.follow(ARRAY[id]);
    status := 'cancelled';
    instance := live.instance;
END $$;

DROP FUNCTION towline.retry;
CREATE FUNCTION towline.retry(id bigint, even_if_done boolean) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    last towline.finished;
BEGIN
    DELETE FROM towline.finished WHERE job_id = id AND (status <> 'done' OR even_if_done)
    RETURNING * INTO last;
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

DROP FUNCTION towline.confirm_stops;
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
    RETURN freed IS NOT NULL;
END $$;

CREATE FUNCTION towline.latest_step(id bigint) RETURNS bigint LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    first_id bigint := coalesce((SELECT chain_id FROM towline.links WHERE job_id = id), id);
BEGIN
    RETURN greatest(id, (SELECT job_id FROM towline.links WHERE chain_id = first_id
                         ORDER BY job_id DESC LIMIT 1));
END $$;

CREATE FUNCTION towline.describe(ids bigint[])
RETURNS TABLE (job_id bigint, facts text, meta text, payload text, result text)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET timezone = 'UTC'
SET plan_cache_mode = force_generic_plan
AS $$
BEGIN
    RETURN QUERY
    SELECT s.id, to_json(shown)::text, s.meta, s.payload, s.result
    FROM unnest(ids) wanted
    CROSS JOIN LATERAL (SELECT * FROM towline.job_status WHERE id = wanted LIMIT 1) s
    LEFT JOIN LATERAL (SELECT * FROM towline.links k WHERE k.job_id = wanted LIMIT 1) l ON true,
    LATERAL (
        SELECT s.id, s.type, s.queue, s.group_name AS "group", s.priority, s.key, s.name, s.status,
               s.attempts, s.max_attempts, s.timeout_s AS timeout, s.created_at, s.due_at AS run_at,
               s.started_at, s.finished_at, s.worker, s.error, NULL AS waiting_for,
               s.progress::json, towline.history(s.id), towline.outputs(s.id) AS files,
               coalesce(s.files::json -> 'inputs', '{}') AS inputs,
               coalesce(s.files::json -> 'save_to', '{}') AS save_to,
               l.notify, l.parent_id AS parent,
               CASE WHEN l.last_step > 1 THEN json_build_object(
                   'id', coalesce(l.chain_id, s.id), 'step', l.step, 'steps', l.last_step,
                   'latest', towline.latest_step(s.id)) END AS chain) shown;
END $$;

CREATE FUNCTION towline.whole_job(
    facts text, meta text, payload text, result text, max_bytes integer
) RETURNS text LANGUAGE sql STABLE
RETURN left(facts, -1)
    || ',"meta":' || CASE WHEN octet_length(meta) <= max_bytes THEN meta ELSE 'null' END
    || ',"payload":' || CASE WHEN octet_length(payload) <= max_bytes THEN payload ELSE 'null' END
    || ',"result":' || CASE WHEN octet_length(result) <= max_bytes THEN result ELSE 'null' END
    || ',"omitted":[' || concat_ws(',',
        CASE WHEN octet_length(meta) > max_bytes THEN '"meta"' END,
        CASE WHEN octet_length(payload) > max_bytes THEN '"payload"' END,
        CASE WHEN octet_length(result) > max_bytes THEN '"result"' END) || ']}';

CREATE FUNCTION towline.files_passed_on(facts jsonb, step jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    outputs jsonb := jsonb_strip_nulls(facts -> 'files');
    offered jsonb := (facts -> 'inputs') || outputs;
    own jsonb := coalesce(step ->> 'files', '{"inputs": {}, "save_to": {}}');
    inputs jsonb := CASE WHEN step IS NULL THEN offered
                         WHEN (step -> 'takes_outputs')::boolean THEN outputs ELSE '{}' END;
BEGIN
    inputs := inputs || (own -> 'inputs') || coalesce((
        SELECT jsonb_object_agg(key, offered -> value) FROM jsonb_each_text(step -> 'takes')
        WHERE offered ? value), '{}');
    RETURN nullif(jsonb_set(own, '{inputs}', inputs), '{"inputs": {}, "save_to": {}}');
END $$;

CREATE FUNCTION towline.follow(job_ids bigint[]) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET timezone = 'UTC'
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    next record;
BEGIN
    -- Each is copied into one array, and that cannot hold over 1 GB.
    IF cardinality(job_ids) > 1 AND 64000000 < (
        SELECT sum(octet_length(payload)::bigint + coalesce(octet_length(meta), 0) + coalesce(
            (SELECT octet_length(result) FROM towline.finished WHERE job_id = id), 0))
        FROM towline.jobs WHERE id = ANY (job_ids)
    ) THEN
        RETURN ARRAY(SELECT DISTINCT unnest(towline.follow(ARRAY[id])) FROM unnest(job_ids) id);
    END IF;
    WITH ended AS MATERIALIZED (
        SELECT j.*, f.status, l.chain_id, l.step, l.notify, l.steps,
               CASE WHEN f.status = 'done' THEN l.steps -> 0 END AS next_step, (
                   SELECT t FROM towline.job_types t
                   WHERE t.name = j.type || ':on_' || f.status AND t.internal AND t.defined
               ) AS decision
        FROM unnest(job_ids) u (id)
        CROSS JOIN LATERAL (SELECT id, type, queue, priority, group_name, name
                            FROM towline.jobs WHERE id = u.id LIMIT 1) j
        CROSS JOIN LATERAL (SELECT status FROM towline.finished WHERE job_id = u.id LIMIT 1) f
        LEFT JOIN LATERAL (SELECT * FROM towline.links WHERE job_id = u.id LIMIT 1) l ON true
    ), described AS MATERIALIZED (
        SELECT * FROM ended JOIN towline.describe(ARRAY(
            SELECT id FROM ended
            WHERE (decision).name IS NOT NULL OR next_step IS NOT NULL OR notify IS NOT NULL
        )) ON job_id = id
    ), moved_on AS (
        UPDATE towline.links SET steps = NULL
        WHERE job_id = ANY (ARRAY(SELECT id FROM ended WHERE next_step IS NOT NULL))
    ), following AS (
        SELECT (decision).name AS type, queue, priority, (decision).max_attempts,
               (decision).timeout_s, group_name, name, NULL AS meta,
               towline.files_passed_on(facts::jsonb, NULL) AS files,
               jsonb_build_object('parent_id', id) AS link,
               towline.whole_job(facts, meta, payload, result, 2147483647) AS payload
        FROM described WHERE (decision).name IS NOT NULL
        UNION ALL
        SELECT next_step ->> 'type', coalesce(next_step ->> 'queue', queue), priority,
               (next_step -> 'max_attempts')::integer, (next_step -> 'timeout_s')::float8,
               group_name, name, meta, towline.files_passed_on(facts::jsonb, next_step),
               jsonb_build_object(
                   'parent_id', id, 'chain_id', coalesce(chain_id, id), 'step', step + 1,
                   'notify', notify, 'steps', nullif(steps - 0, '[]')),
               (next_step ->> 'payload') || CASE WHEN (next_step -> 'takes_result')::boolean
                                                 THEN coalesce(result, 'null') || '}' ELSE '' END
        FROM described WHERE next_step IS NOT NULL
        UNION ALL
        SELECT t.name, 'default', 5::smallint, t.max_attempts, t.timeout_s, NULL, 'job.' || status,
               NULL, NULL, jsonb_build_object('parent_id', id),
               format('{"id":"msg_%s","body":{"type":"job.%s","timestamp":%s,"data":%s}}',
                      replace(gen_random_uuid()::text, '-', ''), status, to_json(now()),
                      towline.whole_job(facts, meta, payload, result, 262144))
        FROM described, LATERAL (
            SELECT * FROM towline.job_types t WHERE t.name = 'send:' || notify LIMIT 1) t
        WHERE next_step IS NULL
    )
    SELECT array_agg(type) AS types, array_agg(queue) AS queues, array_agg(priority) AS priorities,
           array_agg(max_attempts) AS max_attempts, array_agg(timeout_s) AS timeouts_s,
           array_agg(group_name) AS groups, array_agg(meta) AS metas, array_agg(files) AS files,
           array_agg(name) AS names, array_agg(link::text) AS links, array_agg(payload) AS payloads
    INTO next FROM following;
    IF next.types IS NULL THEN RETURN NULL; END IF;
    PERFORM towline.store_jobs(
        next.types, next.queues, next.priorities, next.max_attempts, next.timeouts_s, next.groups,
        NULL, next.metas, NULL, NULL, next.files, next.names, next.links, next.payloads, true);
    RETURN ARRAY(SELECT DISTINCT unnest(next.types));
END $$;

DROP FUNCTION towline.hub_accept;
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
    SELECT ids[1], now(), delay, post_key, app_slug, app_path, backoff FROM towline.store_jobs(
        '{laravel.job}', ARRAY[queue], '{5}', ARRAY[tries], ARRAY[timeout_s], ARRAY[app_slug], NULL,
        NULL, ARRAY[delay], NULL, NULL, ARRAY[name], NULL, ARRAY[payload], false);
    RETURN true;
END $$;

CREATE FUNCTION towline.refuse(problem text) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    RAISE invalid_parameter_value USING MESSAGE = 'towline.enqueue: ' || problem;
END $$;

CREATE FUNCTION towline.check_json(field text, value json) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    web towline.cluster := (SELECT c FROM towline.cluster c);
BEGIN
    IF octet_length(value::text) > web.max_payload_bytes THEN
        PERFORM towline.refuse(format(
            '%s is over the limit of %s bytes; make it smaller, or raise MAX_PAYLOAD_BYTES on the web',
            field, web.max_payload_bytes));
    END IF;
    -- The cast also refuses half of a surrogate pair, which no worker could read.
    IF replace(value::text, '\u0000', '\u0001')::jsonb @? format(
        'strict $.**{%s} ? (@.type() == "object" || @.type() == "array")', web.max_json_depth
    )::jsonpath THEN
        PERFORM towline.refuse(format(
            '%s is nested more than %s levels deep; flatten it, or raise MAX_JSON_DEPTH on the web',
            field, web.max_json_depth));
    END IF;
END $$;

CREATE FUNCTION towline.check_keys(field text, keys jsonb) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    IF jsonb_typeof(keys) <> 'object' THEN
        PERFORM towline.refuse(field || ' must be an object such as {"source": "docs/7.pdf"}');
    END IF;
    PERFORM towline.refuse(format('%s.%s', field, key) || CASE
        WHEN key !~ '^[A-Za-z0-9_][A-Za-z0-9_-]{0,63}$'
            THEN ' must be named with up to 64 letters, digits, _ and -'
        WHEN value IS NULL OR NOT value ^@ ANY (storage_prefixes)
            THEN ' must be a key under one of the web''s STORAGE_PREFIXES'
        WHEN value ~ '[[:cntrl:]\\]|(^|/)\.{0,2}(/|$)' OR octet_length(value) > 1024
            THEN ' must be a plain path such as docs/7.pdf'
        WHEN (SELECT max(octet_length(part)) FROM string_to_table(value, '/') part) > 255
            THEN ' must be at most 255 bytes between slashes'
        WHEN field = 'save_to' AND count(*) OVER (PARTITION BY value) > 1
            THEN ' has the key of another output; give each its own' END)
    FROM jsonb_each_text(keys), towline.cluster;
END $$;

DROP FUNCTION towline.enqueue;
CREATE FUNCTION towline.enqueue(
    type text, payload json DEFAULT NULL, queue text DEFAULT NULL, group_name text DEFAULT NULL,
    priority integer DEFAULT NULL, delay double precision DEFAULT NULL,
    run_at timestamptz DEFAULT NULL, max_attempts integer DEFAULT NULL,
    timeout double precision DEFAULT NULL, key text DEFAULT NULL, name text DEFAULT NULL,
    meta json DEFAULT NULL, notify text DEFAULT NULL, files json DEFAULT NULL,
    save_to json DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
#variable_conflict use_variable
DECLARE
    known towline.job_types := (
        SELECT t FROM towline.job_types t WHERE t.name = type AND t.defined AND NOT t.internal);
    ten_years_s CONSTANT integer := 315360000;
    job_files text;
    id bigint;
BEGIN
    PERFORM towline.refuse(CASE
        WHEN known.name IS NULL THEN format('type %L is not in the web''s APP_JOBS', type)
        WHEN priority NOT BETWEEN 0 AND 255 THEN 'priority must be from 0 (first) to 255'
        WHEN max_attempts NOT BETWEEN 1 AND 10000 THEN 'max_attempts must be from 1 to 10000'
        WHEN delay NOT BETWEEN 0 AND ten_years_s THEN 'delay must be from 0 s to ten years'
        WHEN timeout <= 0 OR timeout > ten_years_s THEN 'timeout must be above 0 s, up to ten years'
        WHEN delay > 0 AND run_at IS NOT NULL THEN 'delay cannot be given with run_at'
        WHEN run_at NOT BETWEEN '1970-01-01Z' AND '9998-12-31Z'
            THEN 'run_at must be between the years 1970 and 9998'
        WHEN notify IS NOT NULL AND NOT EXISTS (
            SELECT FROM towline.job_types t WHERE t.name = 'send:' || notify AND t.defined)
            THEN format('notify %L is not a destination in the web''s APP_JOBS', notify) END),
        towline.check_json('payload', payload), towline.check_json('meta', meta),
        towline.check_keys('files', files::jsonb), towline.check_keys('save_to', save_to::jsonb);
    PERFORM towline.refuse(field || ' must be 1 to 200 characters, without control characters')
    FROM unnest('{queue,group_name,key,name}'::text[], ARRAY[queue, group_name, key, name])
        given (field, value)
    WHERE value !~ '^[^\x01-\x1f]{1,200}$';
    PERFORM towline.refuse(format('files.%s is missing; give the key of a file in the store', role))
    FROM unnest(known.inputs) role WHERE files -> role IS NULL;
    IF files IS NOT NULL OR save_to IS NOT NULL THEN
        SELECT json_build_object('save_to', coalesce(save_to::jsonb, '{}'), 'inputs', coalesce(
            json_object_agg(f.key, json_build_object(
                'name', substring(f.value FROM '[^/]*$'), 'key', f.value)), '{}'))
        INTO job_files FROM jsonb_each_text(files::jsonb) f;
    END IF;

    SELECT ids[1] INTO id FROM towline.store_jobs(
        ARRAY[type], ARRAY[coalesce(queue, 'default')], ARRAY[coalesce(priority, 5)::smallint],
        ARRAY[coalesce(max_attempts, known.max_attempts)], ARRAY[coalesce(timeout, known.timeout_s)],
        ARRAY[group_name], nullif(ARRAY[key], '{NULL}'), ARRAY[meta::text],
        nullif(ARRAY[delay], '{NULL}'), nullif(ARRAY[run_at], '{NULL}'),
        nullif(ARRAY[job_files], '{NULL}'), ARRAY[name],
        CASE WHEN notify IS NOT NULL THEN ARRAY[json_build_object('notify', notify)::text] END,
        ARRAY[coalesce(payload::text, '{}')], true);
    -- Postgres sends this only on commit, and only once however many jobs the transaction has.
    PERFORM pg_notify('towline', format(
        '["sql",[["ready",%s]%s]]', to_json(type),
        CASE WHEN delay IS NOT NULL OR run_at IS NOT NULL THEN ',["scheduled",null]' END));
    RETURN id;
END $$;

REVOKE ALL ON FUNCTION towline.enqueue FROM PUBLIC;

CREATE TABLE towline.printed (
    job_id bigint NOT NULL,
    -- Where the piece lies in all that the job has printed. A short piece counts as 256 bytes, so
    -- that the bound on size bounds the rows too.
    starts bigint NOT NULL,
    ends bigint NOT NULL,
    token bigint NOT NULL,
    received_at timestamptz NOT NULL DEFAULT now(),
    attempt integer NOT NULL,
    number integer NOT NULL, -- Counts the attempt's pieces, so that a resend is known.
    last boolean NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (job_id, ends),
    UNIQUE (job_id, token, number)
);

CREATE FUNCTION towline.add_printed(
    job bigint, its_token bigint, its_number integer, is_last boolean, said text, max_bytes integer
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    its_attempt integer;
    so_far bigint;
    size integer := greatest(octet_length(said), 256);
BEGIN
    -- One writer at a time, or a reader's cursor could pass a piece that commits later.
    PERFORM pg_advisory_xact_lock(hashtext('towline.printed'), hashint8(job));
    SELECT attempt INTO its_attempt FROM (
        SELECT attempt FROM towline.running WHERE job_id = job AND token = its_token
        UNION ALL SELECT attempts FROM towline.finished WHERE job_id = job AND token = its_token
        UNION ALL SELECT attempt FROM towline.past_attempts p
        WHERE job_id = job AND token = its_token AND (outcome <> 'lost' OR NOT EXISTS (
            SELECT FROM towline.running WHERE job_id = job
            UNION ALL SELECT FROM towline.finished WHERE job_id = job AND token IS NOT NULL
            UNION ALL SELECT FROM towline.past_attempts
            WHERE job_id = job AND started_at > p.started_at))
    ) attempts;
    PERFORM FROM towline.jobs WHERE id = job AND its_attempt IS NOT NULL FOR KEY SHARE;
    IF FOUND THEN -- And retention cannot remove it until we have committed.
        SELECT coalesce(max(ends), 0) INTO so_far FROM towline.printed WHERE job_id = job;
        INSERT INTO towline.printed
        VALUES (job, so_far, so_far + size, its_token, now(), its_attempt, its_number, is_last, said)
        ON CONFLICT DO NOTHING;
        DELETE FROM towline.printed WHERE job_id = job AND ends <= so_far + size - max_bytes;
    END IF;
END $$;

CREATE FUNCTION towline.forget_printed() RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off
AS $$
BEGIN
    DELETE FROM towline.printed WHERE job_id = ANY (ARRAY(SELECT id FROM removed));
    RETURN NULL;
END $$;

CREATE TRIGGER forget_printed AFTER DELETE ON towline.jobs REFERENCING OLD TABLE AS removed
    FOR EACH STATEMENT EXECUTE FUNCTION towline.forget_printed();

CREATE TABLE towline.newly_finished (
    status towline.outcome, -- Null for jobs that were retried or removed.
    job_ids bigint[] NOT NULL
) WITH (vacuum_truncate = false, toast_tuple_target = 8160);

ALTER TABLE towline.newly_finished ALTER job_ids SET STORAGE EXTERNAL;

CREATE TABLE towline.due_times (
    job_id bigint PRIMARY KEY,
    due_at timestamptz NOT NULL
);

CREATE FUNCTION towline.note_finished() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    WITH ended AS (SELECT status, array_agg(job_id) AS ids FROM changed GROUP BY status),
         tallied AS (INSERT INTO towline.tallies SELECT status, cardinality(ids) FROM ended)
    INSERT INTO towline.newly_finished SELECT status, ids FROM ended;
    RETURN NULL;
END $$;

CREATE TRIGGER note_finished AFTER INSERT ON towline.finished REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION towline.note_finished();

CREATE FUNCTION towline.note_unfinished() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO towline.tallies SELECT status, -count(*) FROM changed GROUP BY status;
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

CREATE VIEW towline.waits AS
SELECT id, type, queue, greatest(
    created_at, (SELECT due_at FROM towline.due_times WHERE job_id = id),
    (SELECT max(finished_at) FROM towline.past_attempts WHERE job_id = id)) AS since
FROM towline.jobs;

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

CREATE TABLE towline.stale_blocks (block bigint PRIMARY KEY);

CREATE VIEW towline.changed_blocks AS
SELECT block FROM towline.stale_blocks UNION SELECT unnest(job_ids) >> 11 FROM towline.newly_finished;

CREATE TABLE towline.block_progress (
    counted_to bigint NOT NULL DEFAULT 0,
    settled_to bigint NOT NULL DEFAULT 0,
    seen_to bigint NOT NULL DEFAULT 0,
    takers text[] NOT NULL DEFAULT '{}'
);

INSERT INTO towline.block_progress DEFAULT VALUES;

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

CREATE TABLE towline.receipts (
    created_at timestamptz NOT NULL DEFAULT now(),
    duplicate boolean NOT NULL DEFAULT false, -- Its first job's own key was taken.
    key text COLLATE "C" PRIMARY KEY,
    ids bigint[] NOT NULL
);

ALTER TABLE towline.receipts ALTER ids SET STORAGE EXTERNAL; -- Compressing would slow a batch.

CREATE TABLE towline.tokens (
    name text COLLATE "C" PRIMARY KEY,
    kind text NOT NULL CONSTRAINT known_kind CHECK (kind IN ('producer', 'worker', 'reader')),
    types text[], -- Null for all.
    queues text[],
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz,
    sha256 bytea NOT NULL,
    seal uuid NOT NULL DEFAULT gen_random_uuid() -- Marks a worker's attempts and instances as its.
);

CREATE TABLE towline.maintenance (
    is_down boolean PRIMARY KEY DEFAULT true CONSTRAINT one_row CHECK (is_down),
    since timestamptz NOT NULL DEFAULT now(),
    secret_sha256 bytea
);

CREATE TABLE towline.trials (job_id bigint PRIMARY KEY);
