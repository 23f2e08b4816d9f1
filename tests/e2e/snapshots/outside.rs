//! What touches the outside: connections, published ports, streams and the terminal.

use super::script;
use crate::harness::*;
use crate::network::in_world;

seccomp_test!(
    connections_are_reset_and_addresses_work_as_the_new_policy_says,
    ignore = "needs ip, curl and openssl",
    |scene| {
        scene.write(
            "client.py",
            "import socket, sys
address = socket.gethostbyname('echo.test'), 7
def echo(connect):
    try:
        (peer := connect()).send(b'x')
        return peer.recv(1).decode()
    except OSError as error:
        return 'reset' if isinstance(error, (ConnectionResetError, BrokenPipeError)) else 'refused'
stream, datagram = socket.create_connection(address), socket.socket(type=socket.SOCK_DGRAM)
datagram.connect(address), print('ready', flush=True), sys.stdin.readline()
print(echo(lambda: stream), echo(lambda: socket.create_connection(address)), echo(lambda: datagram))",
        );
        let outcome = in_world(
            scene,
            r#"mkfifo ../go; cloison do --name base --no-workspace --allow-host echo.test python3 -c "$(cat client.py)" <../go >out &
        exec 3>../go; await grep ready out; cloison snapshot save base ready; echo >&3; wait; tail -1 out
        echo | cloison do --from ready --allow-host echo.test
        echo | cloison do --from ready --allow-host unrelated.example
        echo | cloison do --from ready"#,
        );
        assert_eq!(outcome.output(), "x x x\nreset x x\nreset refused refused\nreset refused refused");
    }
);

seccomp_test!(a_listener_listens_again_where_it_is_published, |scene| {
    let outcome = script(
        scene,
        r#"get() { python3 -c 'import sys, urllib.request as r; print(r.urlopen(f"http://127.0.0.1:{sys.argv[1]}/page").read().decode(), end="")' $1 2>/dev/null; }
        keep base --no-workspace --publish 8001:8000 -- sh -c 'cd /tmp; echo served >page; exec python3 -m http.server 8000'
        until get 8001; do sleep 0.05; done
        cloison snapshot save base ready; keep restored --from ready --publish 8002:8000; get 8002
        cloison fork base unpublished; cloison fork --publish 8003:8000 base forked; get 8003
        cloison delete --force base; get 8001 || echo closed"#,
    );
    assert!(outcome.stderr.contains("is not published"), "{outcome:#?}");
    assert_eq!(outcome.output(), "served\nserved\nserved\nclosed");
});

test!(the_first_process_gets_the_callers_streams_and_gives_its_status, |scene| {
    let guest = "exec 3>/dev/stderr; echo ready; read line; echo out $line; echo error >&3; exit 7";
    let mut base =
        Running::start(&mut scene.cloison(&["do", "--name", "base", "--no-workspace", "sh", "-c", guest]));
    assert_eq!(base.line(), "ready");
    scene.run(&["snapshot", "save", "base", "ready"]).output();
    let outcome = scene.host_shell("echo new | cloison do --from ready");
    assert_eq!((outcome.status, &*outcome.stdout, &*outcome.stderr), (Some(7), "out new\n", "error\n"));
    assert_eq!(base.finish().stdout, "out\n");

    script(scene, "keep idle --no-workspace; cloison snapshot save idle idle").output();
    scene.run(&["do", "--from", "idle"]).assert_refused(125, "the snapshot has no first process");
});

test!(a_shell_on_a_terminal_goes_on_at_the_callers, |scene| {
    scene.write(
        "../drive.py",
        r#"import os, pty, subprocess, sys, termios
def start(*arguments):
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(sys.argv[1], sys.argv[1:] + ["do", *arguments])
    return pid, terminal
def expect(terminal, keys, text):
    os.write(terminal, keys)
    seen = b""
    while text not in seen:
        seen += os.read(terminal, 999)
_, first = start("--name", "base", "--no-workspace", "bash", "--norc")
expect(first, b"note=kept; sh -c 'echo wait$((1+1)); sleep 1000'\n", b"wait2")
subprocess.run(sys.argv[1:] + ["snapshot", "save", "base", "ready"], check=True)
pid, second = start("--from", "ready")
while termios.tcgetattr(second)[3] & termios.ISIG:
    pass
expect(second, b"\x03", b"^C")
expect(second, b"echo $note $?\n", b"kept 130")
os.write(second, b"exit 5\n")
print(os.waitpid(pid, 0)[1] >> 8)"#,
    );
    let mut command = scene.host("python3");
    command.arg("../drive.py").arg(&scene.binary).args(["--platform", scene.platform, "--root", "../state"]);
    assert_eq!(run(&mut command).output(), "5");
});
