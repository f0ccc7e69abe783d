-- Run once, when the PostgreSQL container creates its data directory.
\set app_password `printenv APP_PASSWORD`
\set control_password `printenv CONTROL_PASSWORD`
\set replication_password `printenv REPLICATION_PASSWORD`

CREATE ROLE app LOGIN PASSWORD :'app_password';
ALTER DATABASE app OWNER TO app;
CREATE ROLE wlm_control LOGIN PASSWORD :'control_password';
CREATE ROLE replicator LOGIN REPLICATION PASSWORD :'replication_password';

-- The groups that config/pgwlm.toml selects by.
CREATE ROLE bi;
CREATE ROLE etl;
