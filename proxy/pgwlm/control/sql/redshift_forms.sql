-- What the proxy puts in the place of those forms of Redshift's that PostgreSQL lacks.

-- `value`, fit to be compared with `other`. Any pair of types but those below is left as it is.
CREATE OR REPLACE FUNCTION wlm.coerced(value anyelement, other anycompatible) RETURNS anyelement
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT $1';

CREATE OR REPLACE FUNCTION wlm.coerced(value numeric, other boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN value <> 0;

CREATE OR REPLACE FUNCTION wlm.coerced(value text, other boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN value::boolean;

CREATE OR REPLACE FUNCTION wlm.coerced(value numeric, other text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN value::text;

CREATE OR REPLACE FUNCTION wlm.coerced(value timestamp, other text) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE RETURN value::text;

CREATE OR REPLACE FUNCTION wlm.coerced(value date, other text) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE RETURN value::text;

-- Each item once, where it first stands.
CREATE OR REPLACE FUNCTION wlm.list_distinct(items text[], separator text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (
    SELECT string_agg(item, separator ORDER BY first)
    FROM (SELECT item, min(place) AS first
          FROM unnest(items) WITH ORDINALITY AS listed (item, place) GROUP BY item) once
);

-- Percentiles that can be used with OVER, and sort each partition once. Each row gives the point
-- (fraction, value), so that the built-in array_append can gather both.
CREATE OR REPLACE FUNCTION wlm.continuous_percentile(point[]) RETURNS float8
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (
    SELECT percentile_cont((SELECT max(f[0]) FROM unnest($1) f)) WITHIN GROUP (ORDER BY p[1])
    FROM unnest($1) p
);

CREATE OR REPLACE FUNCTION wlm.discrete_percentile(point[]) RETURNS float8
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (
    SELECT percentile_disc((SELECT max(f[0]) FROM unnest($1) f)) WITHIN GROUP (ORDER BY p[1])
    FROM unnest($1) p
);

CREATE OR REPLACE AGGREGATE wlm.percentile_cont(point) (
    SFUNC = array_append, STYPE = point[], FINALFUNC = wlm.continuous_percentile
);

CREATE OR REPLACE AGGREGATE wlm.percentile_disc(point) (
    SFUNC = array_append, STYPE = point[], FINALFUNC = wlm.discrete_percentile
);

GRANT EXECUTE ON FUNCTION
    wlm.coerced(anyelement, anycompatible), wlm.coerced(numeric, boolean),
    wlm.coerced(text, boolean), wlm.coerced(numeric, text), wlm.coerced(timestamp, text),
    wlm.coerced(date, text), wlm.list_distinct, wlm.continuous_percentile, wlm.discrete_percentile,
    wlm.percentile_cont, wlm.percentile_disc
TO PUBLIC;
