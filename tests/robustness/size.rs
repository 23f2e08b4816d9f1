//! Large workspaces, and reviews under kills and full disks. `guests/size.py` does the work, on file systems of its own.

use crate::cage::Cage;
use crate::harness::*;

fn drive(scene: &Scene, arguments: &str) -> String {
    scene.write("size.py", include_str!("guests/size.py"));
    let cage = Cage::new(scene, 2048, 500);
    let output =
        cage.start_script(&format!("exec unshare -Urm python3 size.py {arguments}"), &[]).finish().output();
    println!("{output}");
    output
}

/// The step between the cases that are taken, and the first. In a long run the two callers take every case between them.
fn stride(scene: &Scene, short: u64) -> String {
    let step = if crate::is_long() { 2 } else { short };
    format!("{step} {}", (crate::seed() + u64::from(scene.uid != 0)) % step)
}

/// Calls that depend on which thread comes first.
const SLACK: u64 = 40;
const CALLS_PER_DIRECTORY: u64 = 5;

#[test]
fn only_the_search_for_repositories_grows_with_the_workspace() {
    // The counts are the same for every caller.
    Scene::as_self("seccomp", |scene| {
        let (sizes, added) =
            if crate::is_long() { ("5 10000 100000", 90_000) } else { ("0 2100 4200", 2100) };
        let table = drive(scene, &format!("count {sizes}"));
        for row in table.lines() {
            let counts: Vec<u64> =
                row.split('|').nth(1).unwrap().split_whitespace().map(|it| it.parse().unwrap()).collect();
            // The first change looks for repositories in each directory, of which a deep tree has one for nine files.
            let search = if row.contains("an edit") { added / 9 * CALLS_PER_DIRECTORY } else { 0 };
            assert!(counts[0] > 0 && counts[1] <= counts[0] + SLACK + search, "{row}");
        }
        assert_eq!(table.lines().count(), 2 * 8);
    });
}

#[test]
fn a_second_apply_finishes_after_a_kill_or_an_error_at_any_call() {
    Scene::for_each_caller("seccomp", |scene| {
        assert!(drive(scene, &format!("interrupt {}", stride(scene, 47))).ends_with("cases passed"));
    });
}

#[test]
fn a_second_apply_finishes_after_a_full_disk() {
    Scene::for_each_caller("seccomp", |scene| {
        assert!(drive(scene, &format!("fill_workspace {}", stride(scene, 9))).ends_with("cases passed"));
    });
}

#[test]
fn a_full_disk_or_a_kill_during_the_run_leaves_the_review_whole() {
    Scene::for_each_caller("seccomp", |scene| {
        assert!(drive(scene, &format!("fill_layer {}", stride(scene, 13))).ends_with("cases passed"));
        assert!(drive(scene, &format!("kill_run {}", stride(scene, 9))).ends_with("cases passed"));
    });
}
