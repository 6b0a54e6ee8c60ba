"""docs/tutorials/reinforcement-learning.md works as it is written."""

import pytest

from testkit import models
from tests.e2e.support.pages import Host, Page
from tests.e2e.tutorials.test_tutorials import (
    PROMPT,
    assert_reply_is_right,
    cached_tokens,
    wait_for_saves,
)


def test_a_pause_keeps_the_pool_and_an_update_starts_it_anew(rig, gqa):
    page, host = Page("reinforcement-learning.md"), Host(rig, gqa.model)
    trained = rig.plain(models.model("gqa", seed=1))
    (host.home / "step-1").symlink_to(trained.model)
    old, new = (plain.complete(PROMPT, 8).logprobs for plain in (gqa, trained))
    assert old != pytest.approx(new, abs=0.01)

    page.serve(host, 8000)
    assert cached_tokens(page.run(host)) == 0
    wait_for_saves(host, "localhost:8000")
    pause_and_send = page.blocks[0][0]
    assert cached_tokens(page.run(host)) == 896
    assert_reply_is_right(host, gqa)

    assert cached_tokens(page.run(host)) == 0
    assert_reply_is_right(host, trained)
    assert cached_tokens(host.run(pause_and_send).stdout) == 896  # a pause waits for the saves
    assert_reply_is_right(host, trained)
    assert not page.blocks
