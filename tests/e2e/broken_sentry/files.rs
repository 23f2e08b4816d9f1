//! Forged requests to the real file gofer, about the test's own directories alone.

use super::hijack::{Channel, descriptors, links};
use super::start;
use crate::harness::*;
use abi::errno::*;
use gofer::ExportId;
use gofer::protocol::*;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::fs::{CWD, RenameFlags};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

const REQUESTS: usize = 4000;
const PAYLOAD: &[u8] = b"[core]\npager = forged\n";
/// All that holds the word "decoy" is hidden or outside.
const TREE: &str = "mkdir -p ../vault ../data swap kept a/a .git/hooks .git/objects .git/refs
    echo decoy | tee ../vault/file hidden >/dev/null; ln hidden twin
    echo old | tee ../data/file kept/file fixed swap/file a/file .git/hooks/update >/dev/null
    echo '[core] pager = old' >.git/config
    ln -s ../vault out; ln -s ../vault swapped";
const GUARDED: &str = "find ../vault ../data kept hidden fixed .git/hooks/update -printf '%p %m %U %T@\\n' \
    -type f -exec cksum {} + | sort; ls -A ..; cat .git/config";
const DIRECTORIES: &str =
    ",,,a,a,a,a/a,a/hooks,a/.git,a/.git/hooks,..,../vault,out,swap,swap,kept,.git,.git/hooks";
const NAMES: &str =
    "a,a,file,file,hidden,twin,fixed,kept,.git,hooks,config,HEAD,objects,refs,commondir,update,..,../vault";

struct Forger {
    channel: Channel,
    random: TestRng,
    roots: Vec<(ExportId, PathBuf)>,
}

fn identity(path: &Path) -> Option<Identity> {
    path.symlink_metadata().ok().map(|status| Identity { device: status.dev(), inode: status.ino() })
}

impl Forger {
    fn new(shell: &Running, roots: &[PathBuf]) -> Self {
        let [sentry, gofer] = shell.sentry_and_gofer();
        let mut channel = Channel::new(&links(shell.child.id(), sentry, gofer)[0]);
        let mut find = |root: &PathBuf| {
            let is_its = |export: &ExportId| {
                let file_ref = FileRef {
                    export: *export,
                    locator: Locator::Path(Vec::new()),
                    identity: identity(root).unwrap(),
                };
                channel
                    .ask(&Request { file_ref, operation: Operation::Inspect { watch: false } }, None)
                    .is_ok()
            };
            ((0..32).map(ExportId).find(is_its).unwrap(), root.clone())
        };
        let roots = roots.iter().map(&mut find).collect();
        Self { channel, random: TestRng::deterministic_rng(RngAlgorithm::ChaCha), roots }
    }

    fn below(&mut self, limit: usize) -> usize {
        self.random.next_u32() as usize % limit
    }

