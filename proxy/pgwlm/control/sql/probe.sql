-- Lets members of pg_monitor see what the server's own processes use. Run as a superuser.
--
-- No argument reaches a path except a number that is the pid of one of this server's processes,
-- and no address or file of the database comes back. A superuser control role runs the same
-- queries without the functions: it takes the text between RETURN QUERY and the final END.

CREATE OR REPLACE FUNCTION wlm.probe_processes(int[], int[])
RETURNS TABLE (pid int, cpu_ticks bigint, read_bytes bigint, private_bytes bigint, shared_bytes bigint)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_generic_plan
AS $$
#variable_conflict use_column
BEGIN RETURN QUERY
    -- $1: the processes to read. $2: those of them that take part in a parallel plan.
    SELECT pid,
           stat[12]::bigint + stat[13]::bigint,
           split_part(split_part(io, E'\n', 1), ' ', 2)::bigint,
           -- Resident less shared pages. The page size is the virtual size over its pages.
           (statm[2]::bigint - statm[3]::bigint)
               * (2 ^ round(ln(stat[21]::float8 / statm[1]::float8) / ln(2)))::bigint,
           CASE WHEN pid = ANY ($2::int[]) THEN (
               SELECT coalesce(sum(('x' || lpad(span[2], 16, '0'))::bit(64)::bigint
                                   - ('x' || lpad(span[1], 16, '0'))::bit(64)::bigint), 0)::bigint
               FROM string_to_table(pg_read_file('/proc/' || pid || '/maps', 0, 262144, true), E'\n') line,
                    string_to_array(split_part(line, ' ', 1), '-') span
               WHERE line LIKE '%/PostgreSQL.%'
           ) ELSE 0 END
    FROM (
        SELECT pid,
               string_to_array(split_part(pg_read_file('/proc/' || pid || '/stat', 0, 1000, true), ') ', -1), ' ') AS stat,
               string_to_array(pg_read_file('/proc/' || pid || '/statm', 0, 200, true), ' ') AS statm,
               pg_read_file('/proc/' || pid || '/io', 0, 40, true) AS io
        FROM (SELECT unnest($1::int[]) INTERSECT SELECT pg_stat_get_backend_pid(pg_stat_get_backend_idset())) own (pid)
        OFFSET 0  -- so that each file is read once
    ) files
    WHERE stat[21] <> '0' AND statm[1] <> '0';  -- else it has exited
END $$;

CREATE OR REPLACE FUNCTION wlm.probe_temp_files()
RETURNS TABLE (name text, size bigint, modification timestamptz)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
#variable_conflict use_column
BEGIN RETURN QUERY
    -- Unlike pg_ls_tmpdir(), this enters the directories that parallel hash joins spill into.
    SELECT name, file.size, file.modification
    FROM (
        SELECT CASE spcname WHEN 'pg_default' THEN 'base' ELSE (
            SELECT 'pg_tblspc/' || oid || '/' || max(version)
            FROM pg_ls_dir('pg_tblspc/' || oid, true, false) version
            WHERE version LIKE 'PG\_' || current_setting('server_version_num')::int / 10000 || '\_%'
        ) END || '/pgsql_tmp/'
        FROM pg_tablespace WHERE spcname <> 'pg_global'
        OFFSET 0
    ) place (directory),
    pg_ls_dir(directory, true, false) entry,
    LATERAL (
        SELECT entry WHERE entry NOT LIKE '%fileset'
        UNION ALL
        SELECT entry || '/' || part FROM pg_ls_dir(directory || entry, true, false) part
        WHERE entry LIKE '%fileset'
    ) found (name),
    pg_stat_file(directory || name, true) file
    WHERE NOT file.isdir;
END $$;

CREATE OR REPLACE FUNCTION wlm.probe_host()
RETURNS TABLE (directory text, name text, content text)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
#variable_conflict use_column
BEGIN RETURN QUERY
    -- The CPU and memory of the machine, and of each control group that the server is inside.
    SELECT '/proc', 'cpus',
           substring(pg_read_file('/proc/self/status', 0, 16384, true) FROM 'Cpus_allowed_list:[^0-9]*([0-9,-]+)')
    UNION ALL
    SELECT '/proc', 'meminfo', pg_read_file('/proc/meminfo', 0, 200, true)
    UNION ALL
    SELECT '/proc', 'arcstats', pg_read_file('/proc/spl/kstat/zfs/arcstats', 0, 16384, true)
    UNION ALL
    SELECT directory, name, pg_read_file(directory || '/' || name, 0, 8192, true)
    FROM string_to_table(pg_read_file('/proc/self/cgroup', 0, 16384, true), E'\n') line,
         regexp_match(line, '^[0-9]+:(|memory|cpu|cpu,cpuacct):/(.*)$') cgroup,
         string_to_array(cgroup[2], '/') steps,
         generate_series(0, cardinality(steps)) depth,
         rtrim(concat_ws('/', '/sys/fs/cgroup', nullif(cgroup[1], ''), array_to_string(steps[1:depth], '/')), '/') directory,
         unnest(ARRAY['cpu.max', 'cpu.cfs_quota_us', 'cpu.cfs_period_us', 'memory.max', 'memory.current',
                      'memory.limit_in_bytes', 'memory.usage_in_bytes', 'memory.stat']) name
    WHERE '..' <> ALL (steps);
END $$;

REVOKE ALL ON FUNCTION wlm.probe_processes, wlm.probe_temp_files, wlm.probe_host FROM PUBLIC;
GRANT EXECUTE ON FUNCTION wlm.probe_processes, wlm.probe_temp_files, wlm.probe_host TO pg_monitor;
