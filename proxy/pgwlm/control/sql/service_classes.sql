-- What a proxy makes of CREATE, ALTER and DROP SERVICE CLASS, and of ALTER GROUP ... SET SERVICE
-- CLASS. Superusers and the schema's owner may call it, and may grant EXECUTE to others.
--
-- Proxies check again what they read from wlm.changes, so a call made by hand can't harm them.

CREATE OR REPLACE PROCEDURE wlm.change_service_class(of_fleet text, commands jsonb)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    c record;
    stored jsonb;
    members text;
    remark text;
BEGIN
    FOR c IN SELECT * FROM jsonb_to_recordset(commands) AS command (
        verb text, name text, key text, new_name text, new_key text, role text, role_key text,
        settings jsonb, assumed jsonb, tolerant boolean, forced boolean, in_file boolean,
        warnings text[], sqlstate text, error text
    ) LOOP
        IF c.error IS NOT NULL THEN
            RAISE USING ERRCODE = c.sqlstate, MESSAGE = c.error;
        END IF;
        -- The lock keeps a group from being given a class that is being dropped or renamed.
        SELECT value INTO stored FROM wlm.changes
        WHERE (fleet, kind, target) = (of_fleet, 'class', c.key) FOR UPDATE;

        IF c.verb = 'create' AND stored IS NOT NULL AND NOT c.forced OR stored IS NULL
            AND (c.verb IN ('alter', 'rename', 'drop') OR c.verb = 'attach' AND NOT c.in_file)
        THEN
            remark := format('service class "%s" %s', c.name,
                CASE c.verb WHEN 'create' THEN 'already exists' ELSE 'does not exist' END);
            IF NOT c.tolerant THEN
                RAISE USING MESSAGE = remark, ERRCODE =
                    CASE c.verb WHEN 'create' THEN 'duplicate_object' ELSE 'undefined_object' END;
            END IF;
            RAISE NOTICE '%, skipping', remark;
            CONTINUE;
        END IF;

        CASE c.verb
        WHEN 'create', 'alter' THEN
            IF stored IS NULL THEN
                INSERT INTO wlm.changes VALUES (of_fleet, 'class', c.key, '{}', '', now());
                stored := jsonb_build_object(
                    'name', c.name, 'created', clock_timestamp() AT TIME ZONE 'UTC');
            ELSIF c.verb = 'alter' THEN
                SELECT key INTO remark FROM jsonb_each(c.assumed)
                WHERE value <> coalesce(stored -> 'settings' -> key, 'null');
                IF FOUND THEN
                    RAISE object_not_in_prerequisite_state USING
                        MESSAGE = format('the %s of service class "%s" has changed since pgwlm'
                            ' checked this statement', remark, c.name),
                        HINT = format(
                            'Give %s in the same statement, or prepare it again.', remark);
                END IF;
                c.settings := (stored -> 'settings') || c.settings;
            END IF;
            UPDATE wlm.changes
            SET value = stored || jsonb_build_object('settings', jsonb_strip_nulls(c.settings)),
                made_by = session_user, made_at = now()
            WHERE (fleet, kind, target) = (of_fleet, 'class', c.key);
        WHEN 'rename' THEN
            IF c.new_key <> c.key AND EXISTS (
                SELECT FROM wlm.changes WHERE (fleet, kind, target) = (of_fleet, 'class', c.new_key)
            ) THEN
                RAISE duplicate_object USING
                    MESSAGE = format('service class "%s" already exists', c.new_name);
            END IF;
            UPDATE wlm.changes
            SET target = c.new_key, value = stored || jsonb_build_object('name', c.new_name),
                made_by = session_user, made_at = now()
            WHERE (fleet, kind, target) = (of_fleet, 'class', c.key);
            UPDATE wlm.changes SET value = json_build_object('class', c.new_name, 'key', c.new_key)
            WHERE (fleet, kind) = (of_fleet, 'group') AND value ->> 'key' = c.key;
        WHEN 'drop' THEN
            -- If the file has a queue of this name, the groups are that queue's by now.
            WITH gone AS (
                DELETE FROM wlm.changes
                WHERE (fleet, kind) = (of_fleet, 'group') AND value ->> 'key' = c.key
                    AND NOT c.in_file
                RETURNING target
            ) SELECT string_agg(format('"%s"', target), ', ' ORDER BY target) INTO members FROM gone;
            IF members IS NOT NULL AND NOT c.forced THEN
                RAISE dependent_objects_still_exist USING
                    MESSAGE = format('service class "%s" is set for group %s', c.name, members),
                    HINT = 'Run ALTER GROUP ... UNSET SERVICE CLASS first, or add FORCE.';
            END IF;
            DELETE FROM wlm.changes WHERE (fleet, kind, target) = (of_fleet, 'class', c.key);
        WHEN 'attach', 'detach' THEN
            DELETE FROM wlm.changes WHERE (fleet, kind, target) = (of_fleet, 'group', c.role_key)
                AND (c.verb = 'attach' OR c.key IN ('', value ->> 'key'));
            -- A role that has been dropped may still have a class to unset.
            IF (c.verb = 'attach' OR NOT FOUND) AND c.role NOT IN (SELECT rolname FROM pg_roles) THEN
                RAISE undefined_object USING MESSAGE = format('role "%s" does not exist', c.role);
            ELSIF c.verb = 'attach' THEN
                INSERT INTO wlm.changes VALUES (of_fleet, 'group', c.role_key,
                    json_build_object('class', c.name, 'key', c.key), session_user, now());
            ELSIF NOT FOUND THEN
                RAISE NOTICE 'group "%" has no such service class, skipping', c.role;
            END IF;
        ELSE
            NULL;
        END CASE;
        FOREACH remark IN ARRAY c.warnings LOOP
            RAISE WARNING '%', remark;
        END LOOP;
    END LOOP;
    NOTIFY wlm_priorities;
END $$;