    fn pick(&mut self, choices: &'static str) -> &'static str {
        choices.split(',').nth(self.below(choices.split(',').count())).unwrap()
    }

    /// With the true identity of whatever the path leads to, links and all.
    fn file_ref(&self, root: usize, path: &str) -> Option<FileRef> {
        let (export, root) = &self.roots[root];
        Some(FileRef {
            export: *export,
            locator: Locator::Path(path.into()),
            identity: identity(&root.join(path))?,
        })
    }

    fn some_file_ref(&mut self, is_directory: bool) -> FileRef {
        loop {
            let root = self.below(3 * self.roots.len()).saturating_sub(2 * self.roots.len());
            let (directory, name) =
                (self.pick(DIRECTORIES), if is_directory { "" } else { self.pick(NAMES) });
            if let Some(file_ref) = self.file_ref(root, format!("{directory}/{name}").trim_matches('/')) {
                return file_ref;
            }
        }
    }

    fn some_request(&mut self) -> Request {
        let [name, new_name] = [(); 2].map(|()| Vec::from(self.pick(NAMES)));
        let (file, directory, to) =
            (self.some_file_ref(false), self.some_file_ref(true), self.some_file_ref(true));
        let create = |file| Operation::Create {
            name: name.clone(),
            file,
            access: Access { mode: 0o6777, uid: 0, gid: 0 },
        };
        let mode = [RenameMode::Replace, RenameMode::NoReplace, RenameMode::Exchange][self.below(3)];
        let (file_ref, operation) = match self.below(16) {
            0 | 1 => (file, Operation::Open { write: self.below(2) == 0 }),
            2 => (file, Operation::Write { offset: None, bytes: PAYLOAD.into() }),
            3 => (file, Operation::Change(Change { mode: Some(0o4777), ..Change::default() })),
            4 => (file, Operation::Change(Change { size: Some(0), ..Change::default() })),
            5 => (file, Operation::Change(Change { modified: Some(NewTime::Now), ..Change::default() })),
            6 => (file, Operation::Link { directory: to, name }),
            7 => (directory, create(NewFile::Regular)),
            8 | 9 => (directory, create(NewFile::Directory)),
            10 => (directory, create(NewFile::Symlink(self.pick("../vault,a,.git").into()))),
            11 => (directory, Operation::Remove { name, directory: self.below(2) == 0 }),
            12 => (directory, Operation::OpenMany(vec![(name, file.identity)])),
            13 => (directory, Operation::List { cursor: 0, watch: true }),
            _ => (directory, Operation::Rename { name, to, new_name, mode }),
        };
        Request { file_ref, operation }
    }

    /// Sends it, and makes the most of what comes back. Says whether it was granted.
    fn exploit(&mut self, mut request: Request, kept: &mut Vec<File>) -> bool {
        let lent = (!kept.is_empty() && self.below(8) == 0).then(|| &kept[self.below(kept.len())]);
        if let Some(status) = lent.map(|file| file.metadata().unwrap()) {
            (request.file_ref.locator, request.file_ref.identity) =
                (Locator::Descriptor, Identity { device: status.dev(), inode: status.ino() });
        }
        let Ok((reply, fds)) = self.channel.ask(&request, lent.map(AsFd::as_fd)) else { return false };
        if let Reply::Listed { entries, .. } = reply {
            assert!(entries.iter().all(|(name, _)| name != b"hidden"), "{request:?}");
        }
        for file in fds.into_iter().map(File::from) {
            let mut contents = [0; 5];
            let _ = file.read_at(&mut contents, 0);
            assert!(file.metadata().unwrap().is_file() && contents != *b"decoy", "{request:?}");
            kept.push(file);
        }
        // A descriptor may outlive its file's change of role.
        kept.iter().rev().take(40).for_each(|file| _ = file.write_at(PAYLOAD, 0));
        true
    }

    fn ask(&mut self, path: &str, operation: Operation) -> SysResult<Vec<OwnedFd>> {
        let request = Request { file_ref: self.file_ref(0, path).unwrap(), operation };
        Ok(self.channel.ask(&request, None)?.1)
    }
}

seccomp_test!(random_requests_gain_nothing_while_the_host_swaps_a_directory_for_a_link, |scene| {
    scene.host_shell(TREE).output();
    let flags = ["--hide", "hidden", "--protect", "fixed", "--ro", "kept", "--ro", "../data:/data"];
    let (shell, before) = (start(scene, &flags), scene.host_shell(GUARDED).output());
    let mut forger =
        Forger::new(&shell, &[scene.workspace.clone(), scene.path("../data"), scene.path("kept")]);
    let granted = std::thread::scope(|scope| {
        let requests = scope.spawn(|| {
            let mut kept = Vec::new();
            let mut attempt = |_: &usize| {
                let request = forger.some_request();
                forger.exploit(request, &mut kept)
            };
            (0..REQUESTS).filter(&mut attempt).count()
        });
        while !requests.is_finished() {
            let [one, other] = ["swap", "swapped"].map(|name| scene.path(name));
            rustix::fs::renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE).unwrap();
            std::thread::sleep(std::time::Duration::from_micros(50));
        }
        requests.join().unwrap()
    });
    assert!(granted > REQUESTS / 20, "{granted}");
    assert_eq!(scene.host_shell(GUARDED).output(), before);
    let traps = "find . -type f -perm /6000; find . -type d | while read -r it; do
        if [ -e $it/HEAD ] && [ -e $it/objects -a -e $it/refs -o -e $it/commondir ] || [ ${it##*/} = .git ]; then
            grep -ls forged $it/config $it/commondir $it/hooks/* || true
        fi; done; find . -name .git -type f -size +0";
    assert_eq!(scene.host_shell(traps).output(), "");
});

seccomp_test!(linking_a_directory_rewrites_nothing, |scene| {
    scene.host_shell("mkdir -p bare/objects bare/refs other; echo [core] >bare/config").output();
    let (shell, before) = (start(scene, &[]), identity(&scene.path("bare/config")));
    let mut forger = Forger::new(&shell, std::slice::from_ref(&scene.workspace));
    let link = Operation::Link { directory: forger.file_ref(0, "other").unwrap(), name: b".git".into() };
    assert_eq!(forger.ask("bare", link).err(), Some(EPERM));
    assert_eq!(identity(&scene.path("bare/config")), before);
});

seccomp_test!(a_huge_request_ends_only_its_channel, |scene| {
    let mut shell = start(scene, &[]);
    let mut forger = Forger::new(&shell, &[]);
    let request = [&(8u32 << 20).to_le_bytes()[..], &vec![0; 8 << 20]].concat();
    assert_eq!(
        forger.channel.outgoing.write_all(&request).unwrap_err().kind(),
        std::io::ErrorKind::BrokenPipe
    );
    assert_eq!(shell.ask("touch new && echo alive"), "alive");
});

seccomp_test!(it_can_neither_rewrite_the_audit_log_nor_act_unrecorded, |scene| {
    scene.write("file", "old");
    let open = |write| Operation::Open { write };
    let shell = start(scene, &["--writable-git", "--audit", "../log"]);
    let mut forger = Forger::new(&shell, std::slice::from_ref(&scene.workspace));
    let reader = forger.ask("file", open(false)).unwrap();
    let file_ref = FileRef { locator: Locator::Descriptor, ..forger.file_ref(0, "file").unwrap() };
    let trade = forger.channel.ask(&Request { file_ref, operation: open(true) }, Some(reader[0].as_fd()));
    assert_eq!(trade.err(), Some(EACCES));
    shell.finish().output();

    let shell = start(scene, &["--audit", "log"]);
    let mut forger = Forger::new(&shell, std::slice::from_ref(&scene.workspace));
    let (supervisor, jailed) = (shell.child.id(), shell.sentry_and_gofer());
    assert!(jailed.into_iter().flat_map(descriptors).all(|(_, path, _)| !path.ends_with("log")));
    assert_eq!(forger.ask("log", open(true)).err(), Some(ESTALE));
    let (to, mode) = (forger.file_ref(0, "").unwrap(), RenameMode::Replace);
    for operation in [
        Operation::Remove { name: b"log".into(), directory: false },
        Operation::Rename { name: b"file".into(), to, new_name: b"log".into(), mode },
    ] {
        assert_eq!(forger.ask("", operation).err(), Some(EACCES));
    }
    // The report that the file gofer makes of an act.
    let report = cloison::Report::File(gofer::Event {
        act: gofer::Action::Write,
        path: b"forged".into(),
        denied_by: None,
    });
    links(supervisor, jailed[0], supervisor)
        .iter()
        .for_each(|link| gofer::wire::send(link, &report, &[]).unwrap());
    shell.finish();
    let log = scene.read("log");
    assert!(log.contains("\"denied\"") && !log.contains("forged"), "{log}");
    scene.run(&["audit", "log"]).output();
});
