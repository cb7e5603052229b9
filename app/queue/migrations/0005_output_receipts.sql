-- What the programs of types with report_output have printed.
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

-- Adds a piece, and keeps the job's newest max_bytes. An attempt's last lines may come after its
-- report, but one that was lost has nothing more to say once another has taken its place.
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

-- One row for each recent post that had an Idempotency-Key, however many jobs it had.
CREATE TABLE towline.receipts (
    created_at timestamptz NOT NULL DEFAULT now(),
    duplicate boolean NOT NULL DEFAULT false, -- Its first job's own key was taken.
    key text COLLATE "C" PRIMARY KEY,
    ids bigint[] NOT NULL
);
ALTER TABLE towline.receipts ALTER ids SET STORAGE EXTERNAL; -- Compressing would slow a batch.
