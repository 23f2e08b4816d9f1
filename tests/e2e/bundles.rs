//! `cloison run` and `cloison delete`.

use crate::harness::*;
use serde_json::{Value, json};
use std::os::unix::fs::{MetadataExt, symlink};

/// Makes the workspace a bundle with an empty, read-only root that borrows the host's /usr.
pub fn bundle(scene: &Scene, script: &str) -> Value {
    scene.make_directory("root");
    scene.make_directory("data");
    for name in ["bin", "lib", "lib64"] {
        symlink(format!("usr/{name}"), scene.path("root").join(name)).unwrap();
    }
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": "root", "readonly": true},
        "hostname": "box",
        "process": {"args": ["sh", "-ec", script], "cwd": "/data", "env": ["PATH=/usr/bin"], "user": {"uid": 0, "gid": 0}},
        "mounts": [
            {"destination": "/proc", "type": "proc"},
            {"destination": "/tmp", "type": "tmpfs", "options": ["mode=1777", "size=1m"]},
            {"destination": "/usr", "source": "/usr", "options": ["rbind", "ro"]},
            {"destination": "/data", "type": "bind", "source": "data"},
        ],
    })
}

fn containers(scene: &Scene) -> usize {
    std::fs::read_dir(scene.outside.join("state")).map_or(0, Iterator::count)
}

test!(a_bundle_runs_and_leaves_no_state, |scene| {
    let config = bundle(scene, "echo $$ $(uname -n) >made; touch /new 2>/dev/null || exit 3");
    scene.write("config.json", format!("\u{feff}{config:#}").replace('\n', "\r\n"));
    let outcome = scene.run(&["run", "--bundle", ".", "one"]);
    assert_eq!(outcome.status, Some(3), "{outcome:#?}");
    assert_eq!((scene.read("data/made").as_str(), containers(scene)), ("1 box\n", 0));
});

test!(ids_pass_through_only_for_root, |scene| {
    let mut config = bundle(scene, "touch made; stat -c %u:%g made");
    config["process"]["user"] = json!({"uid": 12, "gid": 34});
    scene.write("config.json", config.to_string());
    scene.host_shell("chmod 777 data").output();
    let shown = scene.run(&["run", "one"]).output();
    let made = std::fs::metadata(scene.path("data/made")).unwrap();
    let expected = if scene.uid == 0 { ("12:34", 12, 34) } else { ("12:34", scene.uid, scene.gid) };
    assert_eq!((shown.as_str(), made.uid(), made.gid()), expected);
});

test!(delete_kills_only_when_forced, |scene| {
    scene.write("config.json", bundle(scene, "echo ready; sleep 1000").to_string());
    let mut container = Running::start(&mut scene.cloison(&["run", "one"]));
    assert_eq!(container.line(), "ready");
    scene.run(&["run", "one"]).assert_refused(125, "already exists");
    scene.run(&["delete", "one"]).assert_refused(125, "is running");
    scene.run(&["delete", "--force", "one"]).output();
    assert_ne!(container.finish().status, Some(0));
    assert_eq!(containers(scene), 0);
    scene.run(&["delete", "one"]).assert_refused(125, "does not exist");
});

test!(delete_clears_what_a_killed_supervisor_left, |scene| {
    scene.write("config.json", bundle(scene, "echo ready; sleep 1000").to_string());
    let mut container = Running::start(&mut scene.cloison(&["run", "one"]));
    assert_eq!(container.line(), "ready");
    container.child.kill().unwrap();
    container.finish();
    assert_eq!(containers(scene), 1);
    scene.run(&["delete", "--force", "one"]).output();
    assert_eq!(containers(scene), 0);
});

seccomp_test!(bad_bundles_are_refused_by_name, |scene| {
    scene.run(&["run", "one"]).assert_refused(125, "config.json: no such file or directory");
    scene.write("config.json", "{\n\"ociVersion\": ");
    scene.run(&["run", "one"]).assert_refused(125, "line 2");
    let (good, limit) = (bundle(scene, "true"), json!({"type": "RLIMIT_CORE", "soft": 0, "hard": 0}));
    for (property, value, cause) in [
        (
            "linux",
            json!({"seccomp": {"defaultAction": "SCMP_ACT_NOTIFY"}}),
            "SCMP_ACT_NOTIFY\" is not supported",
        ),
        ("linux", json!({"resources": {"rdma": {"a": {"hcaHandles": 5}}}}), "linux.resources.rdma is not"),
        ("linux", json!({"namespaces": [{"type": "pid", "path": "/proc/1/ns/pid"}]}), "joining the pid"),
        ("linux", json!({"namespaces": [{"type": "mount"}, {"type": "ipc"}]}), "the host's pid namespace"),
        ("linux", json!({"devices": [{"path": "/dev/kvm"}]}), "the host device /dev/kvm"),
        (
            "linux",
            json!({"devices": [{"path": "/dev/null", "major": 8, "minor": 0}]}),
            "the host device /dev/null",
        ),
        ("linux", json!({"netDevices": {"eth0": {}}}), "linux.netDevices is not"),
        ("linux", json!({"intelRdt": {}}), "linux.intelRdt is not"),
        ("linux", json!({"namespaces": [{"type": "uts"}, {"type": "uts"}]}), "lists uts twice"),
        (
            "linux",
            json!({"namespaces": [{"type": "uts", "path": "/proc/self/ns/ipc"}]}),
            "cannot join the uts",
        ),
        (
            "linux",
            json!({"seccomp": {"defaultAction": "SCMP_ACT_LOG", "defaultErrnoRet": 1}}),
            "takes no errnoRet",
        ),
        (
            "process",
            json!({"args": ["true"], "cwd": "/", "rlimits": [limit, limit]}),
            "lists RLIMIT_CORE twice",
        ),
        ("linux", json!({"sysctl": {"kernel.nothing": "1"}}), "cannot set kernel.nothing"),
        (
            "mounts",
            json!([{"destination": "/x", "type": "bind", "source": "missing"}]),
            "missing: no such file",
        ),
        ("mounts", json!([{"destination": "/x", "type": "nfs"}]), "\"nfs\" is not supported"),
        ("root", json!({"path": "missing"}), "missing: no such file"),
        ("process", json!({"cwd": "/"}), "process.args is empty"),
    ] {
        let mut config = good.clone();
        config[property] = value;
        scene.write("config.json", config.to_string());
        scene.run(&["run", "one"]).assert_refused(125, cause);
    }
    scene.write("config.json", good.to_string());
    scene.run(&["run", "../one"]).assert_refused(125, "invalid container id");
    assert_eq!(containers(scene), 0);
});

