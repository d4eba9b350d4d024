"""Loading the release that an MLflow alias points to, and reloading when the alias moves."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from twotower_core.errors import InputError, TwotowerError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.operations import SearchMode
from twotower_features.online.database import StoreDownError
from twotower_serving.index.folders import newest_snapshot
from twotower_serving.index.index import Index, open_index
from twotower_serving.index.pruning import prune_copies
from twotower_serving.index.snapshots import make_current
from twotower_serving.registry.promotion_history import promotions
from twotower_serving.registry.versions import CHAMPION, Registry
from twotower_serving.retrieval.online_features import OnlineFeatures
from twotower_serving.retrieval.responses import Degradation
from twotower_serving.retrieval.retriever import Retriever

_POLL_SECONDS = 2.0  # A poll competes with requests for the GIL, for some milliseconds.
_RETRY_SECONDS = 5.0  # For a release that would not load.

_log = logging.getLogger(__name__)


@contextmanager
def open_retriever(
    spec: Spec, settings: Settings, alias: str = CHAMPION, search: SearchMode | None = None
) -> Iterator[Retriever]:
    """The release that the alias points to now. It does not follow later moves."""
    registry = Registry(spec, settings)
    version = registry.resolve(alias)
    if version is None:
        raise InputError(_nothing_at(spec, alias))
    index = open_index(spec, settings, version, registry.load(version))
    with Retriever(spec, settings, index, search or spec.serving.search) as retriever:
        yield retriever


class ReleaseReloader:
    """Polls an alias. A new release or snapshot is prepared in full, then swapped in at once."""

    def __init__(self, spec: Spec, settings: Settings, alias: str, search: SearchMode) -> None:
        self.spec, self.settings, self.alias, self.search = spec, settings, alias, search
        self.features = OnlineFeatures(spec, settings)
        self.loaded: Retriever | None = None
        self.faults: list[Degradation] = []  # Why `loaded` may not be what the alias points to.
        self._registry = Registry(spec, settings)
        self._trouble = "The first release is loading."
        self._refused: tuple[str, float] = ("", 0.0)  # A version, and when to try it again.
        self._retired: Retriever | None = None
        self._stopping = threading.Event()

    def retriever(self) -> Retriever:
        """The loaded release's retriever. Get it once for a request, so as not to mix two."""
        if (loaded := self.loaded) is None:
            raise TwotowerError(self._trouble)
        return loaded

    @contextmanager
    def following(self, patience_seconds: float) -> Iterator[None]:
        """Poll in a thread. Entering waits for the first poll, up to a point."""
        polled = threading.Event()

        def follow() -> None:
            while not self._stopping.is_set():
                self.poll()
                polled.set()
                self._stopping.wait(_POLL_SECONDS)

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            polled.wait(patience_seconds)
            yield
        finally:
            self._stopping.set()
            thread.join(5)
            self.close()

    def poll(self) -> None:
        """Load what the alias points to. It never raises: what is loaded keeps serving."""
        if self._retired:  # Requests that began before the last swap have had time to end.
            self._retired.close()
            self._retired = None
            with suppress(OSError):
                self._prune_copies()
        self.features.closed()
        fault: Degradation = "mlflow"
        try:
            version = self._registry.resolve(self.alias)
            fault = "release"
            if version is None:
                raise TwotowerError(_nothing_at(self.spec, self.alias))
            if version == self._refused[0] and time.monotonic() < self._refused[1]:
                return
            self._follow(version)
        except Exception as error:
            if str(error) != self._trouble:
                _log.warning("%s", error, exc_info=not isinstance(error, TwotowerError))
            self._trouble, self.faults = str(error), [fault]
        else:
            self._trouble, self.faults = "", []

    def close(self) -> None:
        for retriever in (self._retired, self.loaded):
            if retriever:
                retriever.close()
        self.features.close()

    def _follow(self, version: str) -> None:
        wanted = version, newest_snapshot(self.spec, self.settings, version)
        if self.loaded and (self.loaded.index.version, self.loaded.index.snapshot.name) == wanted:
            return
        try:
            retriever = self._prepare(version)
        except Exception:
            self._refused = version, time.monotonic() + _RETRY_SECONDS
            raise
        self._retired, self.loaded = self.loaded, retriever
        _log.info("Serving release %s.", version, extra={"index": retriever.index.name})
        if self.alias == CHAMPION and not self.settings.storage_uri:  # Or else the next run does.
            make_current(self.spec, self.settings, retriever.index.snapshot.name)
            with promotions(self._registry):  # Notes a move that was made in MLflow itself.
                pass

    def _prune_copies(self) -> None:
        """Keep a replica's home from growing. Without a storage, the pipeline does that."""
        if self.settings.storage_uri and self.loaded:
            prune_copies(self.spec, self.settings)
            self._registry.prune_copies({self.loaded.index.version})

    def _prepare(self, version: str) -> Retriever:
        index = open_index(self.spec, self.settings, version, self._registry.load(version))
        if self.loaded and self._would_lose_features(self.loaded.index, index):
            raise TwotowerError(
                f"Version {version} has another signature, and its features are not stored yet. "
                "Run `twotower refresh`."
            )
        retriever = Retriever(self.spec, self.settings, index, self.search, self.features)
        try:
            retriever.warm_up()
        except Exception:
            retriever.close()
            raise
        return retriever

    def _would_lose_features(self, old: Index, new: Index) -> bool:
        try:
            serves = self.features.users.serves
            return not serves(new.release.signature) and serves(old.release.signature)
        except StoreDownError:
            return False


def _nothing_at(spec: Spec, alias: str) -> str:
    remedy = "Run `twotower run` first." if alias == CHAMPION else "Set it in MLflow."
    return f"No version of `{spec.name}` has the alias `{alias}`. {remedy}"
