from tests.docs.fixtures_shards import prepare

__all__ = ["prepare"]
