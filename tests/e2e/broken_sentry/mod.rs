//! What a Sentry gains when it is wholly under an attacker's control. Here are its host syscalls; `files` has its
//! requests to the file gofer.
//!
//! The double is the real Sentry, taken over from outside, so it has the real jail and descriptors and the binary needs
//! no way to run one.

mod files;
mod hijack;

use crate::harness::{signal, *};
use abi::errno::{EACCES, EBADF, ECONNREFUSED, EINTR, EINVAL, ENOSYS, EPERM, EPIPE, ESRCH};
use cloison::client::protocol::{ExitStatus, ProcessId};
use hijack::{Hijacked, Verdict::*, descriptors, links};
use libc::*;
use std::io::{Read, Write};
use std::net::TcpListener;

/// The calls that the filter fails, for libraries that try them.
const FAILED: &str =
    "clone3 gettid openat prctl restart_syscall rt_sigaction sched_getaffinity set_robust_list sigaltstack";
/// `uretprobe` and `uprobe`, which recent hosts exempt from every filter.
const EXEMPT: [u32; 2] = [335, 336];

fn start(scene: &Scene, flags: &[&str]) -> Running {
    let mut command = scene.cloison(&[&["do"], flags, &["bash"]].concat());
    // Denials would fill a pipe.
    let mut shell = Running::start(command.stderr(std::process::Stdio::null()));
    assert_eq!(shell.ask("echo ready"), "ready");
    shell
}

fn sentry_of(shell: &Running) -> u32 {
    children_of(shell.child.id()).into_iter().find(|pid| !children_of(*pid).is_empty()).unwrap()
}

test!(it_has_no_host_syscall_but_those_of_the_threat_model, |scene| {
    let rows = include_str!("../../../docs/reference/threat-model.md").lines();
    let own = |row: &&str| {
        row.starts_with("| Sentry |") || scene.platform == "ptrace" && row.starts_with("| Sentry,")
    };
    let listed: Vec<_> = rows.filter(own).flat_map(|row| row.split('`').nth(1).unwrap().split(' ')).collect();
    let mut shell = start(scene, &[]);
    let sentry = Hijacked::new(sentry_of(&shell));
    const X32: u32 = 1 << 30;
    for number in (0..600).chain([X32, X32 + 1]).filter(|number| !EXEMPT.contains(number)) {
        let name = abi::sysno::name(number).unwrap_or("?");
        if !listed.contains(&name) {
            let verdict = sentry.call(number.into(), &[u64::MAX - 1; 6]);
            let is_failed = FAILED.split(' ').any(|it| it == name);
            let is_stopped = if is_failed {
                matches!(verdict, Failed(ENOSYS | EACCES | EINTR))
            } else {
                verdict == Refused
            };
            assert!(is_stopped, "{name} ({number}): {verdict:?}");
        }
    }
    for (number, arguments) in [
        (SYS_clone, [SIGCHLD, 0, 0, 0]),
        (SYS_clone, [CLONE_NEWUSER | SIGCHLD, 0, 0, 0]),
        (SYS_mmap, [0, 4096, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS]),
        (SYS_mprotect, [0, 0, PROT_EXEC, 0]),
        (SYS_futex, [0, FUTEX_LOCK_PI, 0, 0]),
        (SYS_ioctl, [-1, TIOCSTI as i32, 0, 0]),
        (SYS_fcntl, [-1, F_SETOWN, 0, 0]),
        (SYS_fcntl, [-1, F_SETFL, 0, 0]),
        (SYS_memfd_create, [0, MFD_HUGETLB as i32, 0, 0]),
        (SYS_ptrace, [PTRACE_POKEUSER as i32, 0, 0, 0]),
    ] {
        assert_eq!(sentry.call(number, &arguments.map(|it| it as u64)), Refused, "{number} {arguments:?}");
    }
    drop(sentry);
    assert_eq!(shell.ask("echo alive"), "alive");
});

