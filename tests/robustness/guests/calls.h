// What each syscall's arguments look like when they are nearly right. `shape.h` explains the notation.
#define CALL(name, shape) {SYS_##name, 0, shape}
// The result is a descriptor, or the id of a timer, a watch or an IPC object.
#define OPENS(name, shape) {SYS_##name, 'f', shape}
#define NAMES(name, shape) {SYS_##name, 'I', shape}

#define TIME "[0,0,0,w <2000000]"
#define PERIOD "[0,0,w 0,<9000000 0,0,w <9000000]"
#define IOV "[b n]*"
#define ADDRESS "[2:1 1:0,97,98 1:0,97],[2:2 2:0,256,512 4:0,0x100007f],[2:10 2:0,256 4:0 0 0,0x100000000000000 4:<2],[2:16 2:0 4:<3 4:<4]"
#define ADDRESS_SIZE "3,4,12,16,16,28,28,n"
#define NETLINK "[4:16,20,32,40,48 2:16,18,19,20,21,22,24,26 2:|0x705 4:i 4:0 1:0,2,10 1:<33 2:0 4:<3 2:8,i 2:<5 4:|0x7f w w]"
#define HEADER "0," ADDRESS " " ADDRESS_SIZE " " IOV " <5 0,b,[20,24,28 4:1,1,0,41 4:1,1,2,8,50 4:f,P 4:f 4:f] 0,0,24,32,n 0"
#define SEND_FLAGS "0x40,0x40,|0x6001c1e7"
#define OPEN_FLAGS "0x800,0x802,0x842,0x842,0x10000,0x200000,0x410002,|0x7f7fc3"
#define PATH_FLAGS "0,0,|0x1f00"
#define MODE "0777,0777,0644,|07777"
#define INFO "[4:s 4:0 4:-1,-1,0,i 4:0 w w]"
#define EVENT "[w 4:s 4:0,1,2,4 4:P]"
#define CLOCK "0,1,<12,-6,-2,-14"
#define XATTR "\"user.a\",\"user.b\",\"trusted.a\",\"security.capability\",\"system.posix_acl_access\""
#define QUEUE "\"a\",\"b\",p"
#define BPF "[2:<5 2:0 4:0 [2:6,6,0x20,0x15,|0xff 1:<2 1:<2 4:0x7fff0000,0x7ffc0000,0x7ff00000,0x50001,i]*]"
#define CLONE_FLAGS "17,17,0x4111,0x10f00,0x1011,|0x7fffff11"
#define FILE_SYSTEM "\"tmpfs\",\"proc\",\"sysfs\",\"devpts\",\"mqueue\",\"cgroup2\""
#define TEXT "\"0 0 1\n\",\"deny\",\"1\n\",\"-17\",\"18446744073709551615\",\"a\tb\177\027\025\022\004\n\",\"#!a\n\",\"\003\023\021\026\""

