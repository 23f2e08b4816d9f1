//! The default cgroup on version 2, where the caller can make none and must ask systemd.

use crate::harness::*;

/// A read-only mount of version 2 that claims the memory controller, and a bus that never answers.
const SCRIPT: &str = r#"mount -t cgroup2 -o ro none /sys/fs/cgroup
    echo memory pids >../controllers; mount --bind ../controllers /sys/fs/cgroup/cgroup.controllers
    rm -rf "$XDG_RUNTIME_DIR"; mkdir -p "$XDG_RUNTIME_DIR/systemd"; ! test -w /run || mkdir -p /run/systemd
    bus=$XDG_RUNTIME_DIR/bus
    python3 -c 'import os, signal, socket, sys
bus = socket.create_server(sys.argv[1], family=socket.AF_UNIX); os.fork() or signal.pause()' "$bus"
    export DBUS_SYSTEM_BUS_ADDRESS=unix:path=$bus PATH=$PWD:$PATH
    "$0" --platform $1 --debug do echo started; true"#;

seccomp_test!(
    a_start_survives_the_bus_and_runs_no_busctl_of_the_workspaces,
    ignore = "needs busctl",
    |scene| {
        scene.write_program("busctl", "#!/bin/sh\ntouch ../ran");
        std::os::unix::fs::symlink("/bin/sh", scene.path("../systemd")).unwrap();
        for (init, reason) in [("../systemd", "systemd does not answer"), ("sh", "not in our PID namespace")]
        {
            let mut command = scene.host("unshare");
            command.args((scene.uid != 0).then_some("--map-root-user"));
            command.args(["--cgroup", "--pid", "--mount-proc", "--kill-child", init, "-ec", SCRIPT]);
            let outcome = run(command.arg(&scene.binary).arg(scene.platform));
            assert!(outcome.stderr.contains(reason), "{outcome:#?}");
            assert_eq!(outcome.output(), "started");
        }
        assert!(!scene.path("../ran").exists());
    }
);
