//! No change goes through a hard link to a file outside the writable directories.

use crate::harness::*;
use crate::review_fidelity::{READ_FILES, READERS};
use std::os::unix::process::CommandExt;

const STORE: &str = "cd ../store; stat -c '%n %a %Y %s' *; cat $(find . -type f | sort)
    python3 -c 'import os; print([os.listxattr(it, follow_symlinks=False) for it in os.listdir()])'";

seccomp_test!(each_change_goes_to_a_copy, |scene| {
    scene.write("changes.py", r#"
import mmap, os
open("append", "a").write("new")
open("replace", "w").write("new")
os.truncate("truncate", 1)
os.chmod("chmod", 0o700)
os.fchmod(os.open("fchmod", 0), 0o700)
os.utime("utime", (1, 1))
os.utime("symlink", (1, 1), follow_symlinks=False)
os.setxattr("xattr", "user.a", b"1")
os.posix_fallocate(os.open("allocate", 1), 0, 9)
mmap.mmap(os.open("map", 2), 0)[:3] = b"new"
open(f"/proc/self/fd/{os.open('reopen', 0)}", "w").write("new")
os.rename("rename", "d/renamed"); os.rename("d", "e"); open("e/renamed", "w").write("new")
os.link("link", "linked"); open("linked", "w").write("new")
open("pair", "w").write("new")
for name in sorted(set(os.listdir()) - {"changes.py", "e", "symlink", "unlink"}) + ["e/renamed", "e/pair"]:
    print(name, oct(os.stat(name).st_mode), os.stat(name).st_mtime == 1, os.listxattr(name), open(name, "rb").read())
"#);
    let files = "umask 22; mkdir d; echo old | tee append replace truncate chmod fchmod utime xattr allocate map reopen rename link \
        pair unlink; ln pair d/pair; ln -s append symlink";
    let linux = scene.host_shell(&format!(
        "cp -a . ../direct; cd ../direct; {files} >/dev/null; python3 changes.py >/dev/null"
    ));
    linux.output();
    let share = "rm -rf ../store; mkdir ../store; ln -P $(ls | grep -vx -e d -e changes.py) ../store";
    let state = "find . -printf '%p %m %n\\n' -type f -exec cksum {} + | sort";
    let linux = scene.host_shell(&format!("cd ../direct; {state}")).output();
    for flags in ["", "--writable-git", "--ro ../store", "--review --name r"] {
        scene.host_shell(&format!("rm -rf $(ls | grep -vx changes.py); {files}; {share}")).output();
        let before = scene.host_shell(STORE).output();
        let seen = scene.host_shell(&format!("cloison do {flags} python3 changes.py")).output();
        assert!(
            seen.contains("e/pair 0o100644 False [] b'new'") && seen.contains("utime 0o100644 True"),
            "{seen}"
        );
        scene.host_shell(if flags.contains("review") { "cloison apply r" } else { "" }).output();
        assert_eq!(scene.host_shell(STORE).output(), before, "{flags}");
        assert_eq!(scene.host_shell(&format!("rm -r ../store; {state}")).output(), linux, "{flags}");
    }
});

seccomp_test!(a_file_that_has_lost_its_name_inside_cannot_be_changed, |scene| {
    scene.host_shell("mkdir ../store; echo old >f; ln f ../store").output();
    let before = scene.host_shell(STORE).output();
    let script = "exec 3<f; rm f; ! (echo new >/proc/self/fd/3) && ! chmod 700 /proc/self/fd/3 && cat <&3";
    assert_eq!(scene.run(&["do", "--writable-git", "sh", "-c", script]).output(), "old");
    assert_eq!(scene.host_shell(STORE).output(), before);
});

seccomp_test!(links_that_are_all_inside_stay_links, |scene| {
    scene.host_shell("mkdir d ro ../other; echo old | tee a b c; ln a d/a; ln b ../other; ln c ro").output();
    let inodes = scene.host_shell("stat -c %i a b").output();
    let script = "echo new | tee a b c >/dev/null; mv d e; ln a f; echo 1 >>f; echo own >g; ln g e/g; echo 2 >>g; cat e/a e/g";
    let flags = ["do", "--rw", "../other", "--ro", "ro", "--rw", "../other:/again", "sh", "-ec", script];
    assert_eq!(scene.run(&flags).output(), "new\n1\nown\n2");
    assert_eq!(
        scene.host_shell("stat -c %i a b; cat ../other/b c ro/c").output(),
        format!("{inodes}\nnew\nnew\nold")
    );
    let alone = scene.run(&["do", "--workspace", "e", "--rw", "b:/b", "sh", "-c", "echo x >/b"]);
    assert!(alone.stderr.contains("it has a hard link outside") && scene.read("b") == "new\n", "{alone:#?}");
});

seccomp_test!(a_link_that_the_host_makes_during_the_run_is_spared, |scene| {
    scene.host_shell("echo old | tee a b; ln a a2; ln b ../b").output();
    let mut guest = scene.start_shell();
    assert_eq!(guest.ask("echo 1 | tee a b"), "1");
    scene.host_shell("ln a ../a; ln ../b c").output();
    assert_eq!(guest.ask("echo 2 >a; cat a2 b c"), "2 1 old");
    assert_eq!(guest.ask("echo 3 >c; cat b c"), "1 3");
    assert_eq!(scene.host_shell("cat ../a ../b").output(), "1\nold");
});

test!(descriptors_and_mappings_follow_the_copy, |scene| {
    scene.write("readers.py", READERS);
    scene.host_shell(&format!("umask 22; {READ_FILES}; cp -a . ../direct; cp -al . ../store")).output();
    let before = scene.host_shell(&format!("({STORE}) | cksum")).output();
    assert_eq!(
        scene.shell("python3 readers.py"),
        scene.host_shell("cd ../direct; python3 readers.py").output()
    );
    assert_eq!(scene.host_shell(&format!("({STORE}) | cksum")).output(), before);
});

test!(a_copy_lets_nobody_new_in, |scene| {
    // The caller is in the first group but not in the second. Only root can arrange that.
    let is_root = rustix::process::geteuid().is_root();
    let (own, other) = if is_root { (34567, 34568) } else { (scene.gid, scene.gid) };
    // In an ordinary user's test, no other user has an id.
    let reader = if is_root { 4321 } else { scene.uid };
    let acl =
        format!("struct.pack('<I' + 'HHI' * 5, 2, 1, 6, 0, 2, 4, {reader}, 4, 0, 0, 16, 4, 0, 32, 0, 0)");
    let gid = scene.gid;
    let make = format!(
        "import os, struct
for name, group in ('acl', {own}), ('group', {own}), ('moved', {own}), ('other', {other}), ('plain', {gid}):
    open(name, 'w'); os.chown(name, {}, group); os.chmod(name, 0o640); os.link(name, '../store/' + name)
for name in 'z', 'z/tree', 'z/tree/in': os.mkdir(name); os.chown(name, os.stat('acl').st_uid, {other}); os.chmod(name, 0o750)
os.mkdir('empty'); os.chown('empty', os.stat('acl').st_uid, {gid}); os.chmod('empty', 0o750)
for name in 'acl', 'moved': os.setxattr(name, 'system.posix_acl_access', {acl})
os.setxattr('.', 'system.posix_acl_default', {acl})",
        scene.uid
    );
    let script =
        "echo new | tee -a acl group other moved; mv moved there; mv plain x; mv empty y; mv z/tree z/wood";
    let show = "import os
for name in sorted(os.listdir()) + ['z/wood', 'z/wood/in']: print(name, oct(os.stat(name).st_mode)[-3:], os.stat(name).st_gid, len(os.listxattr(name)))";
    for flags in ["", "--review --name r"] {
        scene.host_shell("rm -rf * ../store; mkdir ../store").output();
        let clear = "import os\nfor it in os.listxattr('.'): os.removexattr('.', it)\n";
        run(scene
            .host("python3")
            .uid(rustix::process::geteuid().as_raw())
            .args(["-c", &format!("{clear}{make}")]))
        .output();
        let cloison = format!("'{}' --root ../state --platform {}", scene.binary.display(), scene.platform);
        let apply = if flags.is_empty() { String::new() } else { format!("{cloison} apply r") };
        let both = format!("{cloison} do {flags} sh -ec '{script}'; {apply}");
        let mut command = scene.host(if is_root { "setpriv" } else { "env" });
        if is_root {
            command.uid(0).arg(format!("--reuid={}", scene.uid)).arg(format!("--groups={own}"));
        }
        run(command.args(["sh", "-ec", &both])).output();
        let lost =
            if is_root && scene.uid != 0 { format!("600 {}", scene.gid) } else { format!("640 {other}") };
        let is_narrowed = is_root && scene.uid != 0 && !flags.is_empty();
        let moved = if is_narrowed { format!("700 {}", scene.gid) } else { format!("750 {other}") };
        assert_eq!(
            run(scene.host("python3").args(["-c", show])).output(),
            format!(
                "acl 640 {own} 1\ngroup 640 {own} 0\nother {lost} 0\nthere 640 {own} 1\nx 640 {gid} 0\ny 750 {gid} 0\nz 750 {other} 0\nz/wood {moved} 0\nz/wood/in {moved} 0"
            ),
            "{flags}"
        );
    }
});