test!(it_can_neither_signal_nor_read_another_process, |scene| {
    let mut decoy = Running::start(&mut scene.host("cat"));
    let shell = start(scene, &[]);
    let [sentry, gofer] = shell.sentry_and_gofer();
    let mut sentry = Hijacked::new(sentry);
    // The supervisor and the gofer have this address too, being forks of each other.
    let buffer = sentry.put(&[0; 8]);
    let vector = sentry.put_words(&[buffer, 8]);
    assert_eq!(sentry.call(SYS_process_vm_readv, &[1, vector, 1, vector, 1]), Done(8));
    for pid in [decoy.child.id(), shell.child.id(), gofer].map(u64::from) {
        assert_eq!(sentry.call(SYS_kill, &[pid, SIGTERM as u64]), Failed(ESRCH));
        assert_eq!(sentry.call(SYS_process_vm_readv, &[pid, vector, 1, vector, 1]), Failed(ESRCH));
        assert_eq!(sentry.call(SYS_process_vm_writev, &[pid, vector, 1, vector, 1]), Failed(ESRCH));
        assert_eq!(sentry.call(SYS_ptrace, &[PTRACE_SEIZE.into(), pid]), Refused);
        assert_eq!(sentry.call(SYS_sched_setaffinity, &[pid, 8, buffer]), Refused);
    }
    assert!(decoy.child.try_wait().unwrap().is_none());
    // A signal to its own group must reach nobody outside either.
    let group = |pid: u32| status_field(pid, "NSpgid").unwrap();
    assert_eq!(group(sentry_of(&shell)), sentry_of(&shell).to_string());
});

test!(no_descriptor_that_it_holds_changes_a_read_only_file, |scene| {
    scene.make_directory("../data");
    let files = ["../data/file", "fixed"];
    files.iter().for_each(|path| scene.write(path, "decoy"));
    let mut shell = start(scene, &["--ro", "../data:/data", "--protect", "fixed"]);
    shell.ask("exec 5</data/file 6<fixed");
    let (held, mut sentry) = (descriptors(sentry_of(&shell)), Hijacked::new(sentry_of(&shell)));
    let text = sentry.put(b"x");
    let vector = sentry.put_words(&[text, 1]);
    for name in ["file", "fixed"] {
        let fd = held.iter().find(|(_, path, _)| path.ends_with(name)).unwrap().0;
        assert_eq!(sentry.call(SYS_pwritev2, &[fd, vector, 1]), Failed(EBADF));
        assert_eq!(sentry.call(SYS_ftruncate, &[fd, 0]), Failed(EINVAL));
        assert_eq!(sentry.call(SYS_fallocate, &[fd, 0, 0, 99]), Failed(EBADF));
        assert_eq!(sentry.call(SYS_mmap, &[0, 1, PROT_WRITE as u64, MAP_SHARED as u64, fd]), Failed(EACCES));
        let Done(page) = sentry.call(SYS_mmap, &[0, 1, PROT_READ as u64, MAP_SHARED as u64, fd]) else {
            panic!()
        };
        assert_eq!(sentry.call(SYS_mprotect, &[page, 1, PROT_WRITE as u64]), Failed(EACCES));
        assert_eq!(sentry.call(SYS_madvise, &[page, 1, MADV_REMOVE as u64]), Failed(EACCES));
        assert_eq!(sentry.call(SYS_fchmod, &[fd, 0o777]), Refused);
    }
    assert_eq!(files.map(|path| scene.read(path)), ["decoy"; 2]);
});

