"""Looking at a test's workflows as the commands do."""

from temporal_threads.observe.collect.queries import RunQuerier
from temporal_threads.observe.collect.tree import thread_tree, walk
from tests.support import until

HOSTILE = "</script><img src=x onerror=window.hacked=1>`[a](b)`\x1b[2J\n**c**"


async def tree_of(handle, client, querier=None, **options):
    return await thread_tree(querier or RunQuerier(client, 60), await handle.describe(), **options)


async def tree_when(handle, client, ready, **options):
    """The first tree for which ``ready(root)`` holds."""

    async def look():
        tree = await tree_of(handle, client, **options)
        return tree if ready(tree.root) else None

    return await until(look)


def by_name(root):
    return {thread.name: thread for thread in walk(root)}


def waits(thread):
    return [wait.what for wait in thread.waits]
