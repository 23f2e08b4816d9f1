//! The changes in the root's layer, as an OCI layer.

use super::*;
use cloison::client::protocol::{FileRoot, NewMount};
use std::io::{Read, Write};

/// A root with links to the host's programs, which are shared at /usr, and a few files to change.
fn start_in_root(launcher: &Launcher) -> Client {
    let script = "umask 022; mkdir -p ../root; cd ../root; for it in bin lib lib64; do ln -sfn usr/$it $it; done
        mkdir -p d/gone/deep d/moved/inner d/replaced d/same
        for it in gone/deep/f moved/inner/f replaced/old same/f same/g mode removed one; do echo $it >d/$it; done
        ln -f d/one d/same/two";
    assert!(std::process::Command::new("sh").args(["-ec", script]).status().unwrap().success());
    let (rootfs, ro) =
        (Some("../root".into()), vec![cloison::policy::values::Share::parse("/usr:/usr".into()).unwrap()]);
    launcher.start(&Policy { rootfs, ro, user: Some((0, 0).into()), ..Policy::default() }).unwrap()
}

/// Each entry's name, and then its link's target or its contents.
fn listing(stream: impl Read) -> Vec<String> {
    let describe = |entry: std::io::Result<tar::Entry<_>>| {
        let entry = entry.unwrap();
        let (path, link) = (entry.path().unwrap().display().to_string(), entry.link_name().unwrap());
        let detail = link.map(|target| format!("-> {}", target.display()));
        format!("{path} {}", detail.unwrap_or_else(|| read_to_string(entry).unwrap())).trim_end().into()
    };
    tar::Archive::new(stream).entries().unwrap().map(describe).collect()
}

fn changes(sandbox: &Client) -> Vec<String> {
    listing(sandbox.files().changes("/").unwrap())
}

seccomp_library_test!(a_layer_has_what_a_guest_changed_and_nothing_else, |launcher| {
    let sandbox = start_in_root(launcher);
    shell(&sandbox, "cat /d/same/f /etc/passwd; ls -R /d; echo >/tmp/elsewhere");
    assert_eq!(changes(&sandbox), [""; 0]);
    shell(
        &sandbox,
        "cd /d; rm -r gone removed replaced; mv moved there; mkdir replaced; echo new >replaced/new; chmod 600 mode
        echo more >>one; ln -s one link; ln same/g g; touch brief; rm brief; mkfifo fifo; echo own >/etc/own
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"socket\")'",
    );
    let expected = [
        "d/",
        "d/fifo",
        "d/g same/g",
        "d/.wh.gone",
        "d/link -> one",
        "d/mode mode",
        "d/.wh.moved",
        "d/one one\nmore",
        "d/.wh.removed",
        "d/replaced/",
        "d/replaced/new new",
        "d/replaced/.wh.old",
        "d/same/",
        "d/same/g -> d/g",
        "d/same/two -> d/one",
        "d/there/",
        "d/there/inner/",
        "d/there/inner/f moved/inner/f",
        "etc/",
        "etc/own own",
    ];
    assert_eq!(changes(&sandbox), expected);
    let lower = sandbox.files().in_root(FileRoot::Lower);
    assert_eq!(listing(lower.archive("/d/replaced", "r", false).unwrap()), ["r/", "r/old replaced/old"]);
    assert_error(lower.stat("/proc"), ErrorKind::Io, "no such file");
    assert_error(lower.mkdir("/new", 0o755), ErrorKind::Io, "read-only");

    let failure = |files: cloison::client::Files, path| {
        read_to_string(files.changes(path).unwrap()).unwrap_err().to_string()
    };
    assert_eq!(failure(sandbox.files(), "/d"), "/d: no layer is mounted there");
    assert_eq!(failure(sandbox.files_as(7, 7), "/"), "operation not permitted");
    shell(&sandbox, "touch /.wh.d");
    assert!(failure(sandbox.files(), "/").starts_with("/.wh.d: an image cannot hold"));
});

seccomp_library_test!(a_mount_and_its_mount_point_are_not_among_the_changes, |launcher| {
    let sandbox = start_in_root(launcher);
    shell(&sandbox, "echo early >/d/early");
    let mount = |source: &str, target: &str, how| {
        let mut tree = Vec::new();
        sandbox.files().archive(source, "top", false).unwrap().read_to_end(&mut tree).unwrap();
        let mut upload = sandbox.files().mount(target, how).unwrap();
        upload.write_all(&tree).unwrap();
        upload.finish().unwrap();
    };
    mount("/d/same", "/d/moved/new/point", NewMount::default());
    mount("/d/mode", "/other/file", NewMount { read_only: true, ..NewMount::default() });
    mount("/d/gone", "/d/gone", NewMount { tmpfs_size: Some(8192), ..NewMount::default() });
    let script = "cd /d/moved/new/point; echo x >x; cat f x /other/file; ! (echo >/other/file || seq 9999 >/d/gone/big) 2>/dev/null";
    assert_eq!(shell(&sandbox, script), "same/f\nx\nmode");
    assert_eq!(changes(&sandbox), ["d/", "d/early early"]);
    shell(&sandbox, "echo beside >/other/beside");
    assert_eq!(changes(&sandbox), ["d/", "d/early early", "other/", "other/beside beside"]);
});
