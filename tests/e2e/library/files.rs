//! File requests, which the Sentry carries out as the guest's user.

use super::*;
use cloison::client::protocol::{FileKind, FileOperation, FileRequest, Request};
use cloison::client::{Bytes, Files};
use std::os::fd::AsFd;

fn read(files: Files, path: &str) -> Result<String> {
    let mut bytes = Vec::new();
    files.read(path, 0..1 << 20, &mut bytes).map(|_| String::from_utf8(bytes).unwrap())
}

fn names(files: Files, path: &str) -> Vec<String> {
    files.list(path).map(|entry| String::from_utf8(entry.unwrap().name.0).unwrap()).collect()
}

#[track_caller]
fn assert_errno<T>(result: Result<T>, errno: i32) {
    let error = result.err().expect("it succeeded");
    assert_eq!((error.kind, error.errno), (ErrorKind::Io, Some(errno)), "{error}");
}

library_test!(each_operation_does_what_a_guest_then_sees, |launcher| {
    let sandbox = launcher.start(&Policy { user: Some((7, 8).into()), ..Policy::default() }).unwrap();
    let files = sandbox.files();
    let umask = u32::from_str_radix(&shell(&sandbox, "umask"), 8).unwrap();
    // The workspace is behind the gofer, and /tmp is in the Sentry's memory.
    for top in ["top", "/tmp/top"] {
        let path = |name: &str| format!("{top}/{name}");
        files.mkdir(top, 0o777).unwrap();
        assert_eq!(files.write(path("a"), 0o666, &b"to be replaced"[..]).unwrap(), 14);
        files.write(path("a"), 0, &b"one"[..]).unwrap();
        files.append(path("a"), 0, &b" two"[..]).unwrap();
        files.rename(path("a"), path("b")).unwrap();
        let seen = shell(
            &sandbox,
            &format!("cd {top}; ln -s b link; mkdir d; touch -d @5.25 b; cat *b; stat -c ' %u %g %a' b"),
        );
        assert_eq!(seen, format!("one two 7 8 {:o}", 0o666 & !umask));

        assert_eq!(read(files, &path("link")).unwrap(), "one two");
        let mut part = Vec::new();
        assert_eq!((files.read(path("b"), 2..5, &mut part).unwrap(), &part[..]), (3, &b"e t"[..]));
        let (file, link) = (files.stat(path("link")).unwrap(), files.lstat(path("link")).unwrap());
        assert_eq!((file.kind, file.mode, file.uid, file.gid), (FileKind::File, 0o666 & !umask, 7, 8));
        assert_eq!((file.size, file.modified), (7, (5, 250_000_000)));
        assert_eq!((link.kind, link.link_target), (FileKind::Symlink, Some("b".into())));
        assert_eq!(names(files, top), ["b", "d", "link"]);
        assert_eq!(files.list(top).next().unwrap().unwrap().info, Some(file));

        assert_errno(files.remove(top), libc::ENOTEMPTY);
        ["link", "d", "b"].iter().for_each(|name| files.remove(path(name)).unwrap());
        let odd = Bytes([top.as_bytes(), b"/\xff\n"].concat());
        files.write(odd.clone(), 0o600, std::io::empty()).unwrap();
        assert_eq!(files.list(top).map(|entry| entry.unwrap().name.0).collect::<Vec<_>>(), [b"\xff\n"]);
        files.remove(odd).and_then(|()| files.remove(top)).unwrap();
        assert_errno(files.stat(top), libc::ENOENT);
    }
    assert!(sandbox.processes().unwrap().is_empty());
});