test!(it_reaches_no_server_but_the_allowed_one, |scene| {
    let [allowed, decoy] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [address, decoy_address] = [&allowed, &decoy].map(|listener| listener.local_addr().unwrap());
    let mut shell = start(scene, &["--allow-host", &address.to_string()]);
    assert_eq!(shell.ask(&format!("exec 5<>/dev/tcp/127.0.0.1/{}", address.port())), "");
    let (supervisor, pid, mut server) = (shell.child.id(), sentry_of(&shell), allowed.accept().unwrap().0);

    let is_tcp = |fd| rustix::net::sockopt::socket_domain(fd) == Ok(rustix::net::AddressFamily::INET);
    let (held, mut sentry) = (descriptors(pid), Hijacked::new(pid));
    let fd = held.iter().find(|(.., fd)| is_tcp(fd)).unwrap().0;
    let name =
        [&(AF_INET as u16).to_ne_bytes()[..], &decoy_address.port().to_be_bytes(), &[127, 0, 0, 1], &[0; 8]];
    let (name, unspecified, text) = (sentry.put(&name.concat()), sentry.put(&[0; 16]), sentry.put(b"x"));
    let vector = sentry.put_words(&[text, 1]);
    let message = sentry.put_words(&[name, 16, vector, 1, 0, 0, 0]);
    assert_eq!(sentry.call(SYS_connect, &[fd, unspecified, 16]), Refused);
    assert_eq!(sentry.call(SYS_sendto, &[fd, text, 1, MSG_FASTOPEN as u64, name, 16]), Refused);
    assert_eq!(sentry.call(SYS_sendmsg, &[fd, message, MSG_FASTOPEN as u64]), Refused);
    // The name is ignored.
    assert_eq!(sentry.call(SYS_sendmsg, &[fd, message, MSG_NOSIGNAL as u64]), Done(1));
    server.read_exact(&mut [0]).unwrap();
    assert_eq!(sentry.call(SYS_shutdown, &[fd, SHUT_WR as u64]), Done(0));
    drop(server);
    assert_eq!(sentry.call(SYS_sendmsg, &[fd, message, MSG_NOSIGNAL as u64]), Failed(EPIPE));

    use gofer::net::protocol::{BindAddress, Request, Transport};
    let namespace = |pid: u32| std::fs::read_link(format!("/proc/{pid}/ns/net")).unwrap();
    let network =
        children_of(supervisor).into_iter().find(|pid| namespace(*pid) == namespace(supervisor)).unwrap();
    let client = gofer::net::Client::new(links(supervisor, pid, network).remove(0));
    let (place, mapped) =
        (BindAddress { address, is_dual: false }, std::net::Ipv4Addr::LOCALHOST.to_ipv6_mapped());
    for request in [
        Request::Connect(decoy_address),
        Request::Connect((mapped, decoy_address.port()).into()),
        Request::CheckDestination(Transport::Udp, decoy_address),
    ] {
        assert_eq!(client.ask(request.clone()), Err(ECONNREFUSED), "{request:?}");
    }
    for request in [Request::Listen(place), Request::OpenDatagram(Transport::Udp, Some(place))] {
        assert_eq!(client.ask(request.clone()), Err(EPERM), "{request:?}");
    }
    decoy.set_nonblocking(true).unwrap();
    assert!(decoy.accept().is_err());
});

