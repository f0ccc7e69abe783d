-- Redshift's views of statements, beyond those of workload management. As in views.sql, a column is
-- never removed, moved or given another type. Slices, segments and steps are not known, so a
-- statement has one row where Redshift has one for each of those. -1 is how Redshift marks a row
-- that is about the whole statement, and unlike NULL it lets such rows be joined.

CREATE OR REPLACE VIEW wlm.visible_statements AS
SELECT false AS live, userid, user_name, query, pid, database, query_group, kind, outcome, error,
       arrived_at, started_at, ended_at, queue_time, exec_time, returned_rows, returned_bytes,
       memory, metrics, estimates, service_class, queue_name, priority_name, served_by, fingerprint,
       querytxt, xid, source_query, scanned_table
FROM wlm.svv_wlm_query_history
UNION ALL
SELECT true, userid, user_name, query, pid, database, query_group, kind, outcome, NULL,
       arrived_at, started_at, ended_at, queue_time, exec_time, returned_rows, returned_bytes,
       memory, metrics, estimates, service_class, queue_name, priority_name, served_by, fingerprint,
       querytxt, xid, source_query, scanned_table
FROM wlm.visible_live;

-- Redshift's own wording, which scripts search for. A loop over an index is PostgreSQL's ordinary
-- way to join a few rows, and the estimate leaves it out.
CREATE OR REPLACE FUNCTION wlm.alert(estimates jsonb) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN wlm.metric(estimates, 'nested_loop_join_row_count') > 0
            THEN 'Nested Loop Join in the query plan' END;

-- The sys_ views.

CREATE OR REPLACE VIEW wlm.sys_query_history AS
SELECT userid AS user_id, query AS query_id,
       coalesce(nullif(query_group, ''), 'default') AS query_label, xid AS transaction_id,
       pid AS session_id, database AS database_name,
       CASE WHEN kind IN ('select', 'insert', 'update', 'delete') THEN upper(kind)
            WHEN kind = 'copy_from' THEN 'COPY'
            WHEN kind = 'copy_to' THEN 'UNLOAD'
            WHEN kind = 'create_table_as' THEN 'CTAS'
            WHEN kind IN ('ddl', 'alter') THEN 'DDL'
            WHEN kind IN ('utility', 'call', 'explain', 'analyze', 'vacuum') THEN 'UTILITY'
            ELSE 'OTHER' END AS query_type,
       CASE WHEN outcome = 'QueuedWaiting' THEN 'queued'
            WHEN outcome = 'Returning' THEN 'returning'
            WHEN live THEN 'running'
            WHEN outcome = 'completed' THEN 'success'
            WHEN outcome IN ('cancelled', 'disconnected') THEN 'canceled'
            ELSE 'failed' END AS status,
       served_by IS NOT DISTINCT FROM 'cache' AS result_cache_hit, arrived_at AS start_time,
       ended_at AS end_time, wlm.microseconds(arrived_at, ended_at) AS elapsed_time, queue_time,
       exec_time AS execution_time, error AS error_message, returned_rows, returned_bytes,
       querytxt AS query_text, NULL::text AS redshift_version, NULL::text AS usage_limit,
       CASE served_by WHEN 'replica' THEN 'primary-scale' ELSE 'primary' END AS compute_type,
       NULL::bigint AS compile_time, NULL::bigint AS planning_time, NULL::bigint AS lock_wait_time,
       service_class AS service_class_id,
       wlm.class_name(service_class, queue_name) AS service_class_name,
       lower(priority_name) AS query_priority,
       (service_class = 14)::text AS short_query_accelerated, NULL::text AS user_query_hash,
       fingerprint::text AS generic_query_hash, NULL::int AS query_hash_version,
       CASE served_by WHEN 'cache' THEN source_query ELSE 0 END AS result_cache_query_id,
       user_name AS username
FROM wlm.visible_statements;

