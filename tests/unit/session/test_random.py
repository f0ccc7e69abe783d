import random

import pytest

from tests.unit.random_conversation import converse


@pytest.mark.parametrize("first_seed", range(0, 250, 50))
def test_random_conversations_get_the_answers_of_a_direct_connection(first_seed):
    for seed in range(first_seed, first_seed + 50):
        converse(random.Random(seed).randbytes(400))
