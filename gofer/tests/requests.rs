//! The gofer's own checks, on requests that a sound Sentry never makes.

use abi::errno::*;
use cloison_gofer::protocol::*;
use cloison_gofer::rules::{Effect, PathRule, PathRules, Pattern};
use cloison_gofer::{Client, Export, ExportId, Owners, Server, ServerPolicy, wire};
use std::fs::{self, File, Permissions};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

struct Fixture {
    client: Client,
    root: PathBuf,
    _directory: tempfile::TempDir,
}

impl Fixture {
    fn new(public: bool) -> Self {
        Self::with_rules(public, &[])
    }

    fn with_rules(public: bool, rules: &[(Effect, &str)]) -> Self {
        Self::with_export(public, rules, |_| {})
    }

    fn with_export(public: bool, rules: &[(Effect, &str)], adjust: fn(&mut Export)) -> Self {
        std::env::set_current_dir("/proc/self/fd").unwrap();
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().join("export");
        for (path, mode) in [("", 0o755), ("closed", 0o700)] {
            fs::create_dir(root.join(path)).unwrap();
            fs::set_permissions(root.join(path), Permissions::from_mode(mode)).unwrap();
        }
        for (path, mode) in [("../decoy", 0o644), ("open", 0o644), ("private", 0o600), ("closed/open", 0o644)]
        {
            fs::write(root.join(path), path).unwrap();
            fs::set_permissions(root.join(path), Permissions::from_mode(mode)).unwrap();
        }
        symlink("..", root.join("up")).unwrap();
        symlink("../decoy", root.join("link")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, root.join("fifo"), 0o666.into()).unwrap();

        let mut export =
            Export::new(File::open(&root).unwrap().into(), root.clone(), public, Owners::Unchanged);
        adjust(&mut export);
        let rule = |&(effect, name): &(Effect, &str)| PathRule {
            effect,
            pattern: Pattern::exactly(&root.join(name)),
            label: name.into(),
        };
        let policy =
            ServerPolicy { rules: PathRules(rules.iter().map(rule).collect()), ..ServerPolicy::default() };
        let server: &'static _ = Box::leak(Box::new(Server::new(vec![export], policy).unwrap()));
        let (near, far) = wire::pair().unwrap();
        std::thread::spawn(move || server.serve(far.as_fd()));
        Self { client: Client::connect(near).unwrap(), root, _directory: directory }
    }

    /// With the true identity of whatever the path leads to.
    fn ask(&self, path: &str, operation: Operation) -> SysResult<(Reply, Option<OwnedFd>)> {
        let status = self.root.join(path).symlink_metadata().unwrap();
        let identity = Identity { device: status.dev(), inode: status.ino() };
        let file_ref = FileRef { export: ExportId(0), locator: Locator::Path(path.into()), identity };
        self.client.call(0, &Request { file_ref, operation }, None)
    }

    fn read(&self, path: &str) -> SysResult<String> {
        Ok(std::io::read_to_string(File::from(self.ask(path, Operation::Open { write: false })?.1.unwrap()))?)
    }
}

#[test]
fn no_path_leaves_the_export() {
    for public in [false, true] {
        let gofer = Fixture::new(public);
        assert_eq!(gofer.read("open").as_deref(), Ok("open"));
        assert_eq!(gofer.read("../decoy"), Err(EINVAL));
        assert_eq!(gofer.read(gofer.root.with_file_name("decoy").to_str().unwrap()), Err(EINVAL));
        assert_eq!(gofer.read("up/decoy"), Err(ESTALE));
        assert_eq!(gofer.read("link"), Err(ENXIO));
        let removal = Operation::Remove { name: b"../decoy".into(), directory: false };
        assert_eq!(gofer.ask("", removal).err(), Some(EINVAL));
    }
}

#[test]
fn a_change_does_not_follow_a_link() {
    let gofer = Fixture::new(false);
    let before = fs::metadata(gofer.root.join("link")).unwrap();
    let change = |change| gofer.ask("link", Operation::Change(change)).err();
    assert_eq!(change(Change { mode: Some(0o777), ..Change::default() }), Some(EOPNOTSUPP));
    assert_eq!(change(Change { size: Some(0), ..Change::default() }), Some(ENXIO));
    assert_eq!(change(Change { modified: Some(NewTime::At(Time::default())), ..Change::default() }), None);
    let after = fs::metadata(gofer.root.join("link")).unwrap();
    assert_eq!((after.mode(), after.len(), after.mtime()), (before.mode(), before.len(), before.mtime()));
}

#[test]
fn only_regular_files_are_handed_over() {
    let gofer = Fixture::new(false);
    assert_eq!((gofer.read("fifo"), gofer.read("closed")), (Err(ENXIO), Err(ENXIO)));
}

