-- The system views. Every install runs this file, and users' own views may depend on these, so a
-- column is never removed, moved or given another type; new ones go last.

-- Whose rows a user sees is decided by these two functions, and applied by the policy and the
-- security barriers below. Every other view of statements is built on those.
CREATE OR REPLACE FUNCTION wlm.sees_all() RETURNS boolean
LANGUAGE sql STABLE PARALLEL SAFE RETURN pg_has_role('pg_monitor', 'USAGE');

CREATE OR REPLACE FUNCTION wlm.viewer() RETURNS int
LANGUAGE sql STABLE PARALLEL SAFE RETURN to_regrole(quote_ident(current_user))::oid::int;

-- A proxy that was killed loses its connection at once. One that is cut off stops reporting.
CREATE OR REPLACE VIEW wlm.live_proxies AS
SELECT * FROM wlm.proxies
WHERE seen_at > now() - interval '30 seconds'
  AND backend_pid IN (SELECT pid FROM pg_stat_get_activity(NULL));

-- Unlike a barrier, a policy leaves the planner the table's statistics and indexes for joins.
DROP POLICY IF EXISTS own_rows ON wlm.query_log;
CREATE POLICY own_rows ON wlm.query_log FOR SELECT
USING ((SELECT wlm.sees_all()) OR userid = (SELECT wlm.viewer()));

CREATE OR REPLACE VIEW wlm.visible_role_sets WITH (security_barrier) AS
SELECT role_set, roles FROM wlm.role_sets WHERE wlm.sees_all() OR userid = wlm.viewer();

DO $$
DECLARE
    history text := '
        SELECT query, arrived_at, entered_at, ended_at, queue_time, exec_time, returned_rows,
               returned_bytes, memory, fingerprint, proxy, priority, userid, pid, service_class,
               slot_count, hops, would_wait, superuser, is_light, is_read, is_write, is_spared,
               started_at, outcome, kind, queue_name, priority_name, served_by, metrics, estimates,
               error, user_name, database, query_group, application_name, client_address, reason,
               coalesce((SELECT roles FROM wlm.visible_role_sets WHERE role_set = log.role_set),
                        roles) AS roles,
               settings, tags, querytxt, role_set, xid, source_query, scanned_table
        FROM wlm.query_log log';
BEGIN
    IF current_setting('server_version_num')::int >= 150000 THEN
        EXECUTE 'CREATE OR REPLACE VIEW wlm.svv_wlm_query_history WITH (security_invoker) AS'
            || history;
    ELSE  -- a view reads as its owner, whom no policy binds
        EXECUTE 'CREATE OR REPLACE VIEW wlm.svv_wlm_query_history WITH (security_barrier) AS'
            || history || ' WHERE (SELECT wlm.sees_all()) OR userid = (SELECT wlm.viewer())';
    END IF;
END $$;

-- Live rows, with their progress laid over them. The planner can't guess how many there are, and
-- a full join that it may not simplify rules out a nested loop.
CREATE OR REPLACE VIEW wlm.current_queries AS
SELECT current.*
FROM (
    SELECT live, live.proxy, progress.value AS progress
    FROM wlm.live_queries live
    FULL JOIN (SELECT proxy, key, value FROM wlm.live_progress, json_each(statements)) progress
        ON progress.proxy = live.proxy AND progress.key::bigint = live.query
    OFFSET 0
) paired, json_populate_record(live, coalesce(progress, '{}')) current
WHERE paired.proxy IN (SELECT proxy FROM wlm.live_proxies);

CREATE OR REPLACE VIEW wlm.visible_live WITH (security_barrier) AS
SELECT * FROM wlm.current_queries WHERE (SELECT wlm.sees_all()) OR userid = (SELECT wlm.viewer());

-- A subquery here would deny stl_wlm_query a parallel plan.
CREATE OR REPLACE VIEW wlm.visible_hops WITH (security_barrier) AS
SELECT * FROM wlm.hop_log WHERE wlm.sees_all() OR userid = wlm.viewer();

CREATE OR REPLACE VIEW wlm.visible_rules WITH (security_barrier) AS
SELECT * FROM wlm.rule_log WHERE (SELECT wlm.sees_all()) OR userid = (SELECT wlm.viewer());

