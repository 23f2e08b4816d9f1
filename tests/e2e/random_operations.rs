//! Seeded sequences of calls, whose every outcome must be the same under cloison as on the host's Linux.

use crate::harness::*;

const SEEDS: std::ops::Range<u32> = 1..3;
const TREE: &str = "rm -rf tree; umask 22; mkdir -p tree/a/a/b tree/a/c tree/b; cd tree
    echo one >c; echo two >a/b; echo three >a/a/c; echo four >b/a; ln -s ../a b/b; ln -s /b/a d";
const SNAPSHOT: &str =
    "cd tree; find . -printf '%p %y %l\\n' -type f -printf '%p %m\\n' -exec cksum {} + | sort";

fn prepare(scene: &Scene) {
    scene.write("check.h", include_str!("../guests/check.h"));
    scene.compile(include_str!("../guests/random_operations.c"));
}

#[track_caller]
fn assert_same(guest: &str, linux: &str, case: &str) {
    for (step, (guest, linux)) in guest.lines().zip(linux.lines()).enumerate() {
        assert_eq!(guest, linux, "{case}, step {step}");
    }
    assert_eq!(guest.len(), linux.len(), "{case}");
}

test!(the_memory_map_changes_as_on_linux, |scene| {
    prepare(scene);
    for command in SEEDS.map(|seed| format!("./guest {seed}")) {
        assert_same(&scene.shell(&command), &scene.host_shell(&command).output(), &command);
    }
});

test!(paths_resolve_as_on_linux_in_each_file_system_and_layer, |scene| {
    prepare(scene);
    scene.host_shell("mkdir ../root; cd ../root; for it in bin lib lib64; do ln -s usr/$it; done").output();
    for seed in SEEDS {
        let on_a_new_tree = |script: &str| scene.host_shell(&format!("({TREE}); {script}")).output();
        let linux = on_a_new_tree(&format!("unshare -Ur ./guest {seed} tree"));
        let result = scene.host_shell(SNAPSHOT).output();
        for (case, script) in [
            ("tmpfs", format!("cloison do -u0 sh -c 'cp -a tree /tmp; ./guest {seed} /tmp/tree'")),
            (
                "throw-away layer",
                format!(
                    "mv tree ../root; cloison do -u0 --rootfs ../root --ro /usr ./guest {seed} /tree; rm -r ../root/tree"
                ),
            ),
            ("host", format!("cloison do -u0 ./guest {seed} tree")),
            ("review", format!("cloison do -u0 --review --name r ./guest {seed} tree; cloison apply r")),
        ] {
            assert_same(&on_a_new_tree(&script), &linux, &format!("{case}, seed {seed}"));
        }
        assert_eq!(scene.host_shell(SNAPSHOT).output(), result);
    }
});

// Each round's upper layer is a lower one in the next.
seccomp_test!(an_overlay_and_its_upper_layer_change_as_on_linux, |scene| {
    prepare(scene);
    let script = format!(
        "mount -t tmpfs none /tmp; cp guest /tmp; cd /tmp; ({TREE}); mkdir merged; lowers=tree
        for seed in 11 12 13; do
            mkdir upper$seed work$seed
            mount -t overlay -o userxattr,lowerdir=$lowers,upperdir=upper$seed,workdir=work$seed none merged
            ./guest $seed merged; find merged upper$seed -printf '%p %y %m %l\\n' | sort
            umount merged; lowers=upper$seed:$lowers
        done"
    );
    scene.write("rounds", script);
    let (command, probe) =
        ("unshare -Urm sh -e rounds", "import os; os.setxattr(\"/tmp\", \"user.a\", b\"\")");
    if scene
        .host_shell(&format!("unshare -Urm sh -c 'mount -t tmpfs none /tmp; python3 -c \"$0\"' '{probe}'"))
        .status
        != Some(0)
    {
        return skip("overlays: this host's tmpfs has no user attributes");
    }
    assert_same(&scene.shell(command), &scene.host_shell(command).output(), "overlay");
});
