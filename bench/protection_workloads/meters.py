"""A utility's meter readings: slower dashboards in transactions, and heavy work in functions."""

from bench.protection_workloads import Workload

SETUP = """
SELECT setseed(0.25);
CREATE TABLE meter AS
SELECT m AS meter_id, 1 + m % 40 AS district, 1 + (random() ^ 2 * 5)::int AS tariff
FROM generate_series(1, 2000) m;
CREATE TABLE reading AS
SELECT 1 + r % 2000 AS meter_id, (r / :scale / 2000)::int AS hour,
       (random() ^ 3 * 12)::numeric(6, 3) AS kwh, (220 + random() * 20)::real AS volts
FROM generate_series(0, (1000000 * :scale)::int - 1) r;
ALTER TABLE meter ADD PRIMARY KEY (meter_id);
CREATE INDEX ON reading (hour);
CREATE TABLE new_reading (LIKE reading INCLUDING INDEXES);

CREATE FUNCTION bill(first int, hours int) RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE total numeric := 0; used record;
BEGIN
    FOR used IN SELECT tariff, hour, kwh FROM reading JOIN meter USING (meter_id)
                WHERE hour BETWEEN first AND first + hours LOOP
        total := total + round(
            used.kwh * (0.2 + used.tariff / 50.0) * (1 + used.hour % 24 / 48.0), 2);
    END LOOP;
    RETURN total;
END $$;
CREATE FUNCTION peaks(first int) RETURNS TABLE (meter int, peak numeric) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT meter_id, max(rolling) FROM (
        SELECT meter_id,
               sum(kwh) OVER (PARTITION BY meter_id ORDER BY hour ROWS 5 PRECEDING) rolling
        FROM reading WHERE hour >= first) windows GROUP BY 1;
END $$;
CREATE FUNCTION forecast(first int) RETURNS double precision LANGUAGE plpgsql AS $$
DECLARE error double precision := 0;
BEGIN
    FOR period IN 22..26 LOOP
        error := error + (SELECT sum(slope) FROM (
            SELECT regr_slope(kwh, sin(hour * 2 * pi() / period)) slope
            FROM reading WHERE hour >= first GROUP BY meter_id) fits);
    END LOOP;
    RETURN error;
END $$;
"""


def _hours(random, count):
    first = random.randrange(500 - count)
    return f"hour BETWEEN {first} AND {first + count}"


DASHBOARDS = [
    lambda r: (
        f"""
        SELECT district, sum(kwh), avg(volts), stddev(kwh) FROM reading JOIN meter USING (meter_id)
        WHERE {_hours(r, 200)} GROUP BY 1"""
    ),
    lambda r: (
        f"""
        SELECT hour % 24, percentile_cont(0.9) WITHIN GROUP (ORDER BY kwh) FROM reading
        WHERE {_hours(r, 200)} GROUP BY 1"""
    ),
    lambda r: (
        f"""
        SELECT tariff, count(DISTINCT meter_id), sum(kwh) FROM reading JOIN meter USING (meter_id)
        WHERE {_hours(r, 200)} GROUP BY 1"""
    ),
]
REPORTS = [
    lambda r: f"SELECT bill({r.randrange(50)}, 450)",
    lambda r: f"SELECT * FROM peaks({r.randrange(20)}) ORDER BY peak DESC LIMIT 50",
]
SCIENCE = [lambda r: f"SELECT forecast({r.randrange(20)})"]


def _reading(r):
    return f"{r.randrange(1, 2001)}\t{r.randrange(500, 520)}\t{r.uniform(0, 12):.3f}\t230\n"


WORKLOAD = Workload(SETUP, DASHBOARDS, REPORTS, SCIENCE, "new_reading", _reading, 100000, 1.5, True)