static const struct call {
    int number;
    char result;
    const char *shape;
} calls[] = {
    CALL(read, "f b n"), CALL(read, "f b n"), CALL(write, "f b n"), CALL(write, "f " TEXT " <24"),
    CALL(write, "f " NETLINK " 16,20,32,40,48"), CALL(write, "f [w] 8"), CALL(pread64, "f b n o"),
    CALL(pwrite64, "f b n o"), CALL(readv, "f " IOV " <5"), CALL(writev, "f " IOV " <5"),
    CALL(preadv, "f " IOV " <5 o 0"), CALL(pwritev, "f " IOV " <5 o 0"), CALL(preadv2, "f " IOV " <5 o,-1 0 |31"),
    CALL(pwritev2, "f " IOV " <5 o,-1 0 |31"), CALL(lseek, "f o <5"), CALL(close, "f"),
    CALL(close_range, "<200 <200 |6"), OPENS(dup, "f"), CALL(dup2, "f f,<2000"), CALL(dup3, "f f |0x80000"),
    OPENS(open, "p " OPEN_FLAGS " " MODE), OPENS(openat, "d p " OPEN_FLAGS " " MODE),
    OPENS(openat, "d p " OPEN_FLAGS " " MODE), OPENS(creat, "p " MODE),
    OPENS(openat2, "d p [" OPEN_FLAGS " 0,0644 |63] 24,n"), CALL(name_to_handle_at, "d p [4:128,i] b |0x1400"),
    CALL(stat, "p b"), CALL(lstat, "p b"), CALL(fstat, "f b"), CALL(newfstatat, "d p b " PATH_FLAGS),
    CALL(statx, "d p |0x7900 |0x3fff b"), CALL(statfs, "p b"), CALL(fstatfs, "f b"), CALL(access, "p <8"),
    CALL(faccessat2, "d p <8 |0x1300"), CALL(getdents, "f b n"), CALL(getdents64, "f b n"), CALL(getcwd, "b n"),
    CALL(chdir, "p,\"/\""), CALL(fchdir, "f"), CALL(chroot, "p"), CALL(rename, "p p"),
    CALL(renameat2, "d p d p |7"), CALL(mkdir, "p " MODE), CALL(mkdirat, "d p " MODE), CALL(rmdir, "p"),
    CALL(linkat, "d p d p |0x1400"), CALL(unlinkat, "d p 0,0x200"), CALL(symlinkat, "p d p"),
    CALL(readlinkat, "d p b n"), CALL(mknodat, "d p 010666,0100666,0140666,020666 0,0x103"),
    CALL(fchmod, "f " MODE), CALL(fchmodat, "d p " MODE), CALL(fchown, "f 0,-1 0,-1"),
    CALL(fchownat, "d p 0,-1 0,-1 " PATH_FLAGS), CALL(umask, "|0777"), CALL(utime, "p [w w]"),
    CALL(utimes, "p [w <999999]*"), CALL(utimensat, "d p,0 [w i,0x3fffffff,0x3ffffffe,999999999]* " PATH_FLAGS),
    CALL(truncate, "p o"), CALL(ftruncate, "f o"), CALL(fallocate, "f 0,1,3,8,16,32 o o"),
    CALL(fadvise64, "f o o <6"), CALL(readahead, "f o n"), CALL(sync_file_range, "f o o <8"), CALL(flock, "f 5,6,8,2"),
    CALL(fcntl, "f <12,1024,1025,1026,1030,1031,1032,1033,1034 i,n,|0x46c00"),
    CALL(fcntl, "f 5,6,7,36,37,38 [2:<3 2:<3 4:0 o o,-1 0]"), CALL(fcntl, "f 15,16 [4:<3 4:P]"),
    CALL(ioctl, "f 0x5401..0x5460 b,i,[4:P],[4:i]"), CALL(ioctl, "f 0x8910..0x8943 [0x6f6c,b 0 w w w],[4:n 4:0 b]"),
    CALL(ioctl, "f 0x5402,0x5403,0x5404 [4:|0x7fff 4:|0xffff 4:|0x1fff 4:|0x1ffff w w w]"),
    CALL(ioctl, "f 0x40045431,0x80045430,0x40045436,0x5441,0x541b,0x5421,0x5452,0x5414,0xb701..0xb705 b,[4:i],2"),
    CALL(setxattr, "p " XATTR " b n <3"), CALL(fsetxattr, "f " XATTR " b n <3"), CALL(getxattr, "p " XATTR " b n"),
    CALL(flistxattr, "f b n"), CALL(fremovexattr, "f " XATTR), CALL(sendfile, "f f 0,[o] n"),
    CALL(splice, "f 0,0,[o] f 0,0,[o] n |15"), CALL(tee, "f f n |15"), CALL(vmsplice, "f " IOV " <5 |15"),
    CALL(copy_file_range, "f 0,[o] f 0,[o] n 0"), OPENS(memfd_create, "p |3"), CALL(pipe2, "b |0x84800"),
    CALL(mount, "p p " FILE_SYSTEM " 0,0x1000,0x5000,0x2000,0x1020,0x100000,0x80000,|0x1ffc3f 0,\"size=1m\",\"mode=7,nr_inodes=9\""),
    CALL(umount2, "p |15"), CALL(pivot_root, "p p"), OPENS(open_tree, "d p |0x89901"), CALL(move_mount, "d p d p |0x77"),
    CALL(mount_setattr, "d p |0x9100 [|0xff |0xff 0,0x100000 0] 32"), OPENS(fsopen, FILE_SYSTEM " <2"),
    CALL(fsconfig, "f <8 0,\"size\" 0,\"1m\" 0"), OPENS(fsmount, "f <2 |15"),
    OPENS(inotify_init1, "0x800"), NAMES(inotify_add_watch, "f p 0xfff,|0xf7000fff"), CALL(inotify_rm_watch, "f I,i"),

    CALL(mmap, "a l <8 0x11,0x12,0x31,0x32,0x132,0x100022,|0x1fe973 f 0,0,l"), CALL(munmap, "a l"),
    CALL(mprotect, "a l <8,|0x3000007"), CALL(mremap, "a l l <8 a"), CALL(madvise, "a l <26"), CALL(msync, "a l <8"),
    CALL(mincore, "a l b"), CALL(mlock2, "a l <2"), CALL(munlock, "a l"), CALL(mlockall, "<8"), CALL(munlockall, ""),
    CALL(brk, "0,w"), CALL(mbind, "a l <6 b <130 <8"), CALL(get_mempolicy, "b b <130 a <8"),
    CALL(set_mempolicy, "<6 b <130"), CALL(move_pages, "P <5 [a]* 0,b b |6"), CALL(remap_file_pages, "a l 0 i 0"),
    CALL(process_vm_readv, "P " IOV " <5 " IOV " <5 0"), CALL(process_vm_writev, "P " IOV " <5 " IOV " <5 0"),
    CALL(process_madvise, "f [a l]* <5 20,21 0"), CALL(membarrier, "|0x1ff 0 0"), CALL(rseq, "b 32 <2 i"),

    CALL(poll, "[4:f 2:|0x23ff 2:0]* <5 <2"), CALL(ppoll, "[4:f 2:|0x23ff 2:0]* <5 " TIME " 0,b 8"),
    CALL(select, "<25 [|0xffffff] 0,b 0,b [0,w <900]"), CALL(pselect6, "<25 [|0xffffff] 0,b 0,b " TIME " 0,[b 8]"),
    OPENS(epoll_create1, "0"), CALL(epoll_ctl, "f,3 1,1,2,3 f [4:|0xf00023ff w]"), CALL(epoll_wait, "f,3 b i <2"),
    CALL(epoll_pwait2, "f,3 b i " TIME " 0,b 8"), OPENS(eventfd2, "w |0x801"), OPENS(signalfd4, "-1,f b 8 0x800"),
    CALL(io_setup, "i,n C"), CALL(io_destroy, "c"), CALL(io_getevents, "c <2 i b " TIME),
    CALL(io_submit, "c <5 [[w 4:0 4:0 2:<9 2:0 4:f b," IOV " n,<5 o 0 4:<2 4:f]]*"), CALL(io_cancel, "c b b"),

    OPENS(socket, "1,2,10,16 0x801,0x802,0x803,0x805 0,0,0,1,6,17,58"), CALL(socketpair, "1 0x801,0x802,0x805 0 b"),
    CALL(bind, "S " ADDRESS " " ADDRESS_SIZE), CALL(connect, "S " ADDRESS " " ADDRESS_SIZE), CALL(listen, "S i"),
    OPENS(accept4, "S 0,b [4:n] 0x800"), CALL(getsockname, "S b [4:n]"), CALL(getpeername, "S b [4:n]"),
    CALL(sendto, "S b," NETLINK " n,32 " SEND_FLAGS " 0," ADDRESS " " ADDRESS_SIZE), CALL(shutdown, "S <3"),
    CALL(recvfrom, "S b n " SEND_FLAGS " 0,b [4:n]"), CALL(sendmsg, "S [" HEADER "] " SEND_FLAGS),
    CALL(recvmsg, "S [" HEADER "] " SEND_FLAGS), CALL(sendmmsg, "S [" HEADER " 0]* <5 " SEND_FLAGS),
    CALL(recvmmsg, "S [" HEADER " 0]* <5 " SEND_FLAGS " 0," TIME), CALL(getsockopt, "S 0,1,1,6,17,41,270 <80 b [4:n]"),
    CALL(setsockopt, "S 0,1,1,6,17,41,270 <80 [4:w 4:w w],[w i],[4:0x10000e0 4:0 4:1] 4,4,8,12,16,20,n"),

    NAMES(shmget, "<3 l 01777,|07777"), CALL(shmat, "I,<3 a |0170000"), CALL(shmdt, "a"), CALL(shmctl, "I,<3 <16 b"),
    NAMES(semget, "<3 <5 01777"), CALL(semtimedop, "I,<3 [2:<4 2:-1,0,1,w 2:|0x1800]* <5 " TIME),
    CALL(semctl, "I,<3 <4 <21 b,i"), NAMES(msgget, "<3 01777"), CALL(msgsnd, "I,<3 [i w] n 0x800"),
    CALL(msgrcv, "I,<3 b n i,w |074000"), CALL(msgctl, "I,<3 <14 b"), CALL(mq_unlink, QUEUE),
    OPENS(mq_open, QUEUE " 0x842 0777 0,[0 i n 0]"), CALL(mq_timedsend, "f b n i " TIME),
    CALL(mq_timedreceive, "f b 8192,n b " TIME), CALL(mq_notify, "f 0," EVENT), CALL(mq_getsetattr, "f 0,[0x800] b"),

    CALL(futex, "F <14,128..141 <3,P " TIME ",i F <3,-1,w"), CALL(futex, "F <14,128..141 <3,P " TIME ",i F <3,-1,w"),
    CALL(futex_waitv, "[<3 F 4:2,130 4:0]* <5 0 " TIME " <2"), CALL(set_robust_list, "[b,[b] i,w b] 24"),
    CALL(get_robust_list, "P b b"), CALL(set_tid_address, "F"),
    CALL(rt_sigaction, "s 0,[H,1 0x4000000,|0xdc000007 R w] 0,b 8"), CALL(rt_sigprocmask, "<3 0,b b 8"),
    CALL(rt_sigpending, "b 8"), CALL(rt_sigtimedwait, "b b " TIME " 8"), CALL(sigaltstack, "0,[b 0,2,0x80000000 l] 0,b"),
    CALL(kill, "P s"), CALL(tgkill, "P P s"), CALL(rt_sigqueueinfo, "P s " INFO), CALL(rt_tgsigqueueinfo, "P P s " INFO),
    OPENS(pidfd_open, "P |0x800"), CALL(pidfd_send_signal, "f s 0," INFO " 0"), OPENS(pidfd_getfd, "f f 0"),

    CALL(nanosleep, TIME " 0,b"), CALL(clock_nanosleep, CLOCK " <2 " TIME " 0,b"), CALL(clock_gettime, CLOCK " b"),
    CALL(clock_getres, CLOCK " b"), CALL(clock_settime, CLOCK " " TIME), CALL(adjtimex, "b"), CALL(times, "b"),
    CALL(setitimer, "<3 [0,w 0,<9000 0,w <9000] 0,b"), CALL(getitimer, "<3 b"), CALL(alarm, "w"),
    CALL(timer_create, CLOCK " 0," EVENT " b"), CALL(timer_settime, "4..12 <2 " PERIOD " 0,b"),
    CALL(timer_gettime, "<12 b"), CALL(timer_getoverrun, "<12"), CALL(timer_delete, "4..12"),
    OPENS(timerfd_create, CLOCK " 0x800"), CALL(timerfd_settime, "f,4 <4 " PERIOD " 0,b"), CALL(timerfd_gettime, "f,4 b"),

    CALL(wait4, "P,-1 b 1,|0xe000000b 0,b"), CALL(waitid, "<4 P,f b 5,|0xe100000f 0,b"), CALL(setpgid, "P P"),
    CALL(setsid, ""), CALL(getsid, "P"), CALL(getpid, ""), CALL(gettid, ""), CALL(kcmp, "P P <8 f f"),
    CALL(ptrace, "<26,0x4200..0x4212,16,0x4206 P 0,i,b,a,1,2,0x202 0,s,b,[b n],|0x1000ff"),
    CALL(prctl, "<70 i,b 0,b 0 0"), CALL(prctl, "35 <16 b,f 0,n 0"), CALL(arch_prctl, "0x1003,0x1004,0x1001,0x1011 b"),
    CALL(prlimit64, "P <16 0,0,[w -1] 0,b"), CALL(getrusage, "-1,0,1 b"), CALL(sysinfo, "b"), CALL(uname, "b"),
    CALL(sethostname, "b n"), CALL(syslog, "<11 b n"), CALL(getrandom, "b n <8"), CALL(personality, "-1,|0x7ff0000"),
    CALL(setpriority, "<3 P i,w"), CALL(getpriority, "<3 P"), CALL(ioprio_set, "<4 P |0x6007"),
    CALL(sched_setaffinity, "P 8,n b"), CALL(sched_getaffinity, "P 8,n b"), CALL(sched_setscheduler, "P <7 [4:i]"),
    CALL(sched_setattr, "P [4:48,56 4:<7 |127 4:i 4:i w w w] 0"), CALL(sched_getattr, "P b 56,n 0"),
    CALL(sched_rr_get_interval, "P b"), CALL(sched_yield, ""), CALL(getcpu, "b b 0"), CALL(getgroups, "i b"),
    CALL(setresuid, "0,-1 0,-1 0,-1"), CALL(setgroups, "i b"), CALL(capget, "[4:0x20080522 4:P] b"),
};

// Those that are dear, or that end or cripple the caller.
static const struct call rare_calls[] = {
    CALL(fork, ""), CALL(fork, ""), CALL(vfork, ""), CALL(clone, CLONE_FLAGS " 0,b b F 0,b"),
    CALL(clone3, "[0,0x1000,0x10f00,|0x17fffff00 b F b 0,17 0,b 0,4096 b 0 0 0] 64,88,n"),
    CALL(execve, "p,\"/guest\" 0,[p p 0] 0,[p 0]"), CALL(execveat, "d p [p 0] 0 |0x1100"), CALL(exit, "i"),
    CALL(unshare, "|0x7e070680"), CALL(setns, "f 0,|0x7e020000"), CALL(seccomp, "<4 |31 " BPF),
    CALL(capset, "[4:0x20080522 4:0] b"), CALL(rt_sigreturn, ""), CALL(rt_sigsuspend, "b 8"), CALL(fsync, "f"),
    CALL(arch_prctl, "0x1001,0x1002 b"), CALL(kill, "P <65"), CALL(restart_syscall, ""),
};
