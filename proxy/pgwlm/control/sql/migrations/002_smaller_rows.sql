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

-- While any old snapshot lasts, vacuum keeps every version of a row. So a row of live_queries is
-- written only when its statement starts or moves, and what changes every second is here, in one
-- value that the server compresses.
CREATE UNLOGGED TABLE wlm.live_progress (
    proxy bigint PRIMARY KEY,
    statements json NOT NULL  -- by query id, the current values of some columns of live_queries
);

ALTER TABLE wlm.hop_log ADD priority_name text;  -- NULL in rows from the first release
