-- A login can have thousands of roles, so each set of them is stored once, and rows refer to it.
-- Rows with no `role_set` come from the first release, and list theirs in `roles`.
CREATE TABLE wlm.role_sets (
    role_set bigint PRIMARY KEY,  -- a hash of `userid` and `roles`
    used_at timestamp NOT NULL,  -- at most an hour before the last row that refers to it
    userid int NOT NULL,
    roles text[] NOT NULL
);
ALTER TABLE wlm.role_sets ALTER roles SET STATISTICS 0;
ALTER TABLE wlm.query_intake ADD role_set bigint, ALTER roles SET DEFAULT '{}';
ALTER TABLE wlm.live_queries
    ADD role_set bigint, ALTER roles SET DEFAULT '{}', ALTER blocked_by SET DEFAULT '{}';

ALTER TABLE wlm.query_intake
    ADD xid bigint,  -- the id of the first statement of its transaction
    ADD source_query bigint,  -- whose result the cache gave it
    ADD scanned_table text;  -- by the largest scan of its plan
ALTER TABLE wlm.live_queries ADD xid bigint, ADD source_query bigint, ADD scanned_table text;
ALTER TABLE wlm.query_log ALTER scanned_table SET STATISTICS 0;
ALTER TABLE wlm.live_queries ALTER scanned_table SET STATISTICS 0;

-- While any old snapshot lasts, vacuum keeps every version of a row. So a row of live_queries is
-- written only when its statement starts or moves, and what changes every second is here, in one
-- value that the server compresses.
CREATE UNLOGGED TABLE wlm.live_progress (
    proxy bigint PRIMARY KEY,
    statements json NOT NULL  -- by query id, the current values of some columns of live_queries
);

ALTER TABLE wlm.hop_log ADD priority_name text, ADD xid bigint;  -- NULL in rows from the first release

-- Totals count every statement, also those that query_log skips, in the minute in which it ended.
CREATE TABLE wlm.fingerprint_totals (
    minute timestamp NOT NULL,
    proxy bigint NOT NULL,
    fingerprint bigint NOT NULL,  -- 0 for those past a proxy's first thousand in the minute
    statements bigint NOT NULL,
    failed bigint NOT NULL,  -- with any outcome but 'completed'
    queue_time bigint NOT NULL,
    exec_time bigint NOT NULL,
    blocked_time bigint NOT NULL,  -- the part of exec_time that was seen to be spent on locks
    cpu_time bigint NOT NULL,  -- of those that ran long enough to be sampled
    example bigint NOT NULL,  -- the slowest of those in query_log
    example_time bigint NOT NULL,
    user_name text NOT NULL,
    queue_name text NOT NULL,
    PRIMARY KEY (minute, proxy, fingerprint, user_name, queue_name)
);

CREATE TABLE wlm.queue_totals (
    minute timestamp NOT NULL,
    proxy bigint NOT NULL,
    statements bigint NOT NULL,
    failed bigint NOT NULL,
    wait_p95 bigint NOT NULL,
    run_p95 bigint NOT NULL,
    held_up bigint NOT NULL,  -- statements that waited or were blocked for half a second or more
    held_up_time bigint NOT NULL,
    queue_name text NOT NULL,
    -- Two histograms: the buckets that have values, with the count and the sum of each.
    wait_buckets smallint[] NOT NULL,
    wait_counts int[] NOT NULL,
    wait_sums bigint[] NOT NULL,
    run_buckets smallint[] NOT NULL,
    run_counts int[] NOT NULL,
    run_sums bigint[] NOT NULL,
    delays jsonb,  -- those that were held up, by culprit, each with causes as in cause_log
    PRIMARY KEY (minute, proxy, queue_name)
);

-- Who was in a statement's way. It quotes other users' SQL, so it is no part of query_log.
CREATE TABLE wlm.cause_log (
    query bigint NOT NULL,
    ended_at timestamp NOT NULL,
    causes jsonb NOT NULL
);
CREATE INDEX ON wlm.cause_log (query);
CREATE INDEX ON wlm.cause_log (ended_at);
ALTER TABLE wlm.cause_log ALTER causes SET STATISTICS 0;
ALTER TABLE wlm.queue_totals ALTER delays SET STATISTICS 0;
CREATE INDEX ON wlm.rule_log (query);
CREATE INDEX ON wlm.hop_log (query);

-- What operators have changed at run time. `fleet` is empty for proxies that are in none.
CREATE TABLE wlm.changes (
    fleet text,
    kind text,  -- block, pause, slots, class or group
    target text,  -- a fingerprint, or a queue's or role's name, with JSON's escapes
    value json NOT NULL,
    made_by text NOT NULL,
    made_at timestamptz NOT NULL,
    expires_at timestamptz,
    PRIMARY KEY (fleet, kind, target)
);
ALTER TABLE wlm.changes ALTER value SET STATISTICS 0, ALTER made_by SET STATISTICS 0;

-- What each user has used of a queue, by slice of a rule's window and by the process that saw it.
CREATE TABLE wlm.budget_usage (
    fleet text,
    queue_name text,
    window_seconds float8,
    slice bigint,  -- twentieths of the window since the Unix epoch
    account bytea,  -- the user and the tenant, exactly, whatever the server's encoding
    writer bigint,
    changed_at timestamptz NOT NULL,
    seconds float8 NOT NULL,
    cpu float8 NOT NULL,
    count float8 NOT NULL,
    user_name text NOT NULL,
    tenant text NOT NULL,
    PRIMARY KEY (fleet, queue_name, window_seconds, slice, account, writer)
);
CREATE INDEX ON wlm.budget_usage (changed_at);
ALTER TABLE wlm.budget_usage ALTER account SET STATISTICS 0, ALTER tenant SET STATISTICS 0;
