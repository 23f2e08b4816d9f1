//! Programs that check their own expectations, on the host's Linux and then as guests.

use crate::harness::*;

fn passes_on_both(scene: &Scene, source: &str) {
    scene.write("check.h", include_str!("../guests/check.h"));
    scene.write("guest.c", source);
    scene.build("guest", "-pthread guest.c", &[&scene.workspace]);
    assert_eq!(scene.host_shell("./guest").output(), "ok");
    assert_eq!(scene.shell("./guest"), "ok");
}

test!(interprocess_communication, |scene| passes_on_both(scene, include_str!("../guests/ipc.c")));

test!(signals_from_files_and_use_of_memory, |scene| passes_on_both(
    scene,
    include_str!("../guests/resources.c")
));

/// Prints each event on the working directory and on `file`, until one names `end`.
const WATCHER: &str = "
import ctypes, os, struct
libc = ctypes.CDLL(None)
queue, name = libc.inotify_init(), b''
for path in b'.', b'file': libc.inotify_add_watch(queue, path, 0xfca)
os.mkdir('own'); os.rename('own', 'moved'); open('file', 'a').close()
print('ready', flush=True)
while name != b'end':
    events = os.read(queue, 4096)
    while events and name != b'end':
        watch, mask, _, size = struct.unpack_from('iIII', events)
        name, events = events[16:16 + size].rstrip(bytes(1)), events[16 + size:]
        print(watch, hex(mask), name.decode())
";

test!(inotify_tells_once_of_changes_by_guests_and_by_the_host, |scene| {
    let [linux, guest] = [scene.host("python3"), scene.cloison(&["do", "python3"])].map(|mut command| {
        scene.host_shell("rm -rf moved end; touch file").output();
        let mut watcher = Running::start(command.args(["-c", WATCHER]));
        assert_eq!(watcher.line(), "ready");
        scene.host_shell("echo >new; mv new other; rm other; echo >>file; mkdir end").output();
        watcher.finish().output()
    });
    assert_eq!(guest, linux);
});

test!(a_tmpfs_can_be_resized_and_limits_can_be_set, |scene| {
    let script = "fails() { if \"$@\"; then exit 1; fi; }
        mount -t tmpfs -o size=8k none /run; fails head -c 12k /dev/zero >/run/file
        mount -o remount,size=16k /run; head -c 12k /dev/zero >/run/file; fails mount -o remount,size=8k /run
        echo 1 >/proc/sys/kernel/msgmni; ipcmk -Q >/dev/null; fails ipcmk -Q; wc -l </proc/sysvipc/msg";
    assert_eq!(scene.run(&["do", "--user", "0", "unshare", "-Urmi", "sh", "-ec", script]).output(), "2");
});
