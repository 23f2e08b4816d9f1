"""compare.py OURS DOCKERS AGAIN: compares the trees of three images, each a tar from `docker export`.

It prints a line for each file in which cloison's build differs from Docker's. A file whose contents also differ between
Docker's two builds is marked `unstable`, and all but its contents must still be equal.
"""

import hashlib
import sys
import tarfile


def read(path):
    files, names = {}, {}
    with tarfile.open(path) as tar:
        for it in tar:
            if it.islnk():
                files[it.name] = files[it.linkname]
                names[it.linkname].append(it.name)
                continue
            names[it.name] = [it.name]
            xattrs = {key: value for key, value in it.pax_headers.items() if "xattr" in key}
            digest = hashlib.sha256(tar.extractfile(it).read()).hexdigest() if it.isreg() else None
            files[it.name] = (it.type, oct(it.mode), it.uid, it.gid, it.linkname, it.devmajor, it.devminor, xattrs, names[it.name]), digest
    return files


ours, dockers, again = map(read, sys.argv[1:])
assert len(dockers) > 1000
for name in sorted(ours.keys() | dockers.keys()):
    mine, theirs, second = (tree.get(name, (None, None)) for tree in (ours, dockers, again))
    if mine[0] != theirs[0]:
        print(f"differs {name}: {mine[0]}, and Docker's is {theirs[0]}")
    elif theirs[1] != second[1]:
        print("unstable", name)
    elif mine[1] != theirs[1]:
        print(f"differs {name}: contents")