-- No more text is kept than fits one of Redshift's pieces.
CREATE OR REPLACE VIEW wlm.sys_query_text AS
SELECT userid AS user_id, query AS query_id, xid AS transaction_id, pid AS session_id,
       arrived_at AS start_time, 0 AS sequence, querytxt AS text
FROM wlm.visible_statements;

CREATE OR REPLACE VIEW wlm.sys_query_detail AS
SELECT userid AS user_id, query AS query_id, 1 AS child_query_sequence, -1 AS stream_id,
       -1 AS segment_id, -1 AS step_id, NULL::text AS step_name, NULL::int AS table_id,
       scanned_table AS table_name, NULL::text AS is_rrscan, started_at AS start_time,
       ended_at AS end_time, exec_time AS duration, wlm.alert(estimates) AS alert,
       NULL::bigint AS input_bytes, (estimates -> 'scan_row_count')::bigint AS input_rows,
       returned_bytes AS output_bytes, returned_rows AS output_rows,
       ceil(wlm.metric(metrics, 'query_blocks_read'))::bigint AS blocks_read,
       NULL::bigint AS blocks_write, NULL::bigint AS local_read_io, NULL::bigint AS remote_read_io,
       NULL::text AS source, NULL::int AS data_skewness, NULL::int AS time_skewness,
       CASE WHEN live THEN 't' ELSE 'f' END AS is_active,
       ceil(wlm.metric(metrics, 'query_temp_blocks_to_disk'))::bigint AS spilled_block_local_disk,
       NULL::bigint AS spilled_block_remote_disk, NULL::text AS step_attribute,
       'child query'::text AS metrics_level, NULL::int AS plan_parent_id, NULL::int AS plan_node_id
FROM wlm.visible_statements WHERE started_at IS NOT NULL;

-- Text, in pieces of 200 characters.

CREATE OR REPLACE VIEW wlm.visible_text AS
SELECT live, userid, xid, pid, query,
       coalesce(nullif(query_group, ''), 'default') AS label, arrived_at AS starttime,
       ended_at AS endtime, sequence,
       CASE WHEN kind IN ('ddl', 'alter') THEN 'DDL' WHEN kind = 'utility' THEN 'UTILITY'
            ELSE 'QUERY' END AS type,
       substr(querytxt, sequence * 200 + 1, 200) AS text
FROM (
    -- Not generate_series, for which the planner would expect 1,000 pieces a statement.
    SELECT *, unnest(('{0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19}'::int[])
                     [1:(length(querytxt) + 199) / 200]) AS sequence
    FROM wlm.visible_statements
) pieces;

CREATE OR REPLACE VIEW wlm.stl_querytext AS
SELECT userid, xid, pid, query, sequence, text FROM wlm.visible_text WHERE type = 'QUERY';

CREATE OR REPLACE VIEW wlm.stl_utilitytext AS
SELECT userid, xid, pid, label, starttime, endtime, sequence, text
FROM wlm.visible_text WHERE type = 'UTILITY' AND NOT live;

CREATE OR REPLACE VIEW wlm.stl_ddltext AS
SELECT userid, xid, pid, label, starttime, endtime, sequence, text
FROM wlm.visible_text WHERE type = 'DDL' AND NOT live;

CREATE OR REPLACE VIEW wlm.svl_statementtext AS
SELECT userid, xid, pid, label, starttime, endtime, sequence, type, text
FROM wlm.visible_text WHERE NOT live;

-- Logs.

CREATE OR REPLACE VIEW wlm.svl_qlog AS
SELECT userid, query, xid, pid, arrived_at AS starttime, ended_at AS endtime,
       wlm.microseconds(arrived_at, ended_at) AS elapsed, (outcome <> 'completed')::int AS aborted,
       coalesce(nullif(query_group, ''), 'default') AS label, left(querytxt, 60) AS substring,
       source_query,
       CASE served_by WHEN 'replica' THEN '1 - Ran on a Concurrency Scaling cluster'
            ELSE '0 - Ran on the main cluster' END AS concurrency_scaling_status_txt,
       NULL::int AS from_sp_call
