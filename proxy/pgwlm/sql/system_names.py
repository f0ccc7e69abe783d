"""The names that clients may use without a schema, as on Redshift. They live in schema `wlm`."""

from typing import Final

SCHEMA: Final = "wlm"
OCIENT_TABLE: Final = ("sys", "service_classes")

SYSTEM_TABLES: Final = frozenset(
    (
        "service_classes",
        "stl_alert_event_log",
        "stl_ddltext",
        "stl_error",
        "stl_query",
        "stl_query_metrics",
        "stl_querytext",
        "stl_scan",
        "stl_utilitytext",
        "stl_wlm_error",
        "stl_wlm_query",
        "stl_wlm_rule_action",
        "stv_exec_state",
        "stv_inflight",
        "stv_query_metrics",
        "stv_recents",
        "stv_wlm_classification_config",
        "stv_wlm_qmr_config",
        "stv_wlm_query_queue_state",
        "stv_wlm_query_state",
        "stv_wlm_query_task_state",
        "stv_wlm_service_class_config",
        "stv_wlm_service_class_state",
        "svl_qlog",
        "svl_query_metrics",
        "svl_query_metrics_summary",
        "svl_query_queue_info",
        "svl_query_report",
        "svl_query_summary",
        "svl_statementtext",
        "svv_wlm_fingerprint_totals",
        "svv_wlm_budgets",
        "svv_wlm_history_gaps",
        "svv_wlm_query_causes",
        "svv_wlm_query_history",
        "svv_wlm_queue",
        "sys_query_detail",
        "sys_query_history",
        "sys_query_text",
    )
)

SYSTEM_FUNCTIONS: Final = frozenset(
    ("change_query_priority", "change_session_priority", "change_user_priority")
)
