-- The first release kept no totals, so an upgrade works them out from its newest $2 statements.
-- $1 is the bounds of the histograms' buckets.
WITH log AS MATERIALIZED (
    SELECT date_trunc('minute', ended_at) AS minute, query, fingerprint, user_name, queue_name,
           arrived_at, ended_at, started_at IS NOT NULL AS started, queue_time, exec_time,
           outcome <> 'completed' AS failed,
           least(exec_time, 1e6 * coalesce((metrics -> 'query_blocked_time')::float8, 0))::bigint
               AS blocked_time,
           (1e6 * coalesce((metrics -> 'query_cpu_time')::float8, 0))::bigint AS cpu_time
    FROM wlm.query_log ORDER BY arrived_at DESC LIMIT $2
), fingerprints AS (
    INSERT INTO wlm.fingerprint_totals
    SELECT minute, 0, fingerprint, count(*), count(*) FILTER (WHERE failed), sum(queue_time),
           sum(exec_time), sum(blocked_time), sum(cpu_time),
           (max(ARRAY[queue_time + exec_time, query]))[2], max(queue_time + exec_time),
           user_name, queue_name
    FROM log GROUP BY minute, fingerprint, user_name, queue_name ORDER BY minute
), spreads AS MATERIALIZED (
    SELECT minute, queue_name, is_wait, array_agg(bucket) AS buckets, array_agg(n) AS counts,
           array_agg(total) AS sums
    FROM (
        SELECT minute, queue_name, is_wait, width_bucket(time / 1e6::float8, $1::float8[]) AS bucket,
               count(*) AS n, sum(time)::bigint AS total
        FROM log, LATERAL (VALUES (true, queue_time), (false, exec_time)) times (is_wait, time)
        WHERE is_wait OR started GROUP BY 1, 2, 3, 4
    ) cells GROUP BY 1, 2, 3
), queues AS (
    SELECT minute, queue_name, count(*) AS statements, count(*) FILTER (WHERE failed) AS failed,
           percentile_disc(0.95) WITHIN GROUP (ORDER BY queue_time) AS wait_p95,
           percentile_disc(0.95) WITHIN GROUP (ORDER BY exec_time) AS run_p95,
           count(*) FILTER (WHERE held) AS held_up,
           sum(queue_time + blocked_time) FILTER (WHERE held) AS held_up_time,
           min(arrived_at) FILTER (WHERE held) AS held_since,
           max(ended_at) FILTER (WHERE held) AS held_until,
           (max(ARRAY[queue_time + blocked_time, query]))[2] AS example
    FROM (SELECT *, queue_time + blocked_time >= 500000 AS held FROM log) marked GROUP BY 1, 2
)
INSERT INTO wlm.queue_totals
SELECT minute, 0, statements, failed, wait_p95, run_p95, held_up, coalesce(held_up_time, 0),
       queue_name, waits.buckets, waits.counts, waits.sums,
       coalesce(runs.buckets, '{}'), coalesce(runs.counts, '{}'), coalesce(runs.sums, '{}'),
       CASE WHEN held_up > 0 THEN jsonb_build_array(jsonb_build_object(
           'culprit', 'unknown 0 ', 'held_up', held_up, 'held_up_time', held_up_time,
           'since', date_part('epoch', held_since), 'until', date_part('epoch', held_until),
           'example', example, 'causes', '[]'::jsonb
       )) END
FROM queues
JOIN (SELECT * FROM spreads WHERE is_wait) waits USING (minute, queue_name)
LEFT JOIN (SELECT * FROM spreads WHERE NOT is_wait) runs USING (minute, queue_name)
ORDER BY minute