FROM wlm.svv_wlm_query_history WHERE kind NOT IN ('ddl', 'alter', 'utility');

CREATE OR REPLACE VIEW wlm.stl_error AS
SELECT userid, 'pgwlm'::text AS process, recordtime, pid, NULL::int AS errcode, NULL::text AS file,
       NULL::int AS linenum, NULL::text AS context, error_string AS error
FROM wlm.stl_wlm_error;

CREATE OR REPLACE VIEW wlm.stl_alert_event_log AS
SELECT userid, query, -1 AS slice, -1 AS segment, -1 AS step, pid, xid,
       wlm.alert(estimates) AS event,
       'Check that each join has a condition that an index or a hash can serve'::text AS solution,
       started_at AS event_time
FROM wlm.visible_statements WHERE wlm.alert(estimates) IS NOT NULL AND started_at IS NOT NULL;

-- Steps.

-- The label of a row that spilled names the steps that can, as it is not known which of them did.
CREATE OR REPLACE VIEW wlm.svl_query_report AS
SELECT step.userid, query, -1 AS slice, -1 AS segment, -1 AS step, started_at AS start_time,
       ended_at AS end_time, maxtime AS elapsed_time, rows, bytes,
       CASE is_diskbased WHEN 't' THEN 'sort, hash or save' ELSE label END AS label,
       is_diskbased, workmem, is_rrscan, is_delayed_scan, rows_pre_filter
FROM wlm.svl_query_summary step JOIN wlm.svv_wlm_query_history USING (query);

CREATE OR REPLACE VIEW wlm.stl_scan AS
SELECT userid, query, -1 AS slice, -1 AS segment, -1 AS step,
       started_at AS starttime, ended_at AS endtime, NULL::int AS tasknum, NULL::bigint AS rows,
       NULL::bigint AS bytes, NULL::bigint AS fetches, NULL::int AS type, NULL::int AS tbl,
       NULL::text AS is_rrscan, NULL::int AS num_parts, NULL::text AS is_delayed_scan,
       (estimates -> 'scan_row_count')::bigint AS rows_pre_filter,
       (estimates -> 'scan_row_count')::bigint AS rows_pre_user_filter,
       scanned_table AS perm_table_name, NULL::text AS is_rlf_scan
FROM wlm.svv_wlm_query_history
WHERE started_at IS NOT NULL AND served_by IS DISTINCT FROM 'cache'
  AND (kind IN ('select', 'update', 'delete', 'merge', 'copy_to', 'create_table_as')
       OR wlm.metric(estimates, 'scan_row_count') > 0);

CREATE OR REPLACE VIEW wlm.stv_exec_state AS
SELECT userid, query, -1 AS slice, -1 AS segment, -1 AS step,
       started_at AS starttime, ended_at AS currenttime, NULL::int AS tasknum,
       returned_rows AS rows, returned_bytes AS bytes, kind AS label,
       CASE sign(wlm.metric(metrics, 'query_temp_blocks_to_disk')) WHEN 1 THEN 't' WHEN 0 THEN 'f'
       END AS is_diskbased,
       nullif(memory, 0) AS workmem, NULL::int AS num_parts, NULL::text AS is_rrscan,
       NULL::text AS is_delayed_scan
FROM wlm.visible_live WHERE outcome <> 'QueuedWaiting';

GRANT SELECT ON
    wlm.sys_query_history, wlm.sys_query_text, wlm.sys_query_detail, wlm.stl_querytext,
    wlm.stl_utilitytext, wlm.stl_ddltext, wlm.svl_statementtext, wlm.svl_qlog, wlm.stl_error,
    wlm.stl_alert_event_log, wlm.svl_query_report, wlm.stl_scan, wlm.stv_exec_state
TO PUBLIC;

GRANT EXECUTE ON FUNCTION wlm.alert TO PUBLIC;
