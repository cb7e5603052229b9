-- Adds named tokens and maintenance mode. No stored row is rewritten.

-- A row outlasts its revoking, so that a new token of that name takes over the old one's attempts.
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

-- Has its one row while Towline is down for maintenance.
CREATE TABLE towline.maintenance (
    is_down boolean PRIMARY KEY DEFAULT true CONSTRAINT one_row CHECK (is_down),
    since timestamptz NOT NULL DEFAULT now(),
    secret_sha256 bytea
);

-- Jobs that were posted with the maintenance secret. They alone run while Towline is down.
CREATE TABLE towline.trials (job_id bigint PRIMARY KEY);
