"""The names that a light query may use."""

from typing import Final

from pgwlm.sql.lexer import names

# A list and not a prefix, since a user's table may start with pg_ too.
CATALOGS: Final = names(
    """
    pg_aggregate pg_aios pg_am pg_amop pg_amproc pg_attrdef pg_attribute pg_auth_members pg_authid
    pg_available_extension_versions pg_available_extensions pg_backend_memory_contexts pg_cast
    pg_class pg_collation pg_config pg_constraint pg_conversion pg_cursors pg_database
    pg_db_role_setting pg_default_acl pg_depend pg_description pg_enum pg_event_trigger
    pg_extension pg_file_settings pg_foreign_data_wrapper pg_foreign_server pg_foreign_table
    pg_group pg_hba_file_rules pg_ident_file_mappings pg_index pg_indexes pg_inherits pg_init_privs
    pg_language pg_largeobject_metadata pg_locks pg_matviews pg_namespace pg_opclass pg_operator
    pg_opfamily pg_parameter_acl pg_partitioned_table pg_policies pg_policy pg_prepared_statements
    pg_prepared_xacts pg_proc pg_publication pg_publication_namespace pg_publication_rel
    pg_publication_tables pg_range pg_replication_origin pg_replication_origin_status
    pg_replication_slots pg_rewrite pg_roles pg_rules pg_seclabel pg_seclabels pg_sequence
    pg_sequences pg_settings pg_shadow pg_shdepend pg_shdescription pg_shmem_allocations
    pg_shmem_allocations_numa pg_shseclabel pg_stat_activity pg_stat_all_indexes pg_stat_all_tables
    pg_stat_archiver pg_stat_bgwriter pg_stat_checkpointer pg_stat_database
    pg_stat_database_conflicts pg_stat_gssapi pg_stat_io pg_stat_progress_analyze
    pg_stat_progress_basebackup pg_stat_progress_cluster pg_stat_progress_copy
    pg_stat_progress_create_index pg_stat_progress_vacuum pg_stat_recovery_prefetch
    pg_stat_replication pg_stat_replication_slots pg_stat_slru pg_stat_ssl pg_stat_statements
    pg_stat_subscription pg_stat_subscription_stats pg_stat_sys_indexes pg_stat_sys_tables
    pg_stat_user_functions pg_stat_user_indexes pg_stat_user_tables pg_stat_wal
    pg_stat_wal_receiver pg_stat_xact_all_tables pg_stat_xact_sys_tables
    pg_stat_xact_user_functions pg_stat_xact_user_tables pg_statio_all_indexes
    pg_statio_all_sequences pg_statio_all_tables pg_statio_sys_indexes pg_statio_sys_sequences
    pg_statio_sys_tables pg_statio_user_indexes pg_statio_user_sequences pg_statio_user_tables
    pg_statistic pg_statistic_ext pg_statistic_ext_data pg_stats pg_stats_ext pg_stats_ext_exprs
    pg_subscription pg_subscription_rel pg_tables pg_tablespace pg_timezone_abbrevs
    pg_timezone_names pg_transform pg_trigger pg_ts_config pg_ts_config_map pg_ts_dict pg_ts_parser
    pg_ts_template pg_type pg_user pg_user_mapping pg_user_mappings pg_views pg_wait_events
    """
)

# With those of Redshift's that queries over its system tables use.
CHEAP_FUNCTIONS: Final = names(
    """
    abs acldefault aclexplode age array_agg array_append array_cat array_dims array_length
    array_lower array_ndims array_position array_positions array_prepend array_remove array_to_json
    array_to_string array_upper ascii avg bit_and bit_or bool_and bool_or btrim cardinality ceil
    ceiling char_length character_length charindex chr clock_timestamp col_description concat
    concat_ws convert_timezone count cume_dist current_database current_query current_schema
    current_schemas current_setting currval date date_part date_trunc dateadd datediff datepart
    decode dense_rank encode enum_range every extract first_value floor format format_type
    generate_subscripts getdatabaseencoding getdate host inet_client_addr inet_client_port
    inet_server_addr inet_server_port initcap int2 int4 int8 isnull json_agg json_build_array
    json_build_object json_object json_object_agg jsonb_agg jsonb_build_array jsonb_build_object
    jsonb_object_agg lag last_value lastval lead left len length listagg lower ltrim max md5 median
    min mod name now ntile nvl nvl2 obj_description octet_length oid oidvectortypes overlay
    parse_ident percent_rank percentile_cont percentile_disc pg_advisory_unlock
    pg_advisory_unlock_all pg_advisory_unlock_shared pg_backend_pid pg_blocking_pids
    pg_cancel_backend pg_char_to_encoding pg_client_encoding pg_column_is_updatable
    pg_conf_load_time pg_current_snapshot pg_current_wal_flush_lsn pg_current_wal_insert_lsn
    pg_current_wal_lsn pg_current_xact_id pg_current_xact_id_if_assigned pg_database_size
    pg_describe_object pg_encoding_max_length pg_encoding_to_char pg_export_snapshot pg_has_role
    pg_identify_object pg_index_column_has_property pg_index_has_property pg_indexam_has_property
    pg_indexes_size pg_is_in_recovery pg_is_other_temp_schema pg_last_wal_receive_lsn
    pg_last_query_id pg_last_wal_replay_lsn pg_last_xact_replay_timestamp pg_my_temp_schema
    pg_options_to_table
    pg_partition_ancestors pg_partition_root pg_partition_tree pg_postmaster_start_time
    pg_relation_filenode pg_relation_filepath pg_relation_is_publishable pg_relation_is_updatable
    pg_relation_size pg_safe_snapshot_blocking_pids pg_sequence_last_value pg_show_all_settings
    pg_size_pretty pg_table_size pg_tablespace_location pg_tablespace_size pg_terminate_backend
    pg_total_relation_size pg_typeof pg_wal_lsn_diff position power quote_ident quote_literal
    quote_nullable rank regclass regexp_match regexp_matches regexp_replace regexp_split_to_array
    replace right round row_number row_to_json rtrim set_config shobj_description sign split_part
    starts_with statement_timestamp stddev string_agg string_to_array strpos substr substring sum
    text timezone to_char to_json to_jsonb to_timestamp transaction_timestamp translate trunc
    txid_current unnest upper version
    """
)

SYNTAX_BEFORE_PARENTHESIS: Final = names(
    """
    all and any array as between bit both by case cast char character coalesce cube current_time
    current_timestamp decimal distinct else escape exists extract filter float for greatest
    grouping ilike in interval is leading least like localtime localtimestamp materialized not
    nullif numeric on operator or over overlaps overlay position rollup row rows sets some
    substring then time timestamp timestamptz to trailing trim using varchar varying when zone
    """
)
