from tests.features.shop import settings, shop, unregistered  # noqa: F401
from tests.s3 import bucket  # noqa: F401
from tests.services import redis_url  # noqa: F401
