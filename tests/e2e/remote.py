"""A FUSE file system that acts as NFS does: an open sees the latest contents, and a close can report a full disk.

Usage: remote.py BACKING MOUNT_POINT
"""

import errno
import os
import sys

from fusepy import FUSE, FuseOSError, Operations


class Remote(Operations):
    def __init__(self, backing):
        self.backing, self.opened = backing, []

    def getattr(self, path, fh=None):
        status = os.lstat(self.backing + path)
        return {key: getattr(status, key) for key in ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid")}

    def open(self, path, flags):
        with open(self.backing + path, "rb") as file:
            self.opened.append(file.read())
        return len(self.opened)

    def read(self, path, size, offset, fh):
        return self.opened[fh - 1][offset : offset + size]

    def write(self, path, data, offset, fh):
        return len(data)

    def flush(self, path, fh):
        if path == "/full":
            raise FuseOSError(errno.EDQUOT)


FUSE(Remote(sys.argv[1]), sys.argv[2], foreground=True, nothreads=True, direct_io=True, allow_other=True)