#[test]
fn a_public_export_shows_only_what_everybody_may_read() {
    let (ordinary, public) = (Fixture::new(false), Fixture::new(true));
    for path in ["private", "closed/open"] {
        assert_eq!((ordinary.read(path).as_deref(), public.read(path)), (Ok(path), Err(EACCES)));
    }
    assert_eq!(public.ask("closed", Operation::List { cursor: 0, watch: true }).err(), Some(EACCES));
    let reply = public.ask("closed", Operation::Inspect { watch: true });
    assert!(matches!(reply, Ok((Reply::FileInfo(FileInfo { watch: None, .. }), _))), "{reply:?}");
}

#[test]
fn a_hidden_file_cannot_be_named_outright() {
    let gofer = Fixture::with_rules(false, &[(Effect::Hide, "closed")]);
    assert_eq!(gofer.read("closed/open"), Err(ESTALE));
    assert_eq!(gofer.ask("closed", Operation::Inspect { watch: true }).err(), Some(ESTALE));
}

#[test]
fn a_question_about_many_names_tells_no_more_than_a_walk_would() {
    let lack = |gofer: &Fixture, directory, names: &[&str]| {
        let names = names.iter().map(|name| name.as_bytes().into()).collect();
        let (Reply::Verdicts(verdicts), _) = gofer.ask(directory, Operation::LackXattrs(names))? else {
            panic!()
        };
        SysResult::Ok(verdicts)
    };
    let gofer = Fixture::new(false);
    let names = ["open", "absent", "../decoy", "up/decoy", ".."];
    assert_eq!(lack(&gofer, "", &names), Ok(vec![true, false, false, false, false]));
    assert_eq!(lack(&gofer, "up", &["decoy"]), Err(ENOTDIR));
    assert_eq!(lack(&Fixture::new(true), "closed", &["open"]), Ok(vec![false]));
    assert_eq!(lack(&Fixture::with_rules(false, &[(Effect::Hide, "closed")]), "", &["closed"]), Ok(vec![]));
}

#[test]
fn a_reader_of_a_protected_file_cannot_be_traded_for_more() {
    let gofer = Fixture::with_rules(false, &[(Effect::Protect, "open")]);
    let reader = gofer.ask("open", Operation::Open { write: false }).unwrap().1.unwrap();
    let file_ref = |path: &str, locator| {
        let status = gofer.root.join(path).metadata().unwrap();
        FileRef {
            export: ExportId(0),
            locator,
            identity: Identity { device: status.dev(), inode: status.ino() },
        }
    };
    for operation in [
        Operation::Open { write: true },
        Operation::Write { offset: None, bytes: b"x".into() },
        Operation::Change(Change { size: Some(0), ..Change::default() }),
        Operation::Link { directory: file_ref("", Locator::Path(Vec::new())), name: b"twin".into() },
    ] {
        let request = Request { file_ref: file_ref("open", Locator::Descriptor), operation };
        assert_eq!(gofer.client.call(0, &request, Some(reader.as_fd())).err(), Some(EACCES), "{request:?}");
    }
}

#[test]
fn the_sentry_cannot_read_a_hidden_name_from_the_events() {
    let gofer = Fixture::with_rules(false, &[(Effect::Hide, "hidden")]);
    for name in ["hidden", "shown"] {
        fs::write(gofer.root.join(name), "").unwrap();
    }
    let mut events = [0; 4096];
    assert!(gofer.client.holds_changes());
    assert!(rustix::io::read(gofer.client.wake_fd().unwrap(), &mut events).is_err());
    gofer.client.fetch_changes(0).unwrap();
    rustix::io::read(gofer.client.changes().unwrap(), &mut events).unwrap();
    let events = String::from_utf8_lossy(&events);
    assert!(events.contains("shown") && !events.contains("hidden"));
}

#[test]
fn an_ordinary_export_has_no_host_sockets() {
    let gofer = Fixture::new(false);
    let decoy = std::os::unix::net::UnixListener::bind(gofer.root.join("socket")).unwrap();
    decoy.set_nonblocking(true).unwrap();
    assert_eq!(gofer.ask("socket", Operation::Connect(Peer { uid: 0, gid: 0 })).err(), Some(ECONNREFUSED));
    assert!(decoy.accept().is_err());
    let access = Access { mode: 0o777, uid: 0, gid: 0 };
    let bind = Operation::Create { name: b"new".into(), file: NewFile::BoundSocket, access };
    assert_eq!(gofer.ask("", bind).err(), Some(EPERM));
}

#[test]
fn a_read_only_slave_is_not_changed_on_a_writable_mount() {
    let gofer = Fixture::with_export(false, &[], |export| export.is_slave = true);
    assert_eq!(gofer.ask("open", Operation::Open { write: true }).err(), Some(EROFS));
    let change = Change { mode: Some(0o777), ..Change::default() };
    assert_eq!(gofer.ask("open", Operation::Change(change)).err(), Some(EROFS));
    assert_eq!(gofer.read("open").as_deref(), Ok("open"));
}