library_test!(large_files_and_directories_arrive_whole, |launcher| {
    let sandbox = start(launcher);
    let (files, contents) =
        (sandbox.files(), (0..3_000_000u32).flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    std::thread::scope(|scope| {
        for path in ["large", "/tmp/large"] {
            let contents = &contents;
            scope.spawn(move || {
                files.write(path, 0o600, &contents[..]).unwrap();
                let mut back = Vec::new();
                files.read(path, 0..u64::MAX, &mut back).unwrap();
                assert!(back == *contents);
                // A sink that gives up ends the read, and nothing else.
                assert!(files.read(path, 0..u64::MAX, &mut [0; 10][..]).is_err());
            });
        }
    });
    assert!(std::fs::read("large").unwrap() == contents);
    shell(&sandbox, "mkdir /tmp/many; cd /tmp/many; seq 10000 14200 | xargs touch");
    assert_eq!(names(files, "/tmp/many"), (10000..=14200).map(|it| it.to_string()).collect::<Vec<_>>());
});

library_test!(permissions_and_the_policy_hold, |launcher| {
    ["hidden", "fixed", "../outside"].iter().for_each(|path| std::fs::write(path, "host").unwrap());
    std::os::unix::fs::symlink(std::fs::canonicalize("../outside").unwrap(), "link").unwrap();
    let (hide, protect) = (vec!["hidden".parse().unwrap()], vec!["fixed".parse().unwrap()]);
    let sandbox =
        launcher.start(&Policy { hide, protect, user: Some((0, 0).into()), ..Policy::default() }).unwrap();
    let (root, user) = (sandbox.files(), sandbox.files_as(5, 5));
    assert_eq!(names(root, "."), ["fixed", "link"]);
    ["hidden", "link", "../outside"].iter().for_each(|path| assert_errno(read(root, path), libc::ENOENT));
    assert_errno(root.write("fixed", 0o666, &b"guest"[..]), libc::EACCES);
    assert_errno(root.remove("fixed"), libc::EACCES);
    assert_eq!(std::fs::read_to_string("fixed").unwrap(), "host");
    assert!(sandbox.messages(0).unwrap().lines.iter().any(|line| line.contains("--protect fixed")));

    // The user has none of the capabilities of the sandbox's root.
    root.write("/tmp/private", 0o600, &b"root"[..]).unwrap();
    assert_errno(read(user, "/tmp/private"), libc::EACCES);
    assert_errno(user.remove("/tmp/private"), libc::EPERM);
    assert_errno(user.mkdir("/run/new", 0o777), libc::EACCES);
    user.write("/tmp/closed", 0, &b"user"[..]).unwrap();
    assert_eq!(read(root, "/tmp/closed").unwrap(), "user");
    shell(&sandbox, "mkdir -m 744 /tmp/unsearchable; touch /tmp/unsearchable/file");
    assert_eq!(user.list("/tmp/unsearchable").next().unwrap().unwrap().info, None);
});

library_test!(a_bad_request_is_refused_and_does_no_harm, |launcher| {
    let sandbox = start(launcher);
    let files = sandbox.files();
    shell(&sandbox, "mkfifo /tmp/fifo; ln -s loop /tmp/loop; touch /tmp/file");
    for (path, errno) in [
        ("", libc::ENOENT),
        ("/tmp", libc::EISDIR),
        ("/tmp/fifo", libc::EINVAL),
        ("/dev/zero", libc::EINVAL),
        ("/tmp/loop", libc::ELOOP),
        ("/tmp/file/below", libc::ENOTDIR),
        ("/proc/self/status", libc::ENOENT),
        (&"long/".repeat(1000), libc::ENAMETOOLONG),
    ] {
        assert_errno(read(files, path), errno);
        assert_errno(files.write(path, 0o666, &[0; 1 << 20][..]), errno);
    }
    assert_errno(files.read("/tmp/file", u64::MAX - 1..u64::MAX, Vec::new()), libc::EINVAL);
    assert_errno(files.list("/tmp/fifo").next().unwrap(), libc::ENOTDIR);
    assert_errno(files.mkdir("/tmp", 0o777), libc::EEXIST);
    assert_errno(files.rename("/tmp/file", "file"), libc::EXDEV);
    assert_error(files.stat("a\0b"), ErrorKind::InvalidRequest, "NUL");
    assert_error(files.mkdir("/tmp/new", 0o40777), ErrorKind::InvalidRequest, "mode");
    let operation = FileOperation::Read { offset: 0, limit: 1 };
    let request = Request::File(FileRequest {
        path: "/tmp/file".into(),
        operation,
        user: None,
        privileged: false,
        root: None,
        xattrs: None,
    });
    let (file, pipe) = (std::fs::File::open("/etc/passwd").unwrap(), std::io::pipe().unwrap());
    for (fds, cause) in
        [(&[][..], "one descriptor"), (&[file.as_fd()], "pipe"), (&[pipe.1.as_fd()], "non-blocking")]
    {
        assert_error(
            sandbox.send::<u64>(&request, fds).unwrap().wait(None),
            ErrorKind::InvalidRequest,
            cause,
        );
    }
    sandbox.pause().unwrap();
    assert_error(files.stat("/"), ErrorKind::WrongState, "paused");
    sandbox.resume().unwrap();
    assert_eq!(shell(&sandbox, "echo fine"), "fine");
});

// No process makes these requests, which the files of /proc and /sys must bear.
library_test!(every_file_of_the_kernel_can_be_asked_for, |launcher| {
    let sandbox = launcher.start(&Policy { user: Some((0, 0).into()), ..Policy::default() }).unwrap();
    let process = sandbox.exec(ProcessSpec::new(["sleep", "1000"]), Streams::null()).unwrap();
    let (files, mut directories) = (sandbox.files(), Vec::from(["/proc", "/sys", "/dev"].map(String::from)));
    while let Some(directory) = directories.pop() {
        for entry in files.list(&directory).map(Result::unwrap) {
            let path = format!("{directory}/{}", entry.name.as_os_str().display());
            if entry.info.is_some_and(|info| info.kind == FileKind::Directory) {
                directories.push(path);
                continue;
            }
            let outcomes = [files.lstat(&path).map(drop), files.read(&path, 0..4096, Vec::new()).map(drop)];
            assert!(
                outcomes.iter().all(|it| it.as_ref().err().is_none_or(|error| error.kind == ErrorKind::Io)),
                "{path}"
            );
        }
    }
    assert_eq!(read(files, &format!("/proc/{}/comm", process.pid)).unwrap(), "sleep\n");
});