seccomp_test!(read_only_and_masked_paths_are_enforced_outside_the_sentry, |scene| {
    let mut config = bundle(scene, "echo ready $(ls hidden) $(cat secret); sleep 1000");
    config["linux"] = json!({"readonlyPaths": ["/data/keep", "/data/missing"], "maskedPaths": ["/data/hidden", "/data/secret"]});
    scene.write("config.json", config.to_string());
    ["data/keep", "data/hidden"].iter().for_each(|path| scene.make_directory(path));
    ["data/hidden/file", "data/secret"].iter().for_each(|path| scene.write(path, "decoy"));
    let mut container = Running::start(&mut scene.cloison(&["run", "one"]));
    assert_eq!(container.line(), "ready");
    let jailed = crate::harness::children_of(container.child.id());
    let descriptors = jailed.iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd"))).flatten();
    let export = descriptors.flatten().map(|fd| fd.path()).find(|root| root.join("keep").exists()).unwrap();
    assert!(std::fs::write(export.join("keep/new"), "").is_err() && !export.join("hidden/file").exists());
    assert!(std::fs::read(export.join("secret")).is_err());
});

seccomp_test!(a_tmpfs_without_a_mode_takes_that_of_what_it_covers, |scene| {
    let mut config = bundle(scene, "echo $(stat -c %a /private /link/inner /missing /tmp)");
    scene
        .host_shell(
            "cd root; mkdir -m 700 private tmp; mkdir real; mkdir -m 750 real/inner; ln -s /real link",
        )
        .output();
    let added =
        ["/private", "/link/inner", "/missing"].map(|path| json!({"destination": path, "type": "tmpfs"}));
    config["mounts"].as_array_mut().unwrap().extend(added);
    scene.write("config.json", config.to_string());
    assert_eq!(scene.run(&["run", "one"]).output(), "700 750 1777 1777");
});

seccomp_test!(clocks_go_through_the_time_offsets, |scene| {
    use rustix::time::{ClockId, clock_gettime};
    let mut config = bundle(scene, "./guest");
    scene.write("check.h", include_str!("../guests/check.h"));
    scene.compile(include_str!("../guests/clocks.c"));
    scene.host_shell("./guest; mv guest data").output();
    let host_seconds = || [ClockId::Monotonic, ClockId::Boottime].map(|clock| clock_gettime(clock).tv_sec);
    let offsets = [-host_seconds()[0] + 1, 1_000_000];
    let run = |config: &Value| {
        scene.write("config.json", config.to_string());
        scene.run(&["run", "one"])
    };
    let [monotonic, boottime] = offsets.map(|secs| json!({"secs": secs, "nanosecs": 999_999_999}));
    config["linux"] = json!({"timeOffsets": {"monotonic": monotonic, "boottime": boottime}});
    run(&config).assert_refused(125, "no time namespace");
    config["linux"]["namespaces"] = json!([{"type": "time"}]);
    let (before, output, after) = (host_seconds(), run(&config).output(), host_seconds());
    let seen: Vec<i64> = output.split_whitespace().map(|word| word.parse().unwrap()).collect();
    for clock in 0..2 {
        assert!((before[clock]..=after[clock] + 1).contains(&(seen[clock] - offsets[clock])), "{output}");
    }
    config["linux"]["timeOffsets"]["boottime"]["secs"] = json!(i64::MIN);
    run(&config).assert_refused(125, "the offset of boottime is out of range");
});

test!(a_terminal_passes_on_the_end_of_piped_input, |scene| {
    let mut config = bundle(scene, "cat >got; cat; stty raw; cat; echo end");
    config["process"]["terminal"] = true.into();
    scene.write("config.json", config.to_string());
    let shown = scene.host_shell("printf 'one\\ntwo' | cloison run one").output();
    assert!(shown.ends_with("twoend"), "{shown}");
    assert_eq!(scene.read("data/got"), "one\ntwo");
});
