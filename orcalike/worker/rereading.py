"""Reads data creators again, without training, to see if they still give the same rows."""

import functools

from orcalike.data.batches.creator_feed import CreatorReader
from orcalike.data.batches.readings import Reading, Rows, compare
from orcalike.data.batches.steps import Feed
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.messages import Reread
from orcalike.worker.replica import Replica


def reread(task: Reread, replica: Replica, driver: CoordinatorClient) -> dict[str, Rows]:
    def read_again(feed: Feed, then: Reading) -> Reading:
        reader = replica.open(feed, then["first_pass"])
        assert isinstance(reader, CreatorReader)
        return reader.read_as_far_as(then, driver.check_wanted)

    return {
        argument: compare(then, functools.partial(read_again, task.feeds[argument], then))
        for argument, then in task.readings.items()
    }
