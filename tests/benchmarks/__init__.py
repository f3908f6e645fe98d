"""``make bench``. Each ``bench_*`` module has an ``async def main()`` that prints its figures."""