-- The planner inlines these functions.
CREATE OR REPLACE FUNCTION wlm.microseconds(since timestamp, until timestamp) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (date_part('epoch', until - since) * 1000000)::bigint;

CREATE OR REPLACE FUNCTION wlm.metric(metrics jsonb, name text) RETURNS float8
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (metrics -> name)::float8;

CREATE OR REPLACE FUNCTION wlm.class_name(service_class int, queue_name text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE service_class WHEN 5 THEN 'Service class for super user'
                          WHEN 14 THEN 'Short query queue' ELSE queue_name END;

-- Statements now.

CREATE OR REPLACE VIEW wlm.stv_wlm_query_state AS
SELECT xid, hops AS task, query, service_class, slot_count,
       entered_at AS wlm_start_time, outcome AS state, queue_time, exec_time,
       priority_name AS query_priority
FROM wlm.visible_live;

CREATE OR REPLACE VIEW wlm.stv_wlm_query_queue_state AS
SELECT service_class, position, hops AS task, query, slot_count, entered_at AS start_time,
       queue_time
FROM wlm.visible_live WHERE outcome = 'QueuedWaiting';

CREATE OR REPLACE VIEW wlm.stv_wlm_query_task_state AS
SELECT service_class, hops AS task, query, slot_count, started_at AS start_time, exec_time
FROM wlm.visible_live WHERE outcome <> 'QueuedWaiting';

CREATE OR REPLACE VIEW wlm.stv_inflight AS
SELECT userid, NULL::int AS slice, query, query_group AS label, xid, pid,
       started_at AS starttime, left(querytxt, 100) AS text, 0 AS suspended,
       NULL::int AS insert_pristine,
       (served_by IS NOT DISTINCT FROM 'replica')::int AS concurrency_scaling_status
FROM wlm.visible_live WHERE outcome <> 'QueuedWaiting';

CREATE OR REPLACE VIEW wlm.stv_recents AS
SELECT userid, 'Running' AS status, arrived_at AS starttime,
       wlm.microseconds(arrived_at, ended_at) AS duration, user_name, database AS db_name,
       left(querytxt, 600) AS query, pid
FROM wlm.visible_live
UNION ALL
SELECT userid, 'Done', arrived_at, wlm.microseconds(arrived_at, ended_at), user_name, database,
       left(querytxt, 600), -1
FROM (SELECT * FROM wlm.svv_wlm_query_history ORDER BY arrived_at DESC LIMIT 100) done;

-- A user who waits also sees who is ahead, but no more of them than pg_stat_activity would show.
CREATE OR REPLACE VIEW wlm.svv_wlm_queue WITH (security_barrier) AS
SELECT live.queue_name, live.service_class, live.outcome AS state, live.position, live.query,
       live.pid, live.user_name, live.database, live.application_name, live.slot_count,
       live.priority_name AS query_priority, live.queue_time, live.exec_time, live.blocked_by,
       own.reason, own.query_group, own.client_address, own.tags, own.querytxt, live.proxy
FROM wlm.current_queries live
LEFT JOIN wlm.visible_live own ON own.query = live.query AND own.proxy = live.proxy
LEFT JOIN (
    SELECT queue_name, max(position) AS position FROM wlm.visible_live GROUP BY queue_name
) last_own ON last_own.queue_name = live.queue_name
WHERE own.query IS NOT NULL
   OR coalesce(live.position, 0) < last_own.position AND live.service_class <> 14;

-- History.

CREATE OR REPLACE VIEW wlm.stl_wlm_query AS
SELECT userid, xid, hops AS task, query, service_class, slot_count,
       entered_at AS service_class_start_time,
       -- A look in the cache comes before the wait, and is no part of it.
       greatest(entered_at, coalesce(started_at, ended_at) - queue_time * interval '1 microsecond')
           AS queue_start_time,
       coalesce(started_at, ended_at) AS queue_end_time,
       CASE hops WHEN 0 THEN queue_time
                 ELSE wlm.microseconds(entered_at, coalesce(started_at, ended_at)) END
           AS total_queue_time,
       coalesce(started_at, ended_at) AS exec_start_time, ended_at AS exec_end_time,
       CASE hops WHEN 0 THEN exec_time
                 ELSE least(exec_time, wlm.microseconds(coalesce(started_at, ended_at), ended_at)) END
           AS total_exec_time,
       ended_at AS service_class_end_time,
       CASE WHEN outcome IN ('aborted', 'refused') THEN 'Evicted' ELSE 'Completed' END AS final_state,
       NULL::bigint AS est_peak_mem, priority_name AS query_priority,
       wlm.class_name(service_class, queue_name) AS service_class_name
FROM wlm.svv_wlm_query_history
UNION ALL
SELECT userid, xid, hop, query, service_class, slot_count, entered_at, entered_at,
       coalesce(started_at, left_at), wlm.microseconds(entered_at, coalesce(started_at, left_at)),
       coalesce(started_at, left_at), left_at,
       wlm.microseconds(coalesce(started_at, left_at), left_at), left_at, 'Evicted', NULL,
       priority_name, wlm.class_name(service_class, queue_name)
FROM wlm.visible_hops;

CREATE OR REPLACE VIEW wlm.stl_wlm_rule_action AS
SELECT userid, query, service_class, rule, action, fired_at AS recordtime, action_value,
       wlm.class_name(service_class, queue_name) AS service_class_name, observed, metrics, note
FROM wlm.visible_rules;

CREATE OR REPLACE VIEW wlm.stl_wlm_error AS
SELECT userid, ended_at AS recordtime, pid, error AS error_string
FROM wlm.svv_wlm_query_history WHERE error IS NOT NULL;

CREATE OR REPLACE VIEW wlm.stl_query AS
SELECT userid, query, coalesce(nullif(query_group, ''), 'default') AS label, xid,
       pid, database, querytxt, arrived_at AS starttime, ended_at AS endtime,
       (outcome <> 'completed')::int AS aborted, NULL::int AS insert_pristine,
       (served_by IS NOT DISTINCT FROM 'replica')::int AS concurrency_scaling_status
FROM wlm.svv_wlm_query_history WHERE kind NOT IN ('ddl', 'alter', 'utility');

CREATE OR REPLACE VIEW wlm.svl_query_queue_info AS
SELECT database, query, xid, userid, left(querytxt, 100) AS querytxt,
       arrived_at AS queue_start_time, started_at AS exec_start_time, service_class,
       slot_count AS slots, queue_time / 1000000 AS queue_elapsed,
       exec_time / 1000000 AS exec_elapsed, (queue_time + exec_time) / 1000000 AS wlm_total_elapsed,
       NULL::bigint AS commit_queue_elapsed, NULL::bigint AS commit_exec_time,
       wlm.class_name(service_class, queue_name) AS service_class_name
FROM wlm.svv_wlm_query_history;

CREATE OR REPLACE VIEW wlm.svv_wlm_history_gaps AS
SELECT proxy, started_at, ended_at, skipped, lost FROM wlm.gap_log;

CREATE OR REPLACE VIEW wlm.svv_wlm_fingerprint_totals AS
SELECT minute, proxy, fingerprint, user_name, queue_name, statements, failed, queue_time, exec_time,
       blocked_time, cpu_time, example, example_time
FROM wlm.fingerprint_totals;

CREATE OR REPLACE VIEW wlm.svv_wlm_query_causes AS
SELECT log.query, ended_at, cause, (seconds * 1000000)::bigint AS duration, pid AS holder_pid,
       user_name AS holder_user, application_name AS holder_application, state AS holder_state,
       direct AS holder_direct, holder.query AS holder_query, querytxt AS holder_querytxt
FROM wlm.cause_log log, jsonb_to_recordset(causes) AS holder (
    cause text, seconds float8, pid int, user_name text, application_name text, state text,
    direct boolean, query bigint, querytxt text
);

-- Metrics. A statement has one row, as its segments and steps are not known.

CREATE OR REPLACE VIEW wlm.svl_query_metrics_summary AS
SELECT userid, query, service_class,
       floor(wlm.metric(metrics, 'query_cpu_time'))::bigint AS query_cpu_time,
       ceil(coalesce(wlm.metric(metrics, 'query_blocks_read'),
                     wlm.metric(estimates, 'query_blocks_read')))::bigint AS query_blocks_read,
       exec_time / 1000000 AS query_execution_time,
       (metrics -> 'query_cpu_usage_percent')::numeric(38, 2) AS query_cpu_usage_percent,
       ceil(wlm.metric(metrics, 'query_temp_blocks_to_disk'))::bigint AS query_temp_blocks_to_disk,
       exec_time / 1000000 AS segment_execution_time,
       (metrics -> 'cpu_skew')::numeric(38, 2) AS cpu_skew,
       (metrics -> 'io_skew')::numeric(38, 2) AS io_skew,
       (estimates -> 'scan_row_count')::bigint AS scan_row_count,
       (estimates -> 'join_row_count')::bigint AS join_row_count,
       (estimates -> 'nested_loop_join_row_count')::bigint AS nested_loop_join_row_count,
       returned_rows AS return_row_count,
       (estimates -> 'spectrum_scan_row_count')::bigint AS spectrum_scan_row_count,
       (estimates -> 'spectrum_scan_size_mb')::bigint AS spectrum_scan_size_mb,
       queue_time / 1000000 AS query_queue_time
FROM wlm.svv_wlm_query_history;

CREATE OR REPLACE VIEW wlm.svl_query_metrics AS
SELECT userid, query, service_class, 'query'::text AS dimension, NULL::int AS segment,
       NULL::int AS step, NULL::text AS step_label, query_cpu_time, query_blocks_read,
       query_execution_time, query_cpu_usage_percent::bigint AS query_cpu_usage_percent,
       query_temp_blocks_to_disk, segment_execution_time, cpu_skew, io_skew, scan_row_count,
       join_row_count, nested_loop_join_row_count, return_row_count, spectrum_scan_row_count,
       spectrum_scan_size_mb, query_queue_time
FROM wlm.svl_query_metrics_summary;

-- Samples that stop in the first half of a statement don't show that it never spilled.
CREATE OR REPLACE VIEW wlm.svl_query_summary AS
SELECT userid, query, -1 AS stm, -1 AS seg, -1 AS step, exec_time AS maxtime,
       exec_time AS avgtime, returned_rows AS rows, returned_bytes AS bytes,
       returned_rows * 1e6::float8 / nullif(exec_time, 0) AS rate_row,
       returned_bytes * 1e6::float8 / nullif(exec_time, 0) AS rate_byte, kind AS label,
       CASE WHEN wlm.metric(metrics, 'query_temp_blocks_to_disk') > 0 THEN 't'
            WHEN wlm.metric(metrics, 'query_temp_blocks_to_disk') = 0
                 AND wlm.metric(metrics, 'unsampled_time') * 2e6 <= exec_time THEN 'f'
       END AS is_diskbased,
       nullif(memory, 0) AS workmem, NULL::text AS is_rrscan, NULL::text AS is_delayed_scan,
       (estimates -> 'scan_row_count')::bigint AS rows_pre_filter
FROM wlm.svv_wlm_query_history WHERE started_at IS NOT NULL;

CREATE OR REPLACE VIEW wlm.visible_metrics AS
SELECT live, userid, service_class, query, -1 AS segment, -1 AS step_type, started_at AS starttime,
       1 + wlm.metric(metrics, 'parallel_workers')::int AS slices, NULL::bigint AS max_rows,
       returned_rows AS rows, NULL::bigint AS max_cpu_time,
       (wlm.metric(metrics, 'query_cpu_time') * 1000000)::bigint AS cpu_time,
       NULL::int AS max_blocks_read,
       ceil(wlm.metric(metrics, 'query_blocks_read'))::bigint AS blocks_read,
       exec_time AS max_run_time, exec_time AS run_time,
       ceil(wlm.metric(metrics, 'query_temp_blocks_to_disk'))::bigint AS max_blocks_to_disk,
       ceil(wlm.metric(metrics, 'query_temp_blocks_to_disk'))::bigint AS blocks_to_disk,
       -1 AS step, NULL::bigint AS max_query_scan_size, NULL::bigint AS query_scan_size,
       CASE priority_name WHEN 'Lowest' THEN 0 WHEN 'Low' THEN 1 WHEN 'Normal' THEN 2
                          WHEN 'High' THEN 3 WHEN 'Highest' THEN 4 ELSE 5 END AS query_priority,
       queue_time AS query_queue_time,
       wlm.class_name(service_class, queue_name) AS service_class_name
FROM (
    SELECT false AS live, userid, service_class, query, started_at, metrics, returned_rows,
           exec_time, queue_time, priority_name, queue_name
    FROM wlm.svv_wlm_query_history
    UNION ALL
    SELECT true, userid, service_class, query, started_at, metrics, returned_rows, exec_time,
           queue_time, priority_name, queue_name
    FROM wlm.visible_live
) statements
WHERE started_at IS NOT NULL;

CREATE OR REPLACE VIEW wlm.stl_query_metrics AS
SELECT userid, service_class, query, segment, step_type, starttime, slices, max_rows, rows,
       max_cpu_time, cpu_time, max_blocks_read, blocks_read, max_run_time, run_time,
       max_blocks_to_disk, blocks_to_disk, step, max_query_scan_size, query_scan_size,
       query_priority, query_queue_time, service_class_name
FROM wlm.visible_metrics WHERE NOT live;

CREATE OR REPLACE VIEW wlm.stv_query_metrics AS
SELECT userid, service_class, query, starttime, slices, segment, step_type, rows, max_rows,
       cpu_time, max_cpu_time, blocks_read, max_blocks_read, run_time, max_run_time,
       max_blocks_to_disk, blocks_to_disk, step, max_query_scan_size, query_scan_size,
       query_priority, query_queue_time
FROM wlm.visible_metrics WHERE live;

-- The policy, as the newest proxy has it.

CREATE OR REPLACE VIEW wlm.policy_queues AS
SELECT queue.*, proxy
FROM (SELECT policy, proxy FROM wlm.live_proxies ORDER BY started_at DESC LIMIT 1) newest,
     jsonb_to_recordset(policy) AS queue (
         service_class int, name text, slots int, slot_memory bigint, max_execution_time float8,
         user_group_wild_card boolean, query_group_wild_card boolean, user_role_wild_card boolean,
         concurrency_scaling boolean, priority_name text, conditions text[], rules jsonb,
         service jsonb, changed_at float8
     );

-- Until they end, statements that started under an earlier policy keep their slots and memory.
CREATE OR REPLACE VIEW wlm.stv_wlm_service_class_config AS
SELECT service_class, 'Priority, then turns among users'::text AS queueing_strategy,
       CASE WHEN slots > 0 THEN greatest(slots, held) ELSE slots END AS num_query_tasks,
       slots AS target_num_query_tasks,
       (max_execution_time > 0)::text AS evictable, NULL::bigint AS eviction_threshold,
       coalesce(CASE WHEN slots > 0 THEN held_memory END, slot_memory)::int AS query_working_mem,
       slot_memory::int AS target_query_working_mem,
       NULL::int AS min_step_mem, wlm.class_name(service_class, name) AS name,
       (max_execution_time * 1000)::bigint AS max_execution_time, user_group_wild_card,
       query_group_wild_card,
       CASE WHEN concurrency_scaling THEN 'on' ELSE 'off' END AS concurrency_scaling,
       priority_name AS query_priority, user_role_wild_card
FROM wlm.policy_queues queue, LATERAL (
    SELECT sum(slot_count)::int,
           (array_agg(nullif(memory, 0) / slot_count >> 20 ORDER BY started_at))[1]
    FROM wlm.live_queries
    WHERE proxy = queue.proxy AND service_class = queue.service_class AND slot_count > 0
      AND outcome <> 'QueuedWaiting' AND started_at < to_timestamp(changed_at) AT TIME ZONE 'UTC'
) earlier (held, held_memory);

CREATE OR REPLACE VIEW wlm.stv_wlm_classification_config AS
SELECT row_number() OVER (ORDER BY service_class <> 5, service_class, place)::int AS id, condition,
       0 AS action_seq, 'assign'::text AS action, service_class AS action_service_class
FROM wlm.policy_queues, unnest(conditions) WITH ORDINALITY AS selector (condition, place);

CREATE OR REPLACE VIEW wlm.stv_wlm_qmr_config AS
SELECT service_class, predicate.*
FROM wlm.policy_queues, jsonb_to_recordset(rules) AS predicate (
    rule_name text, action text, metric_name text, metric_operator text, metric_value float8,
    action_value text
);

CREATE OR REPLACE VIEW wlm.svv_wlm_budgets WITH (security_barrier) AS
SELECT user_name, nullif(tenant, '') AS tenant, queue_name, rule_name, action, metric_name,
       window_seconds, budget, used, greatest(budget - used, 0) AS remaining
FROM (
    SELECT user_name, tenant, queue_name, rule_name, action, metric_name, window_seconds,
           metric_value AS budget,
           sum(CASE metric_name WHEN 'user_execution_time' THEN seconds
                                WHEN 'user_cpu_time' THEN cpu ELSE count END) AS used
    FROM (
        SELECT name AS queue_name, predicate.*
        FROM wlm.policy_queues, jsonb_to_recordset(rules) AS predicate (
            rule_name text, action text, metric_name text, metric_operator text,
            metric_value float8, window_seconds float8, fleet text
        )
        WHERE starts_with(metric_name, 'user_') AND metric_operator = '>'
    ) limits
    JOIN wlm.budget_usage USING (fleet, queue_name, window_seconds)
    WHERE slice >= floor(date_part('epoch', statement_timestamp()) * 20 / window_seconds) - 20
      AND ((SELECT wlm.sees_all()) OR user_name = current_user::text)
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8
) totals;

CREATE OR REPLACE VIEW wlm.service_classes AS
SELECT service_class AS id, NULL::int AS database_id, name, settings.*
FROM wlm.policy_queues, jsonb_to_record(service) AS settings (
    max_temp_disk_usage bigint, max_elapsed_time float8, max_concurrent_queries int,
    max_rows_returned bigint, scheduling_priority float8, cache_max_bytes bigint,
    cache_max_time float8, max_elapsed_time_for_caching float8, max_columns_in_result_set int,
    priority_adjustment_factor float8, priority_adjustment_time float8, min_priority float8,
    max_priority float8, low_latency jsonb
)
WHERE service_class NOT IN (5, 14);

CREATE OR REPLACE VIEW wlm.stv_wlm_service_class_state AS
SELECT service_class, sum(queued)::int AS num_queued_queries,
       sum(executing)::int AS num_executing_queries, sum(serviced)::bigint AS num_serviced_queries,
       sum(executed)::bigint AS num_executed_queries, sum(evicted)::bigint AS num_evicted_queries,
       sum(scaled)::bigint AS num_concurrency_scaling_queries
FROM wlm.live_proxies, jsonb_to_recordset(counters) AS class (
    service_class int, queued int, executing int, serviced bigint, executed bigint, evicted bigint,
    scaled bigint
)
GROUP BY service_class;

GRANT SELECT ON
    wlm.stv_wlm_query_state, wlm.stv_wlm_query_queue_state, wlm.stv_wlm_query_task_state,
    wlm.stv_inflight, wlm.stv_recents, wlm.stv_query_metrics, wlm.stl_wlm_query,
    wlm.stl_wlm_rule_action, wlm.stl_wlm_error, wlm.stl_query, wlm.stl_query_metrics,
    wlm.svl_query_metrics_summary, wlm.svl_query_metrics, wlm.svl_query_summary,
    wlm.svv_wlm_queue, wlm.svv_wlm_query_history, wlm.svv_wlm_history_gaps, wlm.service_classes
TO PUBLIC;

GRANT SELECT ON
    wlm.stv_wlm_service_class_config, wlm.stv_wlm_service_class_state,
    wlm.stv_wlm_classification_config, wlm.stv_wlm_qmr_config, wlm.svl_query_queue_info,
    wlm.svv_wlm_fingerprint_totals, wlm.svv_wlm_query_causes,
    wlm.fingerprint_totals, wlm.queue_totals, wlm.cause_log, wlm.hop_log, wlm.rule_log
TO pg_monitor;

GRANT SELECT ON wlm.svv_wlm_budgets, wlm.query_log, wlm.visible_role_sets TO PUBLIC;

GRANT EXECUTE ON FUNCTION wlm.sees_all, wlm.viewer, wlm.microseconds, wlm.metric, wlm.class_name
TO PUBLIC;
