//! Processes of the sandbox that die, a full disk, and output that nobody reads.

use crate::cage::{Cage, proceed};
use crate::harness::*;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use std::time::Duration;

const RECORD_SIZE: usize = 5000;
const KILLED: i32 = 128 + 9;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Supervisor,
    Sentry,
    FileGofer,
    NetworkGofer,
    Stub,
}

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }
}

/// In the order of their birth.
fn offspring(pid: u32) -> Vec<u32> {
    let list = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    list.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

/// False if there is no such process yet.
fn strike(supervisor: u32, victim: Victim, dice: &mut Dice) -> bool {
    let jailed = offspring(supervisor);
    let (parent, pid) = match victim {
        Victim::Supervisor => (std::process::id(), Some(supervisor)),
        Victim::Sentry => (supervisor, jailed.first().copied()),
        Victim::FileGofer => (supervisor, jailed.get(1).copied()),
        Victim::NetworkGofer => (supervisor, jailed.get(2).copied()),
        Victim::Stub => {
            let Some(&sentry) = jailed.first() else { return false };
            let stubs = children_of(sentry);
            (sentry, stubs.get(dice.below(stubs.len().max(1))).copied())
        }
    };
    // The id may have passed to a stranger, so the parent is checked once the process is held.
    let held = pid.and_then(|pid| pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok());
    let is_ours = pid.and_then(|pid| status_field(pid, "PPid")) == Some(parent.to_string());
    held.is_some_and(|process| is_ours && pidfd_send_signal(process, Signal::KILL).is_ok())
}

/// The guest prints the number of each record once `fsync` has acknowledged it.
#[track_caller]
fn assert_whole(journal: &[u8], acknowledged: usize) {
    let expected = (0..acknowledged).flat_map(|record| [record as u8; RECORD_SIZE]);
    assert!(journal.iter().copied().take(acknowledged * RECORD_SIZE).eq(expected), "a record is torn");
}

fn kill_once(scene: &Scene, cage: &Cage<'_>, victim: Victim, dice: &mut Dice) {
    scene.write("records", "");
    let is_container = dice.below(2) == 0;
    let mut sandbox = cage.start(match is_container {
        true => &["run", "--allow-host", "decoy.invalid", "one"],
        false => &["do", "--pids", "100", "--allow-host", "decoy.invalid", "./journal"],
    });
    // Half of the moments fall in the start-up.
    let is_up = dice.below(2) == 0 && sandbox.line() == "0";
    let scale = 30_000 >> dice.below(6);
    std::thread::sleep(Duration::from_micros(dice.below(scale) as u64));
    let supervisor = sandbox.child.id();
    eventually(|| strike(supervisor, victim, dice));
    // The guest stops when its input ends. It must be made to only if it has lost nothing that it needs.
    let _input = sandbox.child.stdin.take().filter(|_| victim != Victim::Stub);
    let outcome = sandbox.finish();
    let context = format!(
        "{victim:?}, container: {is_container}, up: {is_up}, {:?}",
        (outcome.status, &outcome.stderr)
    );
    let names = |cause: &str| outcome.status == Some(125) && outcome.stderr.contains(cause);
    let is_explained = match victim {
        Victim::Supervisor => outcome.status.is_none(),
        Victim::Sentry => names("the Sentry was killed by signal 9"),
        Victim::FileGofer => names("the gofer was killed by signal 9"),
        Victim::NetworkGofer => names("the network gofer was killed by signal 9"),
        // To the guest, one of its processes had SIGKILL. A spare stub is not missed.
        Victim::Stub => matches!(outcome.status, Some(0 | KILLED)) || outcome.stderr.contains("stub"),
    };
    assert!(is_explained, "{context}");
    eventually(|| cage.processes().is_empty());
    let acknowledged = outcome.stdout.lines().count() + usize::from(is_up);
    assert_whole(&std::fs::read(scene.path("records")).unwrap(), acknowledged);

    let clear: &[_] =
        if is_container { &["delete", "--force", "one"] } else { &["do", "--pids", "9", "true"] };
    cage.start(clear).finish().output();
    let states = std::fs::read_dir(scene.outside.join("state")).map_or(0, Iterator::count);
    assert_eq!((states, cage.inner_cgroups()), (0, 0), "{context}");
}

test!(a_killed_process_fails_closed, |scene| {
    use Victim::*;
    crate::build_guest(scene, "journal");
    crate::write_bundle(scene, &["/data/journal"], Some(100));
    let (cage, mut dice) = (Cage::new(scene, 512, 500), Dice(crate::seed() + u64::from(scene.uid)));
    // For each of two callers on each of two back ends.
    let kills = if crate::is_long() { 125 } else { 10 };
    for victim in [Supervisor, Sentry, FileGofer, NetworkGofer, Stub].into_iter().cycle().take(kills) {
        kill_once(scene, &cage, victim, &mut dice);
    }
    println!("{}: {kills} kills", scene.platform);
});

test!(a_full_disk_is_the_guests_error_and_tears_nothing, |scene| {
    crate::build_guest(scene, "journal");
    scene.make_directory("disk");
    let script = r#"mount -t tmpfs -o size=256k none disk; cd disk
        $CLOISON do --ro ../journal:/journal /journal || echo status $? >&2
        cp records ..
        $CLOISON do sh -c 'truncate -s 1M sparse; python3 -c "
import mmap, os; mmap.mmap(os.open(\"sparse\", os.O_RDWR), 0).write(bytes(1 << 20))"; echo mapped $?; rm records; echo room >again' 2>&1 | grep mapped >&2
        cat again >&2"#;
    let cage = Cage::new(scene, 512, 500);
    let mut shell = cage.start_script(r#"exec unshare -Urm sh -ec "$1""#, &[script]);
    let _input = shell.child.stdin.take();
    let outcome = shell.finish();
    assert_eq!(outcome.stderr, "journal: No space left on device\nstatus 1\nmapped 135\nroom\n");
    assert_eq!(outcome.stdout.lines().count(), (256 << 10) / RECORD_SIZE);
    assert_whole(&std::fs::read(scene.path("records")).unwrap(), outcome.stdout.lines().count());
});

test!(output_that_cannot_be_written_is_the_guests_error, |scene| {
    let cage = Cage::new(scene, 512, 500);
    let script = r#"
        { $CLOISON do yes || echo pipe $? >&2; } | head -n 1
        $CLOISON do sh -c 'while echo text; do :; done' >/dev/full || echo full $? >&2
        $CLOISON do true >&- 2>&- <&-"#;
    let mut shell = cage.start_script(script, &[]);
    proceed(&mut shell);
    let outcome = shell.finish();
    let expected = "pipe 141\ncloison: cannot write the command's output: No space left on device (os error 28)\nfull 141\n";
    assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(0), expected));
    eventually(|| cage.processes().is_empty());
});
