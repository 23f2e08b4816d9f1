//! Wild syscalls and attacks on the stub, beside a guest that behaves. `guests/hostile.c` makes them.

use crate::cage::{Cage, proceed};
use crate::footprint::Footprint;
use crate::harness::*;
use rustix::mount::{MountFlags, mount};
use std::ffi::CString;

test!(wild_calls_harm_only_their_maker, |scene| {
    // For each of the two callers.
    let calls = if crate::is_long() { 5_000_000 } else { 40_000 };
    crate::build_guest(scene, "hostile");
    scene.host_shell("cp hostile copy").output();
    mount_decoy(scene);
    let cage = Cage::new(scene, 1024, 2000);
    let arguments = [&(crate::seed() + u64::from(scene.uid)).to_string(), &calls.to_string(), scene.platform];
    let mut sandbox = cage.start_script(r#"exec $CLOISON do --network none ./hostile "$@" 2>&1"#, &arguments);
    let mut first = None;
    for _ in 0..5 {
        let report =
            std::iter::repeat_with(|| sandbox.line()).find(|line| !is_expected_warning(line)).unwrap();
        assert!(report.ends_with(" rounds"), "{report}\n{:?}", sandbox.finish());
        let footprint = Footprint::of(&sandbox);
        println!("{}: {report}; {footprint:?}", scene.platform);
        footprint.assert_near(*first.get_or_insert(footprint), 64);
        proceed(&mut sandbox);
    }
    sandbox.finish().output();
    eventually(|| cage.processes().is_empty());
});

/// The host directory that wild calls may change. On the host's own disk, one `fallocate` could fill that.
fn mount_decoy(scene: &Scene) {
    scene.make_directory("decoy");
    let options = CString::new(format!("size=64m,uid={},gid={}", scene.uid, scene.gid)).unwrap();
    mount("none", scene.path("decoy"), "tmpfs", MountFlags::empty(), &*options).unwrap();
}

fn is_expected_warning(line: &str) -> bool {
    line.starts_with("cloison: killing a guest process: ")
}
