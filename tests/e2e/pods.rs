//! What the containers of a Kubernetes pod share.

use crate::bundles::bundle;
use crate::harness::*;
use serde_json::{Value, json};
use std::io::Read;
use std::os::unix::net::{UnixListener, UnixStream};

const EMPTY_DIR: &str = "pods/ours/volumes/kubernetes.io~empty-dir/run";

/// A bundle of the pod `ours`, with its emptyDir at /run.
fn member(scene: &Scene) -> Value {
    let mut config = bundle(scene, "");
    scene.host_shell(&format!("mkdir -p {EMPTY_DIR}; chmod 777 {EMPTY_DIR}; ln -s {EMPTY_DIR} run")).output();
    scene.write("data/talk.py", include_str!("../guests/shared_socket.py"));
    config["annotations"] =
        json!({"io.kubernetes.cri.sandbox-id": "1", "io.kubernetes.cri.sandbox-uid": "ours"});
    let volume = json!({"destination": "/run", "source": EMPTY_DIR, "options": ["rbind", "rprivate"]});
    config["mounts"].as_array_mut().unwrap().push(volume);
    config
}

fn start(scene: &Scene, config: &Value, id: &str, script: &str) -> Running {
    let mut config = config.clone();
    config["process"]["args"][2] = script.into();
    scene.write("config.json", config.to_string());
    Running::start(&mut scene.cloison(&["run", id]))
}

fn start_server(scene: &Scene, config: &Value) -> Running {
    let mut server = start(scene, config, "server", "exec python3 talk.py server /run");
    assert_eq!(server.line(), "ready");
    server
}

fn connect(scene: &Scene, config: &Value, name: &str) -> String {
    let script = format!(
        "python3 -c 'import socket; print(socket.socket(socket.AF_UNIX).connect_ex(\"/run/{name}\"))'"
    );
    start(scene, config, "client", &script).finish().output()
}

seccomp_test!(a_socket_in_an_empty_dir_connects_two_containers, |scene| {
    let mut config = member(scene);
    let _server = start_server(scene, &config);
    config["process"]["user"] = json!({"uid": 12, "gid": 34});
    // An ordinary user's files all appear as the process's own.
    let server = if scene.uid == 0 { "0 0" } else { "12 34" };
    assert_eq!(
        start(scene, &config, "client", "python3 talk.py client /run").finish().output(),
        format!(
            "ECONNREFUSED ECONNREFUSED ECONNREFUSED\nEADDRINUSE 0o140777\n0 {server} sees 0 12 34 True
EISCONN EAGAIN\nTrue EPIPE\nTrue"
        )
    );
    let script = "python3 -c 'import socket
stream = socket.socket(socket.AF_UNIX); stream.connect(\"/run/echo\"); socket.send_fds(stream, [b\"x\"], [0])'";
    assert!(start(scene, &config, "client", script).finish().stderr.contains("PermissionError"));
});

seccomp_test!(a_socket_leads_nowhere_but_to_the_same_pod, |scene| {
    let config = member(scene);
    let _server = start_server(scene, &config);
    assert_eq!(connect(scene, &config, "echo"), "0");
    let (mut stranger, refused) = (config.clone(), libc::ECONNREFUSED.to_string());
    stranger["annotations"]["io.kubernetes.cri.sandbox-uid"] = "theirs".into();
    assert_eq!(connect(scene, &stranger, "echo"), refused);

    let _decoy = UnixListener::bind(scene.path("run/decoy")).unwrap();
    std::fs::set_permissions(scene.path("run/decoy"), std::os::unix::fs::PermissionsExt::from_mode(0o777))
        .unwrap();
    assert_eq!(connect(scene, &config, "decoy"), refused);
    let mut from_host = UnixStream::connect(scene.path("run/echo")).unwrap();
    assert_eq!(from_host.read(&mut [0]).unwrap(), 0);
});

seccomp_test!(a_checkpoint_ends_a_stream_to_another_container, |scene| {
    let config = member(scene);
    let _server = start_server(scene, &config);
    let script = "exec python3 -uc 'import socket
stream = socket.socket(socket.AF_UNIX); stream.connect(\"/run/echo\"); print(stream.recv(5, socket.MSG_PEEK))
input(); print(stream.recv(9), stream.recv(9))'";
    let mut client = start(scene, &config, "client", script);
    assert_eq!(client.line(), "b'0 0 0'");
    scene.run(&["checkpoint", "client"]).output();
    client.finish();
    let restore = format!("echo | {} --root ../state restore client", scene.binary.display());
    assert_eq!(scene.host_shell(&restore).output(), "b'0 0 0' b''");
});

root_test!(a_member_takes_the_pods_sysctls_and_keeps_its_rank, ignore = "needs root", |scene| {
    let mut first = member(scene);
    let mut second = first.clone();
    first["process"]["args"] = json!(["sleep", "1000"]);
    first["linux"] = json!({"namespaces": [{"type": "network"}, {"type": "ipc"}], "sysctl": {
        "kernel.shm_rmid_forced": "1",
        "kernel/msgmax": "4000",
        "net.core.somaxconn": "77",
        "net.ipv4.ip_local_port_range": "5000 5002",
        "net.ipv4.ip_local_reserved_ports": "5000,5002-5003",
        "net/ipv4/tcp_keepalive_time": "123",
    }});
    scene.write("config.json", first.to_string());
    let create =
        format!("{} --root ../state create --pid-file pid first >/dev/null 2>&1", scene.binary.display());
    scene.host_shell(&create).output();

    let joined = |kind, file| json!({"type": kind, "path": format!("/proc/{}/ns/{file}", scene.read("pid"))});
    second["linux"] = json!({"namespaces": [joined("network", "net"), joined("ipc", "ipc")]});
    second["process"]["oomScoreAdj"] = 900.into();
    let script = "cd /proc/sys; ipcmk -M 1 >/dev/null
        echo $(cat kernel/msgmax net/core/somaxconn net/ipv4/tcp_keepalive_time; ipcs -m | grep -c ^0x || true
            python3 -c 'import socket; it = socket.socket(); it.bind((\"\", 0)); print(it.getsockname()[1])')
        read end";
    let mut running = start(scene, &second, "second", script);
    assert_eq!(running.line(), "4000 77 123 0 5001");
    let stubs = children_of(running.child.id()).into_iter().flat_map(children_of);
    let scores = stubs.filter_map(|pid| std::fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).ok());
    assert_eq!(std::collections::BTreeSet::from_iter(scores), ["900\n".into()].into());
    scene.run(&["delete", "--force", "first"]).output();
});