// The Sentry can write a stub's memory, and so its registers. Only the stub's own filter is left.
test!(a_stub_dies_of_an_order_beyond_its_filter, |scene| {
    let orders: [(i64, &[u64]); 7] = [
        (SYS_openat, &[AT_FDCWD as u64, 0, 0]),
        (SYS_socket, &[AF_UNIX as u64, SOCK_STREAM as u64]),
        (SYS_execve, &[]),
        (SYS_unshare, &[CLONE_NEWUSER as u64]),
        (SYS_clone, &[(CLONE_NEWUSER | CLONE_PARENT | SIGCHLD) as u64]),
        (SYS_mmap, &[0, 1, 0, (MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB) as u64]),
        (SYS_madvise, &[0, 0, MADV_MERGEABLE as u64]),
    ];
    let mut shell = start(scene, &[]);
    let sleep = "sleep 1000 & until grep -q '(sleep) S' /proc/$!/stat; do :; done";
    orders.iter().for_each(|_| _ = shell.ask(sleep));
    let pid = sentry_of(&shell);
    let text =
        |stub: u32, file: &str| std::fs::read_to_string(format!("/proc/{stub}/{file}")).unwrap_or_default();
    let stubs: Vec<_> =
        children_of(pid).into_iter().filter(|stub| text(*stub, "maps").contains("/sleep")).collect();
    assert_eq!(stubs.len(), orders.len());
    // While it is held, the Sentry reaps nothing.
    let mut sentry = Hijacked::new(pid);
    for (stub, (number, arguments)) in stubs.into_iter().zip(orders) {
        if scene.platform == "seccomp" {
            let stub = Hijacked::new(stub);
            let mut outcome = stub.try_call(number, arguments);
            if outcome == Ok(Refused) {
                outcome = stub.try_call(SYS_sched_yield, &[]);
            }
            assert_eq!(outcome, Err(SIGSYS), "{number}");
            continue;
        }
        let status = text(stub, "status");
        let ids = status.lines().find(|line| line.starts_with("NSpid")).unwrap();
        let id = ids.split_whitespace().last().unwrap().parse().unwrap();
        let buffer = sentry.put(&[0; size_of::<user_regs_struct>()]);
        assert_eq!(sentry.call(SYS_ptrace, &[PTRACE_GETREGS.into(), id, 0, buffer]), Done(0));
        let mut registers = hijack::to_registers(sentry.get(buffer));
        hijack::set_call(&mut registers, hijack::syscall_site(stub), number, arguments);
        let buffer = sentry.put(&hijack::to_bytes(registers));
        assert_eq!(sentry.call(SYS_ptrace, &[PTRACE_SETREGS.into(), id, 0, buffer]), Done(0));
        assert_eq!(sentry.call(SYS_ptrace, &[PTRACE_CONT.into(), id]), Done(0));
        assert_eq!(sentry.call(SYS_wait4, &[id, buffer, __WALL as u64]), Done(id));
        assert_eq!(WTERMSIG(i32::from_ne_bytes(sentry.get(buffer))), SIGSYS, "{number}");
    }
});

test!(nonsense_to_the_supervisor_ends_the_sandbox, |scene| {
    let shell = scene.start_shell();
    let (supervisor, sentry) = (shell.child.id(), sentry_of(&shell));
    let stubs = children_of(sentry);
    for link in links(supervisor, sentry, supervisor) {
        // The first may end it.
        let _ = std::fs::File::from(link).write_all(&[0xff; 64]);
    }
    eventually(|| stubs.iter().all(|stub| status_field(*stub, "State").is_none()));
    shell.finish().assert_refused(125, "the Sentry");
});

test!(it_cannot_keep_the_supervisor_waiting_for_output_after_its_end, |scene| {
    let (_own, relayed) = gofer::wire::pair().unwrap();
    let guest = Running::start(scene.cloison(&["do", "sh", "-c", ": >ready; read line"]).stdout(relayed));
    eventually(|| scene.path("ready").exists());
    let (supervisor, sentry) = (guest.child.id(), sentry_of(&guest));
    signal(supervisor, rustix::process::Signal::STOP);
    eventually(|| status_field(supervisor, "State").unwrap() == "T");
    for link in links(supervisor, sentry, supervisor) {
        // The report that the first process has exited with 3, and behind it every pipe.
        let exited = cloison::Report::Exited(ProcessId::FIRST, ExitStatus::Exited(3));
        gofer::wire::send(&link, &exited, &[]).unwrap();
        for (.., pipe) in descriptors(sentry).iter().filter(|it| it.1.to_string_lossy().starts_with("pipe:"))
        {
            gofer::wire::send(&link, &0u8, &[std::os::fd::AsFd::as_fd(pipe)]).unwrap();
        }
    }
    signal(supervisor, rustix::process::Signal::CONT);
    assert_eq!(guest.finish().status, Some(3));
});
