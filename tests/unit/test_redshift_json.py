"""A `wlm_json_configuration`, in the shapes that AWS's tools and people give it."""

import json

import pytest

from tests.unit.policies import policy, refusal

LONG = {"metric_name": "query_execution_time", "operator": ">", "value": 90}
RULE = {"rule_name": "slow", "predicate": [LONG], "action": "abort"}
FINANCE = {
    "user_group": ["finance"],
    "user_group_wild_card": 1,
    "query_concurrency": 3,
    "max_execution_time": 45000,
    "priority": "high",
    "rules": [RULE],
}
REST = {"query_concurrency": 6}
LANE = {"short_query_queue": True, "max_execution_time": 4000}
DOCUMENT = [FINANCE, REST, LANE]
TEXT = json.dumps(DOCUMENT, indent=2)
PARAMETER = {"ParameterName": "wlm_json_configuration", "ParameterValue": TEXT}

TOML = """
short_query_queue = true
short_query_max_time = "4s"

[[queue]]
user_group = ["finance"]
user_group_wild_card = true
query_concurrency = 3
max_execution_time = "45s"
priority = "high"
rules = [{ rule_name = "slow", predicate = ["query_execution_time > 1.5min"], action = "abort" }]

[[queue]]
query_concurrency = 6
"""


def finance(**changes):
    return [FINANCE | changes, REST, LANE]


def test_the_document_is_read_in_redshifts_units_and_names():
    read = policy(DOCUMENT)
    assert [
        (queue.name, queue.query_concurrency, queue.max_execution_time, queue.priority)
        for queue in read.queues
    ] == [("Queue 1", 3, 45, 2), ("Default queue", 6, 0, 1)]
    assert (read.short_query_queue, read.short_query_max_time, read.warnings) == (True, 4, ())


SHAPES = {
    "toml": TOML,
    "toml from windows": ("\ufeff" + TOML.replace("\n", "\r\n")).encode(),
    "cli parameters": [PARAMETER | {"ApplyType": "dynamic"}],
    "one parameter": PARAMETER,
    "parameter dump": {"Parameters": [{"ParameterName": "datestyle"}, PARAMETER]},
    "serverless": [{"parameterKey": "wlm_json_configuration", "parameterValue": TEXT}],
    "parameter not escaped": PARAMETER | {"ParameterValue": DOCUMENT},
    "lane first": [LANE, FINANCE, REST],
    "flag element": [FINANCE, REST, {"auto_wlm": False}, LANE],
    "flags in the lane": [FINANCE, REST, LANE | {"auto_wlm": False, "concurrency_scaling": "off"}],
    "bare group": finance(user_group="finance"),
    "empty lists": finance(query_group=[], user_role=[""], query_group_wild_card=0, name=None),
    "quoted numbers": finance(query_concurrency="3", user_group_wild_card="1"),
    "numbers with points": finance(query_concurrency=3.0, user_group_wild_card=1.0),
    "capitals": finance(priority="High", Queue_Type="MANUAL", rules=[RULE | {"action": "Abort"}]),
    "string predicate": finance(rules=[RULE | {"predicate": "query_execution_time > 90"}]),
    "quoted limit": finance(rules=[RULE | {"predicate": LONG | {"value": "90"}, "value": ""}]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_policy(shape):
    assert policy(SHAPES[shape]) == policy(DOCUMENT)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("WLM.JSON", ("\ufeff" + TEXT.replace("\n", "\r\n")).encode()),
        ("powershell.json", TEXT.encode("utf-16")),
        ("no-extension", TEXT.encode()),
        ("no-extension-with-bom", TEXT.encode("utf-8-sig")),
        ("one-string.json", json.dumps(TEXT).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_way_of_saving_gives_the_same_policy(name, saved):
    assert policy(saved, name=name) == policy(DOCUMENT)


@pytest.mark.parametrize("document", [{"auto_wlm": True}, [{"auto_wlm": True}]])
def test_the_factory_default_is_one_automatic_queue(document):
    assert [(queue.name, queue.auto) for queue in policy(document).queues] == [
        ("Default queue", True)
    ]


def test_auto_wlm_on_one_queue_covers_the_others():
    read = policy([{"user_group": ["a"]}, {"auto_wlm": True, "priority": "low"}])
    assert [(queue.auto, queue.priority) for queue in read.queues] == [(True, 1), (True, 0.5)]


def test_the_scaling_limit_is_taken_from_the_parameter_group():
    limit = {"ParameterName": "max_concurrency_scaling_clusters", "ParameterValue": "3"}
    assert policy([limit, PARAMETER]).max_concurrency_scaling_clusters == 3


@pytest.mark.parametrize(("queues", "count"), [(None, 1), (TEXT, 2), (json.dumps([FINANCE]), 2)])
def test_serverless_limits_bind_every_queue(queues, count):
    given = {
        "wlm_json_configuration": queues,
        "max_query_execution_time": "14400",
        "MAX_SCAN_ROW_COUNT": 10**12,
        "max_query_queue_time": "0",
        "auto_mv": "true",
    }
    parameters = [{"parameterKey": key, "parameterValue": given[key]} for key in given]
    read = policy({"configParameters": parameters})
    assert (len(read.queues), read.warnings) == (count, ())
    for queue in read.queues:
        rules = [(r.action, r.predicate[0].metric_name, r.predicate[0].value) for r in queue.rules]
        assert rules[-2:] == [
            ("abort", "query_execution_time", 14400),
            ("abort", "scan_row_count", 10**12),
        ]
    assert len(read.queues[0].rules) == 2 + bool(queues)


@pytest.mark.parametrize(
    ("document", "slots", "said"),
    [
        ([FINANCE], [3, 5], "a default queue is added"),
        ([{"user_role": ["a"]}], [None, None], "a default queue is added"),
        ([FINANCE, REST | {"rules": [RULE]}], [3, 6], "2 queues have a rule named 'slow'"),
        ([FINANCE, {"auto_wlm": True, "name": "rest"}], [3, None], "are mixed"),
        ([REST | {"short_query_queue": True}], [6], "an element of its own"),
        ([{"auto_wlm": True, "max_execution_time": 9000}], [None], "though Redshift ignores"),
        ([REST, LANE | {"concurrency_scaling": "auto"}], [6], "set it on a queue"),
    ],
)
def test_an_oddity_with_one_reading_loads_with_a_warning(document, slots, said):
    read = policy(document)
    (warning,) = read.warnings
    assert [queue.query_concurrency for queue in read.queues] == slots
    assert said in warning


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[{"user_groups": ["a"]}]', "queue 1: unknown key 'user_groups'; did you mean 'user_gr"),
        ('[{"short_query_queue": true, "max_execution_tim": 1}]', "mean 'max_execution_time'?"),
        ('[{"name": "a"\n"b"}]', "line 2, column 1"),
        ('[{"name": "a", "name": "b"}]', "'name' is given twice"),
        ('[{"name": "a", "Name": "b"}]', "'name' is given twice"),
        ("[5]", "element 1: expected a table"),
        ('[{"ParameterName": "datestyle"}]', "named wlm_json_configuration"),
        (json.dumps(PARAMETER | {"ParameterValue": "[{"}), "string is not valid JSON"),
        ('[{"parameterKey": "max_query_cpu_time", "parameterValue": "x"}]', "max_query_cpu_time: "),
        ("", "not valid JSON"),
    ],
)
def test_a_bad_document_is_refused_with_its_place(text, said):
    assert said in refusal(text, name="wlm.json")
