//! Namespaces within the sandbox, as bubblewrap and util-linux make them.

use crate::harness::*;

const BUBBLEWRAP: &str = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp";

test!(bubblewrap_unshares_everything, ignore = "needs bubblewrap", |scene| {
    let script = format!(
        "echo outer >/tmp/file; readlink /proc/self/ns/* >outer
        {BUBBLEWRAP} --hostname inner --ro-bind outer /tmp/outer sh -ec '
            echo $$ $(id -u) $(uname -n) /proc/[0-9]* $(ls /tmp)
            readlink /proc/self/ns/* | grep -Ff /tmp/outer || echo all new
            touch /etc/file 2>&1 | grep -o Read-only'
        test $(uname -n) != inner; cat /tmp/file"
    );
    assert_eq!(
        scene.shell(&script),
        format!("2 {} inner /proc/1 /proc/2 outer\nall new\nRead-only\nouter", scene.uid)
    );
});

test!(unshare_makes_a_root_with_its_own_init, |scene| {
    scene.write("file", "");
    let script = "unshare -Urpf --mount-proc sh -ec '
        echo $$ $PPID $(id -u) $(stat -c %u:%g file) $(cat /proc/self/uid_map) /proc/[0-9]*
        kill -KILL 1; sleep 1000 &'
        grep -l '^sleep' /proc/[0-9]*/cmdline || echo none left";
    assert_eq!(scene.shell(script), format!("1 0 0 0:0 0 {} 1 /proc/1\nnone left", scene.uid));
});

test!(nsenter_joins_a_running_namespace, |scene| {
    let script = "mkfifo /tmp/up
        unshare -Urupf --mount-proc --kill-child sh -c 'hostname joined; echo >/tmp/up; exec sleep 1000' &
        read _ </tmp/up; init=$(cat /proc/$!/task/$!/children)
        nsenter --preserve-credentials -U -u -p -m -t $init sh -c 'echo $(uname -n) $PPID $(id -u) /proc/[0-9]*' |
            cut -d' ' -f1-4
        kill -KILL $!";
    assert_eq!(scene.shell(script), "joined 0 0 /proc/1");
});

test!(a_user_namespace_gains_nothing_over_its_parent, |scene| {
    let script = "mkdir /tmp/locked /tmp/copy
        unshare -Urm sh -ec 'mount -t tmpfs -o ro,nosuid none /tmp/locked; mount --bind /dev/null /proc/uptime
            exec unshare -Urm sh /dev/fd/3' 3<<'END'
        refused() { if \"$@\" 2>/dev/null; then echo allowed: \"$@\"; fi; }
        refused mount -o remount,bind,rw /tmp/locked
        refused mount -o remount,rw /tmp/locked
        refused umount -l /tmp/locked
        refused mount --bind /tmp /tmp/copy
        refused hostname taken
        refused mknod /tmp/null c 1 3
        refused chown 1 /tmp/locked/..
        refused mount -t proc proc /proc
        refused unshare -pf --mount-proc true
        refused cat /proc/$PPID/environ
        mount --rbind /tmp /tmp/copy && echo done\nEND";
    assert_eq!(scene.shell(script), "done");
});

test!(ids_are_translated_on_sockets_and_in_signals, |scene| {
    let script = "import ctypes, os, signal, socket, struct
ours, theirs = socket.socketpair()
ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
assert ctypes.CDLL(None).unshare(0x30000000) == 0
if not (child := os.fork()):
    info = signal.sigwaitinfo([signal.SIGUSR1])
    peer = struct.unpack('3i', theirs.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    os._exit(theirs.send(str([os.getpid(), info.si_pid, info.si_uid, *peer]).encode()))
os.kill(child, signal.SIGUSR1)
text, [(_, _, sender)], _, _ = ours.recvmsg(99, 99)
print(text.decode(), struct.unpack('3i', sender)[0] == child == os.wait()[0])";
    assert_eq!(scene.python(script), "[1, 0, 65534, 0, 65534, 65534] True");
});

test!(nesting_is_bounded, |scene| {
    let script = "import ctypes, errno, os
libc, depth, ids = ctypes.CDLL(None, use_errno=True), 0, (os.getuid(), os.getgid())
while libc.unshare(0x10000000) == 0:
    for name, text in ('setgroups', 'deny'), ('uid_map', f'7 {ids[0]} 1'), ('gid_map', f'7 {ids[1]} 1'):
        with open('/proc/self/' + name, 'w') as file: file.write(text)
    depth, ids = depth + 1, (7, 7)
print(depth, errno.errorcode[ctypes.get_errno()])";
    assert_eq!(scene.python(script), "33 ENOSPC");
});

seccomp_test!(only_the_guests_root_can_clear_a_shares_nosuid_and_none_its_ro, |scene| {
    scene.make_directory("data");
    let script =
        "mkdir /tmp/a; mount --bind /data /tmp/a; try() { \"$@\" 2>/dev/null && echo done || echo refused; }
        try unshare -Urm mount -o remount,bind,ro,suid /tmp/a
        try mount -o remount,bind,ro,suid /tmp/a; try mount -o remount,bind,rw /tmp/a";
    let outcome = scene.run(&["do", "--user", "0", "--ro", "data:/data", "sh", "-ec", script]);
    assert_eq!(outcome.output(), "refused\ndone\nrefused");
});
