//! Runs a script while its sandbox is saved, killed and restored at random moments. `SEED` changes them.

use super::{Outcome, Running, Scene, eventually};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use std::time::Duration;

impl Scene {
    /// The script runs in /tmp, and sees the workspace as /in. Each sandbox gets `flags`, and lives for up to `longest`.
    /// Returns the script's outcome, with its errors in its output, and the number of restores.
    pub fn run_with_restores(&self, flags: &[&str], script: &str, longest: Duration) -> (Outcome, u32) {
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED is a number"));
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let start = |arguments: &[&str]| {
            let mut command = self.cloison(&["do", "--name", "box", "--no-workspace", "--ro", ".:/in"]);
            let running = Running::start(command.args(flags).args(arguments));
            eventually(|| self.has_started("box", &running));
            running
        };
        // A sandbox runs on between its save and its kill, so what it printed as it went would be printed twice.
        let wrapper =
            r#"cd /tmp; sh -ec "$0" >.output 2>&1 </dev/null; status=$?; cat .output; exit $status"#;
        let mut running = start(&["sh", "-c", wrapper, script]);
        // A sandbox may be saved after it has printed its output, and then no later one prints it.
        let mut printed = String::new();
        for count in 0.. {
            // On a busy machine a guest gets little done between two saves, so they come ever further apart.
            let longest = longest * (1 << (count / 25).min(6));
            // A sandbox that is saved twice points into the first snapshot's pages.
            for _ in 0..random.random_range(1..=2) {
                std::thread::sleep(random.random_range(Duration::ZERO..longest / 2));
                let saved = self.run(&["snapshot", "save", "--force", "box", "moment"]);
                if saved.status != Some(0) {
                    let mut outcome = running.finish();
                    let is_over = ["not running", "does not exist", "has ended"];
                    assert!(is_over.iter().any(|it| saved.stderr.contains(it)), "{saved:#?} {outcome:#?}");
                    println!("{count} restores");
                    if outcome.stdout.is_empty() {
                        outcome.stdout = printed;
                    }
                    return (outcome, count);
                }
            }
            self.run(&["delete", "--force", "box"]).output();
            let killed = running.finish();
            assert_eq!(killed.stderr, "", "{killed:#?}");
            printed = Some(killed.stdout).filter(|text| !text.is_empty()).unwrap_or(printed);
            running = start(&["--from", "moment"]);
        }
        unreachable!()
    }

    /// Whether the named sandbox of this command runs, or the command has ended.
    pub fn has_started(&self, name: &str, running: &Running) -> bool {
        super::status_field(running.child.id(), "State").is_none_or(|state| state == "Z")
            || self.run(&["state", name]).stdout.contains("\"running\"")
    }
}
