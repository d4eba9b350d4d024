from twotower_features.offline import OfflineTable
from twotower_features.online.sqlite import SqliteDatabase


class FailingDisk:
    """Fails the write, online or offline, at which `writes_left` reaches zero."""

    def __init__(self, monkeypatch):
        self.writes_left = -1
        monkeypatch.setattr(SqliteDatabase, "_change", self._failing(SqliteDatabase._change))
        monkeypatch.setattr(OfflineTable, "_save", self._failing(OfflineTable._save))

    def _failing(self, write):
        def attempt(*arguments):
            self.writes_left -= 1
            if self.writes_left == 0:
                raise OSError("No space left on device")
            write(*arguments)

        return attempt
